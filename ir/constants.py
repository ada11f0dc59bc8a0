"""Constants as recipes: equal ones get equal keys, and so share storage."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator

from .graph import Tensor


def ingredients(x: Tensor) -> tuple[Tensor, ...]:
    return x.op.inputs if x.op else (x.initial,) if x.initial else ()


def stored_behind(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The declared tensors whose weights these are made from."""
    pending = list(tensors)[::-1]
    seen = set(pending)
    while pending:
        x = pending.pop()
        if x.sources:
            yield x
        fresh = [y for y in dict.fromkeys(ingredients(x)) if y not in seen]
        seen.update(fresh)
        pending += fresh


class RecipeKeys:
    """`source` names the data of a declared tensor."""

    def __init__(self, source: Callable[[Tensor], object] = lambda x: x.sources) -> None:
        self._source = source
        self._keys: dict[Tensor, str] = {}

    def __getitem__(self, wanted: Tensor) -> str:
        pending = [wanted]
        while pending:
            x = pending[-1]
            if missing := [y for y in ingredients(x) if y not in self._keys]:
                pending += missing
                continue
            parts = [self._keys[y] for y in ingredients(pending.pop())]
            if x.initial:
                self._keys[x] = parts[0]
                continue
            # Two score functions print alike, so they are told apart by identity.
            what = (x.op.kind, x.op.attrs, id(x.op) if x.op.attrs.get("score") else 0) if x.op else self._source(x)
            self._keys[x] = hashlib.sha256(repr((what, x.shape, x.dtype, parts)).encode()).hexdigest()[:32]
        return self._keys[wanted]
