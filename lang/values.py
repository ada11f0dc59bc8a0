"""Compile-time values: what they are called in messages, their limits, and the config.

A value is `None`, a `bool`, `int`, `float` or `str`, a `tuple` (a list), a `Config`, a `Routine`, an `Affine`
(a row count) or a `Tensor`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from lanec.base.errors import Error, suggest
from lanec.base.units import counted
from lanec.ir.affine import Affine, Dim
from lanec.ir.graph import Tensor

from .limits import MAX_INTEGER_BITS, MAX_ITEMS, MAX_LIST_DEPTH, MAX_STRING
from .whole_numbers import Floats, NotAnInteger

Value: TypeAlias = Any
NUMBERS = (int, float)  # a bool is an int
RUN_TIME = (Tensor, Affine)


@dataclass(eq=False)
class Routine:
    """Anything that can be called."""

    name: str
    params: tuple[str, ...]
    optional: frozenset[str]

    @property
    def signature(self) -> str:
        params = (f"{name} = …" if name in self.optional else name for name in self.params)
        return f"{self.name}({', '.join(params)})"

    def match(self, positional: list[Value], keywords: dict[str, Value]) -> dict[str, Value]:
        """The arguments by parameter name. Those left to their defaults are absent."""
        return self.complete(self.by_name(positional, keywords))

    def by_name(self, positional: list[Value], keywords: dict[str, Value]) -> dict[str, Value]:
        if len(positional) > len(self.params):
            message = f"`{self.name}` takes {counted(len(self.params), 'argument')}, but got {len(positional)}"
            raise Error(message, self.usage)
        given = dict(zip(self.params, positional, strict=False))
        known = set(self.params) if keywords else ()
        for name, value in keywords.items():
            if name not in known:
                raise Error(f"`{self.name}` has no parameter `{name}`", suggest(name, self.params, self.usage))
            if name in given:
                raise Error(f"`{self.name}` got `{name}` twice", self.usage)
            given[name] = value
        return given

    def complete(self, given: dict[str, Value]) -> dict[str, Value]:
        for name in self.params:
            if name not in given and name not in self.optional:
                raise Error(f"`{self.name}` needs a value for `{name}`", self.usage)
        return given

    @property
    def usage(self) -> str:
        return f"it is called as `{self.signature}`"


@dataclass(eq=False)
class Config:
    """The config, or a part of it that has keys."""

    path: str
    entries: Mapping[str, Any]
    floats: Floats = field(default_factory=Floats)
    defaults: dict[str, Value] = field(default_factory=dict)  # for keys that are absent; a null one stays null
    _read: dict[str, Value] = field(default_factory=dict)  # Each layer may read a list that has an item for each layer.

    def read(self, key: str) -> Value:
        """`None` where the key is null, or is absent and has no default."""
        if key not in self._read:
            self._read[key] = self._converted(self.entries.get(key), f"{self.path}.{key}")
        return self.defaults[key] if self.takes_default(key) else self._read[key]

    def has(self, key: str) -> bool:
        return self.entries.get(key) is not None or (self.takes_default(key) and self.defaults[key] is not None)

    def takes_default(self, key: str) -> bool:
        return key in self.defaults and key not in self.entries

    def missing(self, key: str) -> Error:
        path = f"{self.path}.{key}"
        cure = f"give it a default with `{path} ?? …`, or a value with `--set {path.partition('.')[2]}=…`"
        if key in self.entries:
            return Error(f"`{path}` is null", cure)
        return Error(f"the config has no key `{path.partition('.')[2]}`", suggest(key, map(str, self.entries), cure))

    def _converted(self, entry: Any, key_path: str, indices: str = "") -> Value:
        if isinstance(entry, np.generic | np.ndarray):
            entry = entry.tolist()
        if isinstance(entry, Mapping):
            return Config(key_path + indices, entry, self.floats)
        if isinstance(entry, list | tuple):
            check_list(len(entry), indices.count("[") + 1)
            items = tuple(self._converted(item, key_path, f"{indices}[{at}]") for at, item in enumerate(entry))
            list_size(items)
            return items
        if isinstance(entry, int):
            return checked_integer(entry)
        if isinstance(entry, float):
            return self.floats.read(key_path, entry)
        if entry is None or isinstance(entry, str):
            return entry
        raise Error(f"`{key_path}{indices}` is a Python `{type(entry).__name__}`", "a config holds only what JSON can")


def checked_integer(value: int) -> int:
    if value.bit_length() > MAX_INTEGER_BITS:
        raise integer_too_large()
    return value


def integer_too_large() -> Error:
    return Error("this integer is too large", f"the limit is {MAX_INTEGER_BITS} bits; use a float")


def check_string(length: int) -> None:
    if length > MAX_STRING:
        raise Error("this string is too long", f"the limit is {MAX_STRING:,} characters")


def check_list(items: int, depth: int = 1) -> None:
    if items > MAX_ITEMS:
        hint = f"the limit is a million ({MAX_ITEMS:,}); loops are unrolled, so compute with tensors and `arange`"
        raise Error(f"a list or loop of {items:,} items is too long", hint)
    if depth > MAX_LIST_DEPTH:
        raise Error("lists nest too deeply here", f"the limit is {MAX_LIST_DEPTH} levels")


def list_size(items: tuple[Value, ...]) -> int:
    """The items of a list and of the lists inside it. Refuses too many, and too deep a nest."""
    total, depth, level = 0, 0, [items]
    while level:
        total, depth = total + sum(map(len, level)), depth + 1
        check_list(total, depth)
        level = [item for inner in level for item in inner if type(item) is tuple]
    return total


def text_of(value: Value) -> str:
    """A value as a string's `{…}` shows it."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        check_string(len(value))
        text = f"[{', '.join(map(text_of, value))}]"
        check_string(len(text))
        return text
    if isinstance(value, Tensor):
        raise Error(
            "a string cannot show a tensor, whose value comes at run time", "show its `.shape`, or leave it out"
        )
    if isinstance(value, Config):
        return value.path
    return value.name if isinstance(value, Routine) else str(value)


