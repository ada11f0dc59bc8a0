"""Presents a GGUF file as the checkpoint that it was converted from, by the rules in programs/gguf.json."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from lanec.ir.errors import Error

from .config import overlay
from .gguf_file import Gguf
from .source import Source
from .text_files import bundled
from .views import Joined, Mapped, NewAxis, Reshaped, Transposed, Unpaired

LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
MAX_CONFIG_VALUES = 1 << 16

# What a rule may ask for: each takes the tensor, the rule's argument and the config.
TRANSFORMS: dict[str, Callable[[Source, Any, Mapping[str, Any]], Source]] = {
    "unpair_rows": lambda source, heads, config: Unpaired(source, config.get(heads)),
    "transpose": lambda source, _, config: Transposed(source) if len(source.shape) == 2 else source,
    "new_axis": lambda source, axis, config: NewAxis(source, axis),
    "reshape": lambda source, shape, config: Reshaped(source, shape),
    "add": lambda source, term, config: Mapped(source, f"add {term}", lambda values: values + term),
    "log_of_negative": lambda source, _, config: Mapped(source, "log of negative", lambda values: np.log(-values)),
}
ARITHMETIC = {"-": operator.sub, "/": operator.truediv, "//": operator.floordiv}


def present(gguf: Gguf) -> tuple[dict[str, Any], Mapping[str, Source]]:
    """The config and the tensors. An architecture that has no rules keeps its own keys and names."""
    architecture = gguf.metadata.get("general.architecture")
    if not isinstance(architecture, str):
        return _own_config(gguf.metadata), gguf.tensors
    if architecture not in bundled("gguf.json")["architectures"]:
        config = _own_config(gguf.metadata)
        own_part = config.get(architecture)
        return {**config, **(own_part if isinstance(own_part, dict) else {}), "model_type": architecture}, gguf.tensors
    translation = _Translation(gguf, architecture)
    config = translation.config()
    return config, translation.tensors(config)


def _own_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The keys, nested at their dots, without the tokenizer's."""
    config: dict[str, Any] = {}
    for key in metadata:
        if not key.startswith("tokenizer."):
            *path, last = key.split(".")
            part = config
            with suppress(AttributeError, TypeError):  # `a.b` after `a`: only the shorter key can be kept
                for name in path:
                    part = part.setdefault(name, {})
                part[last] = _as_written(metadata[key])
    return overlay(config, None)


def _as_written(value: Any) -> Any:
    """The short decimal that a float32 was made from: 1e-05, not 9.999999747378752e-06."""
    if isinstance(value, list):
        return [_as_written(item) for item in value]
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    return value


def _rules(architecture: str, section: str) -> dict[str, Any]:
    """One section of an architecture's rules, over those of the groups that it uses."""
    mapping = bundled("gguf.json")
    own = mapping["architectures"][architecture]
    layers = [*(mapping["groups"][name] for name in own["use"]), own]
    return {key: rule for layer in layers for key, rule in layer.get(section, {}).items()}


class _Translation:
    def __init__(self, gguf: Gguf, architecture: str) -> None:
        self.gguf, self.architecture = gguf, architecture
        self.absorbed: set[str] = set()  # tensors that went into the config or into another tensor
        self.layers = range(len({number for name in gguf.tensors for number in LAYER_NUMBER.findall(name)[:1]}))

    def config(self) -> dict[str, Any]:
        values = {key: self._evaluate(rule) for key, rule in _rules(self.architecture, "config").items()}
        return overlay({}, {key: _as_written(value) for key, value in values.items() if value is not None})

    def tensors(self, config: Mapping[str, Any]) -> dict[str, Source]:
        rules = _rules(self.architecture, "tensors")
        presented = {name: self._tensor(name, rules, config) for name in self.gguf.tensors}
        return dict(entry for name, entry in presented.items() if name not in self.absorbed)

    def _evaluate(self, rule: Any) -> Any:
        """A config rule's value, or none."""
        tensors = self.gguf.tensors
        match rule:
            case str(key):
                return self.gguf.metadata.get(key.replace("{arch}", self.architecture))
            case [*choices]:
                return next((value for value in map(self._evaluate, choices) if value is not None), None)
            case {"value": value, "if": condition}:
                return value if self._evaluate(condition) else None
            case {"value": value}:
                return value
            case {"key": key, "rename": names}:
                value = self._evaluate(key)
                return names.get(str(value), value)
            case {"key": key, "table": table}:
                return table.get(str(self._evaluate(key)))
            case {"compute": [left, symbol, right]}:
                x, y = self._evaluate(left), self._evaluate(right)
                return (
                    ARITHMETIC[symbol](x, y)
                    if isinstance(x, int | float) and isinstance(y, int | float) and y
                    else None
                )
            case {"largest": key}:
                value = self._evaluate(key)
                is_per_layer = isinstance(value, list) and all(isinstance(item, int) for item in value)
                return max(value, default=None) if is_per_layer else value
            case {"layers_with": name, "then": present, "else": absent}:
                return [present if name.replace("{n}", str(n)) in tensors else absent for n in self.layers]
            case {"layers_with": name}:
                return [n for n in self.layers if name.replace("{n}", str(n)) in tensors]
            case {"has": name}:
                return name in tensors
            case {"lacks": name}:
                return name not in tensors
            case {"rows_of": name}:
                return tensors[name].shape[0] if name in tensors and tensors[name].shape else None
            case {"values_of": name}:
                return self._absorb(name) if name in tensors else None
        raise AssertionError(f"gguf.json has the unknown rule {rule}")

    def _absorb(self, name: str) -> list[float]:
        tensor = self.gguf.tensors[name]
        if len(tensor.shape) != 1 or tensor.shape[0] > MAX_CONFIG_VALUES:
            raise tensor.file.damaged(f"`{name}` is not a short vector")
        self.absorbed.add(name)
        return tensor.values().tolist()

    def _tensor(self, name: str, rules: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[str, Source]:
        """A rule is for a whole name, or for a module: then it serves the weight and the bias alike."""
        stored = self.gguf.tensors[name]
        number = next(iter(LAYER_NUMBER.findall(name)), "")
        pattern = LAYER_NUMBER.sub("{n}", name, count=1)
        module, _, part = pattern.rpartition(".")
        rule, suffix = (rules[pattern], "") if pattern in rules else (rules.get(module), f".{part}")
        if isinstance(rule, list):
            rule = next(each for each in rule if isinstance(each, str) or self._evaluate(each["if"]))
        if rule is None:
            return name, stored
        steps = {"to": rule} if isinstance(rule, str) else {key: rule[key] for key in rule if key != "if"}
        target = steps.pop("to").replace("{n}", number) + suffix
        source: Source = stored
        try:
            if "join" in steps:
                source = self._join(source, steps.pop("join").replace("{n}", number) + suffix)
            for transform, argument in steps.items():
                source = TRANSFORMS[transform](source, argument, config)
        except Error as error:
            raise stored.file.damaged(f"`{name}` {error.diagnostic.message}") from None
        return target, source

    def _join(self, source: Source, other: str) -> Source:
        if other not in self.gguf.tensors:
            raise Error(f"comes without `{other}`")
        self.absorbed.add(other)
        return Joined(source, self.gguf.tensors[other])
