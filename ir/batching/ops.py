"""The ops on a cache in a batch. With them, a row's result cannot depend on what later rows write.

A call at `pos` writes row `pos // every` of a cache: its own row.
"""

from __future__ import annotations

import numpy as np

from ..graph import Array, Counts, Tensor
from ..ops import View, Write


class Append(Write):
    """A write to row `pos`, which no other call of the sequence writes."""

    kind = "append"


class Bounded(View):
    """Some rows of a cache, and zeros for the others. Only ops that look no further read it."""

    pos: Tensor
    every: int

    def rows(self, pos: int) -> slice:
        raise NotImplementedError

    @property
    def looks_back(self) -> bool:
        """Whether it shows what other calls wrote."""
        return True

    def meaning(self, counts: Counts, x: Array, pos: Array) -> Array:
        rows, result = self.rows(int(pos)), np.zeros_like(x)
        result[rows] = x[rows]
        return result

    def attribute_texts(self) -> list[str]:
        return [text for text in super().attribute_texts() if text != "every=1"]


class Prefix(Bounded):
    """The rows that no later call writes."""

    kind = "prefix"

    def rows(self, pos: int) -> slice:
        return slice((pos + 1) // self.every)


class Past(Bounded):
    """The rows before the call's own. They are the same before its write and after it."""

    kind = "past"

    def rows(self, pos: int) -> slice:
        return slice(pos // self.every)


class Window(Bounded):
    """The last `size` rows, up to the call's own."""

    kind = "window"
    size: int

    def rows(self, pos: int) -> slice:
        return slice(max(0, pos // self.every - self.size + 1), pos // self.every + 1)

    @property
    def looks_back(self) -> bool:
        return self.size > 1


class Guarded(Bounded):
    """For a reader that may look anywhere. Kernels test each index, and give zeros past the call's own row.

    A sequence that was called out of order may hold more than zeros there. Its rows run one at a time, unguarded.
    """

    kind = "guarded"

    def rows(self, pos: int) -> slice:
        return slice(pos // self.every + 1)


class Latest(View):
    """`x` with `own` as the call's own row, which later calls of the batch have overwritten in the cache."""

    kind = "latest"
    own: Tensor
    pos: Tensor
    every: int

    def meaning(self, counts: Counts, x: Array, own: Array, pos: Array) -> Array:
        result = x.copy()
        result[min(int(pos) // self.every, len(x) - 1)] = own
        return result


class Ring(View):
    """A ring, once this call and the batch's earlier ones have each put their `value` in row `pos % len(x)`.

    `x` is the ring as it was before the batch. It is written only when all rows have read it. With a `lag` of 1, this
    call has not put its value there yet.
    """

    kind = "ring"
    value: Tensor
    pos: Tensor
    lag: int

    def meaning(self, counts: Counts, x: Array, value: Array, pos: Array) -> Array:
        result = x.copy()
        result[int(pos) % len(x)] = x[int(pos) % len(x)] if self.lag else value
        return result