def describe(value: Value) -> str:
    """A value as a message names it."""
    if isinstance(value, Tensor):
        return f"a tensor {value.type}"
    if isinstance(value, Affine):
        return f"the row count `{value}`"
    if isinstance(value, tuple):
        return f"a list of {counted(len(value), 'item')}"
    if isinstance(value, str):
        return f'the string "{value[:60]}"'
    if isinstance(value, Routine):
        return f"the function `{value.name}`"
    if isinstance(value, slice) or value is ...:
        return "a slice"
    if value is None or isinstance(value, bool | Config):
        return f"`{text_of(value)}`"
    return f"the {'integer' if isinstance(value, int) else 'float'} {value}"


def truth(value: Value, what: str) -> bool:
    """Whether a compile-time value counts as true, as in Python."""
    if isinstance(value, RUN_TIME):
        hint = "to choose by data, use `where(condition, a, b)`"
        raise Error(f"{what} must be known at compile time, but is {describe(value)}", hint)
    return bool(value.entries if isinstance(value, Config) else value)


def integer(value: Value, what: str) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    hint = "give a whole number"
    message = f"{what} must be a compile-time integer, but is {describe(value)}"
    if isinstance(value, float):
        raise NotAnInteger(message, "divide with `//`, or convert with `i32(…)`")
    if isinstance(value, RUN_TIME):
        hint = "its value comes at run time; use numbers, `config` and fixed sizes from `.shape`"
    raise Error(message, hint)


def size_of(value: Value, what: str) -> Dim:
    """An integer or a row count."""
    return value if isinstance(value, Affine) else integer(value, what)


def axis_of(value: Value, rank: int) -> int:
    axis = integer(value, "an axis")
    if not -rank <= axis < rank:
        hint = f"the axes are {-rank}..{rank - 1}" if rank else "`x[none]` gives a scalar an axis"
        raise Error(f"there is no axis {axis} in a tensor of {counted(rank, 'axis', 'axes')}", hint)
    return axis % rank
