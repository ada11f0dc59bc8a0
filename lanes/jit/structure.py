"""Nested tuples, lists and dicts, taken apart into their leaves and put together again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lanec.ir.errors import Error

MOST_DEPTH = 32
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


def frozen(value: Any) -> object:
    """A key that tells `1` from `True`, and a list from a tuple."""
    if isinstance(value, tuple | list | dict):
        return type(value), tuple(map(frozen, value.items() if isinstance(value, dict) else value))
    try:
        hash(value)
    except TypeError:
        hint = "pass arrays, numbers, things that can be hashed, and lists, tuples or dicts of those"
        raise Error(f"a traced function cannot take a `{type(value).__name__}`", hint) from None
    return type(value), value
