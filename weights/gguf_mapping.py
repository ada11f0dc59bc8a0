"""Presents a GGUF file as the checkpoint that it was converted from, by the rules in programs/gguf.json."""

from __future__ import annotations

import json
import math
import operator
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lanec.base.errors import Error
from lanec.ir.lora import Regrouping

from .config import overlay
from .gguf_extras import ARCHITECTURE, CONFIG, json_under, own_tensors
from .gguf_file import GgufContents
from .source import Source, Stored
from .text_files import bundled
from .views import Concatenated, Joined, Mapped, NewAxis, Reshaped, Rows, Transposed, Unpaired

LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
MAX_CONFIG_VALUES = 1 << 16
TRANSFORMED = ("", ".weight", ".bias")  # a module's other tensors, such as its `.scale`, are only renamed

# What a rule may ask for: each takes the tensor, the rule's argument and the config.
TRANSFORMS: dict[str, Callable[[Source, Any, Mapping[str, Any]], Source]] = {
    "unpair_rows": lambda source, heads, config: Unpaired(source, config.get(heads)),
    "transpose": lambda source, _, config: Transposed(source) if len(source.shape) == 2 else source,
    "new_axis": lambda source, axis, config: NewAxis(source, axis),
    "reshape": lambda source, shape, config: Reshaped(source, [_size(size, config) for size in shape]),
    "matrix": lambda source, _, config: Reshaped(source, [1, -1]) if len(source.shape) == 1 else source,
    "add": lambda source, term, config: Mapped(source, f"add {term}", lambda values: values + term),
    "log_of_negative": lambda source, _, config: Mapped(source, "log of negative", lambda values: np.log(-values)),
}
ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "**": math.pow,
}


class Presented(NamedTuple):
    config: dict[str, Any]
    tensors: Mapping[str, Source]
    unsupported: list[str]  # what the file's keys ask for that the config cannot say
    regroupings: dict[str, Regrouping]


def present(gguf: GgufContents) -> Presented:
    """An architecture that has no rules keeps its own keys and names."""
    architecture = gguf.metadata.get("general.architecture")
    if not isinstance(architecture, str):
        return Presented(_own_config(gguf.metadata), gguf.tensors, [], {})
    if architecture == ARCHITECTURE:
        config = overlay(json_under(gguf.metadata, CONFIG), None)
        return Presented(config, own_tensors(gguf.metadata, gguf.tensors), [], {})
    if architecture not in bundled("gguf.json")["architectures"]:
        config = _own_config(gguf.metadata)
        own_part = config.get(architecture)
        config = {**config, **(own_part if isinstance(own_part, dict) else {}), "model_type": architecture}
        return Presented(config, gguf.tensors, [], {})
    translation = Translation(gguf.metadata, gguf.tensors, architecture)
    config = overlay(translation.config(), json_under(gguf.metadata, CONFIG))
    return Presented(config, translation.presented(config), translation.unsupported(), translation.regroupings())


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


def _size(size: int | str, config: Mapping[str, Any]) -> int:
    """A number, or the config key that holds one."""
    if isinstance(size, int):
        return size
    if type(config.get(size)) is not int or config[size] < 1:
        raise Error(f"has no size for `{size}`")
    return config[size]


def _damaged(tensor: Source, cause: str) -> Error:
    return tensor.file.damaged(cause) if isinstance(tensor, Stored) else Error(cause)


def rules_of(architecture: str, section: str) -> dict[str, Any]:
    """One section of an architecture's rules, over those of the groups and architectures that it uses."""
    mapping = bundled("gguf.json")
    own = mapping["architectures"][architecture]
    rules: dict[str, Any] = {}
    for name in own["use"]:
        rules |= mapping["groups"][name].get(section, {}) if name in mapping["groups"] else rules_of(name, section)
    rules |= own.get(section, {})
    return {key: rule for key, rule in rules.items() if rule is not None}


