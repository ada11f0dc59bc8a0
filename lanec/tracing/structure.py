"""Nested tuples, lists and dicts, taken apart into their leaves and put together again; and their keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from types import MethodType
from typing import Any

import numpy as np

from lanec.base.errors import Error

from .compiled import ArrayType

MOST_DEPTH = 32
A_FLOAT = ArrayType((), np.dtype(object))  # stands for one of Python's in a key
Rebuild = Callable[[Iterable[Any]], Any]


def flatten(value: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Rebuild]:
    """The leaves, and a function that puts others in their places. It holds on to no leaf."""
    leaves: list[Any] = []

    def visit(item: Any, depth: int) -> Callable[[Iterator[Any]], Any]:
        if is_leaf(item):
            leaves.append(item)
            return next
        if not isinstance(item, tuple | list | dict):
            return lambda _: item
        if depth == MOST_DEPTH:
            raise Error("these lists, tuples or dicts nest too deeply", f"the limit is {MOST_DEPTH} levels")
        if isinstance(item, dict):
            named = {key: visit(inner, depth + 1) for key, inner in item.items()}
            return lambda new: {key: part(new) for key, part in named.items()}
        make, parts = getattr(type(item), "_make", type(item)), [visit(inner, depth + 1) for inner in item]
        return lambda new: make([part(new) for part in parts])

    whole = visit(value, 0)
    return leaves, lambda new: whole(iter(new))


def frozen(value: Any, objects: list[Any]) -> object:
    """A key that tells `1` from `True`, `0.0` from `-0.0`, and a list from a tuple.

    Whatever can hold more than the key shows is added to `objects`, to be watched.
    """
    kind = type(value)
    if kind in (int, bool, str, bytes, ArrayType) or value is None or isinstance(value, np.dtype):
        return kind, value
    if kind in (float, complex, range):
        return kind, repr(value)
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, tuple | list | dict) or kind is frozenset:
        objects += [] if kind.__module__ == "builtins" else [kind]
        return kind, tuple(frozen(item, objects) for item in (value.items() if isinstance(value, dict) else value))
    if kind is MethodType:
        return kind, frozen((value.__func__, value.__self__), objects)
    if not _can_hash(value):
        hint = "pass arrays, numbers, things that can be hashed, and lists, tuples or dicts of those"
        raise Error(f"a traced function cannot take a `{kind.__name__}`", hint)
    objects.append(value)
    return kind, value if (contents := _record(value)) is None else frozen(contents, objects)


def _can_hash(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _record(value: Any) -> tuple[Any, ...] | None:
    """All that a frozen dataclass holds, if that can be a key."""
    options = getattr(type(value), "__dataclass_params__", None)
    if not (options and options.frozen and options.eq):
        return None
    contents = {**getattr(value, "__dict__", {}), **{field.name: getattr(value, field.name) for field in fields(value)}}
    return items if _can_hash(items := tuple(contents.items())) else None


def is_same(one: Any, other: Any) -> bool:
    """Whether two objects with one key give one trace. That they are equal says too little, since `1 == True`."""
    return one is other or _record(one) is not None
