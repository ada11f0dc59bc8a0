"""The ops on an append-only KV cache. With them, a row's result cannot depend on what later rows append."""

from __future__ import annotations

import numpy as np

from ..graph import Array, Counts, Tensor
from ..ops import View, Write


class Append(Write):
    """A write to row `pos`, which no other call of the sequence writes."""

    kind = "append"


class Prefix(View):
    """`x` up to index `pos` along an axis, and zeros beyond. Only ops that look no further read it."""

    kind = "prefix"
    pos: Tensor
    axis: int

    def first(self, pos: int) -> int:
        return 0

    def meaning(self, counts: Counts, x: Array, pos: Array) -> Array:
        rows, result = (*(slice(None),) * self.axis, slice(self.first(int(pos)), pos + 1)), np.zeros_like(x)
        result[rows] = x[rows]
        return result


class Window(Prefix):
    """The last `size` indices of a prefix."""

    kind = "window"
    size: int

    def first(self, pos: int) -> int:
        return max(0, pos - self.size + 1)