class Translation:
    def __init__(self, metadata: Mapping[str, Any], stored: Mapping[str, Source], architecture: str) -> None:
        self.metadata, self.stored, self.architecture = metadata, stored, architecture
        self.absorbed: set[str] = set()  # tensors that went into the config or into another tensor
        self.layers = range(len({number for name in stored for number in LAYER_NUMBER.findall(name)[:1]}))

    def config(self) -> dict[str, Any]:
        values = {key: self.evaluate(rule) for key, rule in rules_of(self.architecture, "config").items()}
        return overlay({}, {key: _as_written(value) for key, value in values.items() if value is not None})

    def presented(self, config: Mapping[str, Any]) -> dict[str, Source]:
        rules = rules_of(self.architecture, "tensors")
        presented = {name: self._tensors_in(name, rules, config) for name in self.stored}
        kept = (entries for name, entries in presented.items() if name not in self.absorbed)
        return {name: source for entries in kept for name, source in entries.items()}

    def unsupported(self) -> list[str]:
        found = []
        for key, allowed in rules_of(self.architecture, "only").items():
            value = self.evaluate(key)
            if value is not None and value not in map(self.evaluate, allowed):
                shown = json.dumps(_as_written(value))[:80]
                found.append(f"the file's `{key.replace('{arch}', self.architecture)}` is {shown}")
        return found

    def regroupings(self, always: bool = False) -> dict[str, Regrouping]:
        """Where the file lacks a size, the program refuses it before any adapter is read."""
        found = {}
        for module, rule in rules_of(self.architecture, "regrouped").items():
            equal_parts = self.evaluate(rule.get("equal_parts", 0))
            groups, start, *parts = map(self.evaluate, (rule["groups"], rule.get("start", 0), *rule.get("parts", ())))
            sizes = (groups, start, equal_parts, *parts)
            applies = always or self.evaluate(rule.get("if", True))
            if applies and all(type(n) is int and 0 <= n < 1 << 20 for n in sizes):
                pieces = tuple(rule.get("pieces", ()))
                found[module] = Regrouping(groups, (*parts, *[1] * equal_parts), start, "columns" in rule, pieces)
        return found

    def evaluate(self, rule: Any) -> Any:
        """A config rule's value, or none."""
        tensors = self.stored
        match rule:
            case int() | float():
                return rule
            case str(name) if name in bundled("gguf.json")["values"]:
                return self.evaluate(bundled("gguf.json")["values"][name])
            case str(key):
                return self.metadata.get(key.replace("{arch}", self.architecture))
            case [*choices]:
                return next((value for value in map(self.evaluate, choices) if value is not None), None)
            case {"if": condition, **rest}:
                return self.evaluate(rest) if self.evaluate(condition) else None
            case {"rule": inner}:
                return self.evaluate(inner)
            case {"value": value}:
                return value
            case {"key": key, "rename": names}:
                value = self.evaluate(key)
                return names.get(str(value), value)
            case {"key": key, "table": table}:
                return table.get(str(self.evaluate(key)))
            case {"compute": [left, symbol, right]}:
                x, y = self.evaluate(left), self.evaluate(right)
                if not isinstance(x, int | float) or not isinstance(y, int | float):
                    return None
                with suppress(ArithmeticError, ValueError):
                    return ARITHMETIC[symbol](x, y)
                return None
            case {"largest": key}:
                value = self.evaluate(key)
                is_per_layer = isinstance(value, list) and all(isinstance(item, int) for item in value)
                return max(value, default=None) if is_per_layer else value
            case {"same_in": key}:
                value = self.evaluate(key)
                is_uniform = isinstance(value, list) and value and all(item == value[0] for item in value)
                return value[0] if is_uniform else value
            case {"item": index, "of": key}:
                value = self.evaluate(key)
                return next(iter(value[index:]), None) if isinstance(value, list) else value
            case {"count": inner}:
                return len(self.evaluate(inner))
            case {"pattern": key, "then": marked, "else": other}:
                marks = self.evaluate(key)
                if isinstance(marks, int):
                    marks = [marks == 0 or (n + 1) % marks for n in self.layers]
                return [marked if mark else other for mark in marks] if isinstance(marks, list) else None
            case {"layer_kinds": kinds}:
                held = ([kinds[name] for name in kinds if name.replace("{n}", str(n)) in tensors] for n in self.layers)
                return [found[0] if found else "empty" for found in held]
            case {"layers_with": name, "then": present, "else": absent}:
                return [present if name.replace("{n}", str(n)) in tensors else absent for n in self.layers]
            case {"layers_with": name}:
                return [n for n in self.layers if name.replace("{n}", str(n)) in tensors]
            case {"objects": objects}:
                kept = (each for each in objects if self.evaluate(each["if"]))
                return [{key: self.evaluate(each[key]) for key in each if key != "if"} for each in kept] or None
            case {"has": name}:
                return name in tensors
            case {"lacks": name}:
                return name not in tensors
            case {"rows_of": name}:
                names = (name.replace("{n}", str(n)) for n in self.layers or [0])
                return next((tensors[x].shape[0] for x in names if x in tensors and tensors[x].shape), None)
            case {"values_of": name}:
                return self._absorb(name) if name in tensors else None
        raise AssertionError(f"gguf.json has the unknown rule {rule}")

    def _absorb(self, name: str) -> list[float]:
        tensor = self.stored[name]
        if len(tensor.shape) != 1 or tensor.shape[0] > MAX_CONFIG_VALUES:
            raise _damaged(tensor, f"`{name}` is not a short vector")
        self.absorbed.add(name)
        return tensor.values().tolist()

    def _tensors_in(self, name: str, rules: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Source]:
        """A rule is for a whole name, or for a module: then it serves the weight and the bias alike."""
        stored = self.stored[name]
        number = next(iter(LAYER_NUMBER.findall(name)), "")
        pattern = LAYER_NUMBER.sub("{n}", name, count=1)
        module, _, part = pattern.rpartition(".")
        rule, suffix = (rules[pattern], "") if pattern in rules else (rules.get(module), f".{part}")
        if isinstance(rule, list):
            rule = next(each for each in rule if isinstance(each, str) or self.evaluate(each.get("if", True)))
        if rule is None:
            return {name: stored}
        steps = {"to": rule} if isinstance(rule, str) else {key: rule[key] for key in rule if key != "if"}
        target = steps.pop("to").replace("{n}", number) + suffix
        if suffix not in TRANSFORMED:
            return {target: stored}
        source: Source = stored
        try:
            if "cut" in steps:
                return self._cut(source, target, steps["cut"].replace("{n}", number) + suffix, steps["rows"])
            if "join" in steps:
                source = self._join(source, steps.pop("join").replace("{n}", number) + suffix)
            for transform, argument in steps.items():
                source = TRANSFORMS[transform](source, argument, config)
        except Error as error:
            raise _damaged(stored, f"`{name}` {error.diagnostic.message}") from None
        return {target: source}

    def _cut(self, source: Source, first: str, second: str, rule: Any) -> dict[str, Source]:
        """`rule` gives the rows of the second."""
        rows = self.evaluate(rule)
        if len(source.shape) != 2 or type(rows) is not int:
            raise Error(f"is not a matrix that ends with {rows} rows of another")
        total = source.shape[0]
        return {first: Rows(source, 0, total - rows), second: Rows(source, total - rows, total)}

    def _join(self, source: Source, other: str) -> Source:
        if other not in self.stored:
            raise Error(f"comes without `{other}`")
        self.absorbed.add(other)
        parts = source, self.stored[other]
        return Concatenated(parts) if len(source.shape) == 2 else Joined(*parts)
