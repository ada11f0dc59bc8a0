"""Constants as recipes: equal ones get equal keys, and so share storage."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from .graph import Tensor, reachable
from .structure import attributes

T = TypeVar("T")


def ingredients(x: Tensor) -> tuple[Tensor, ...]:
    return x.op.inputs if x.op else (x.initial,) if x.initial else ()


def stored_behind(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The declared tensors whose weights these are made from."""
    return (x for x in reachable(list(tensors)[::-1], ingredients) if x.sources)


def derive(constant: Tensor, known: dict[Tensor, T], rule: Callable[[Tensor, list[T]], T]) -> T:
    """What `rule` makes of a constant, given what it made of the ingredients. `known` remembers every answer."""
    pending = [constant]
    while pending:
        x = pending[-1]
        if x in known:
            pending.pop()
        elif missing := [y for y in ingredients(x) if y not in known]:
            pending += missing
        else:
            known[x] = rule(x, [known[y] for y in ingredients(x)])
    return known[constant]


class RecipeKeys:
    """A hash of how each constant is made. `source` names the data of a declared tensor."""

    def __init__(self, source: Callable[[Tensor], object] = lambda x: x.sources) -> None:
        self._source = source
        self._keys: dict[Tensor, str] = {}

    def __getitem__(self, constant: Tensor) -> str:
        return derive(constant, self._keys, self._key)

    def _key(self, x: Tensor, parts: list[str]) -> str:
        if x.initial:
            return parts[0]
        what = (x.op.kind, attributes(x.op)) if x.op else self._source(x)
        return hashlib.sha256(repr((what, x.shape, x.dtype, parts)).encode()).hexdigest()[:32]
