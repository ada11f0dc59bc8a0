"""An architecture's keys, from a model's config."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import numpy as np

from lanec.ir.interpreter import Constants
from lanec.lanes.model.model import Model
from lanec.lang.sources import Held, source_of
from lanec.weights.gguf_mapping import Translation, rules_of
from lanec.weights.source import InMemory, Source
from lanec.weights.text_files import bundled

NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Keys(Translation):
    """Rules also see the model's config under `config.`, and its program's variables under `program.`."""

    def __init__(self, model: Model, architecture: str, text: Mapping[str, Any]) -> None:
        self.model = model
        self.keys: dict[str, Any] = {"general.architecture": architecture, **text}
        self.tensors: dict[str, Source] = {}
        super().__init__(self.keys, self.tensors, architecture)
        names = (name for tensor in model.declared_sources for name in tensor.sources)
        self.layers = range(1 + max((int(n) for name in names for n in NUMBER.findall(name)[:1]), default=-1))
        self.settings = _settings(model)
        self._computed = cache(self._compute)

    def solve_config(self) -> None:
        """Sets each key that a config rule reads, so that the rule gives what the model has."""
        for key, rule in rules_of(self.architecture, "config").items():
            if (value := self.settings.get(key)) is not None:
                self._solve(rule, value)

    def add_written(self) -> None:
        """The keys that only llama.cpp needs, or that no config rule gives away. One named like a tensor is one."""
        for key, rule in rules_of(self.architecture, "written_keys").items():
            key, value = key.replace("{arch}", self.architecture), self.evaluate(rule)
            if value is None:
                self.keys.pop(key, None)
            elif key.endswith(".weight"):
                self._solve({"values_of": key}, value)
            else:
                self.keys[key] = value

    def typed(self) -> dict[str, Any]:
        """A config may write 10000 for a float, but llama.cpp takes each key in one type only."""
        floats, typed = bundled("gguf.json")["writing"]["floats"], dict(self.keys)
        for key, value in self.keys.items():
            if key.startswith(f"{self.architecture}.") and (array := np.array(value)).dtype.kind in "if":
                if any(fnmatchcase(key, pattern) for pattern in floats):
                    typed[key] = array.astype(np.float32)[()]
                else:
                    typed[key] = array.astype(np.int32) if array.ndim else int(value)
        return typed

    def evaluate(self, rule: Any) -> Any:
        match rule:
            case str(key) if key.startswith("config."):
                return self.settings.get(key.removeprefix("config."))
            case str(key) if key.startswith("program."):
                return self.model.lifted.variables.get(key.removeprefix("program."))
            case "context":
                return self.model.options.context
            case {"if": _}:  # before the rules that it may guard
                return super().evaluate(rule)
            case {"each_layer": name, "then": present, "else": absent}:
                found = (self.evaluate(present if name.format(n=n) in self.tensors else absent) for n in self.layers)
                return [each[n] if isinstance(each, list) else each for n, each in enumerate(found)]
            case {"rule": inner, "padded": length}:
                return (items := self.evaluate(inner)) and [*items, *[0] * length][:length]
            case {"values_in": ending}:
                found = (source for x, source in self.model.declared_sources.items() if x.name.endswith(ending))
                return next((source.values().astype(np.uint64) for source in found), None)
            case {"expression": text}:
                return self._computed(re.sub(r"<([\w{}. ]+)>", lambda found: repr(self.evaluate(found[1])), text))
        return super().evaluate(rule)

    def _compute(self, expression: str) -> Any:
        """A constant expression, in the scope of the model's program. With `{n}`, a list of one for each layer."""
        if "{n}" in expression:
            expression = f"stack([{', '.join(expression.replace('{n}', str(n)) for n in self.layers)}])"
        text = f'use "{source_of(self.model.program).shown}"\nstep decode(token, pos) {{ return {expression} }}'
        model = replace(self.model, program=Held("expression", {"expression": text.encode()}))
        (result,) = model.lifted.graphs["decode"].outputs
        return Constants(lambda x: model.declared_sources[x].values())[result].tolist()

    def _solve(self, rule: Any, value: Any) -> bool:
        """False for a rule that reads no key, such as one that looks at the tensors."""
        match rule:
            case str(name) if name in bundled("gguf.json")["values"]:
                return self._solve(bundled("gguf.json")["values"][name], value)
            case str(key) if key.startswith("{arch}"):
                self.keys[key.replace("{arch}", self.architecture)] = value
                return True
            case [*choices]:
                return any(self._solve(choice, value) for choice in choices)
            case {"key": key, "table": table}:
                found = [old for old, new in table.items() if new == value and not isinstance(new, bool)]
                return bool(found) and self._solve(key, int(found[0]) if found[0].isdigit() else found[0])
            case {"key": key, "rename": names}:  # a value that reads as absent is left out
                return names.get(str(value), names.get(f"{value}.0", value)) is None or self._solve(key, value)
            case {"rule": inner} | {"largest": inner} | {"item": 0, "of": inner}:
                return self._solve(inner, value)
            case {"same_in": key}:
                return self._solve(key, [value] * len(self.layers))
            case {"pattern": key, "then": marked}:
                return self._solve(key, [kind == marked for kind in value])
            case {"values_of": name}:
                self.tensors[name] = InMemory(name, np.array(value, np.float32))
                return True
        return False


def _settings(model: Model) -> dict[str, Any]:
    """The config with dotted keys, as the program read it: with the defaults that it took, under the usual names."""
    defaults = [(key.removeprefix("config."), value) for _, key, value in model.lifted.defaults]
    taken = {key: value for key, value in reversed(defaults) if value and isinstance(value, int | float)}
    settings: dict[str, Any] = {}
    for given in (taken, dict(_flattened(model.config))):
        inner = {key.removeprefix("text_config."): x for key, x in given.items() if key.startswith("text_config.")}
        known = {key: value for key, value in (given | inner).items() if value is not None}
        for old, new in bundled("gguf.json")["writing"]["spellings"]:
            spelt = (key for key in known if key == old or (old.endswith(".") and key.startswith(old)))
            known |= {new + key.removeprefix(old): known[key] for key in spelt}
        settings |= known
    return settings


def _flattened(config: Mapping[str, Any], start: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{start}{key}.")
        else:
            yield f"{start}{key}", value
