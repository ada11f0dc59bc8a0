"""An order for a tensor's elements that suits a scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..affine import Dim
from ..graph import Shape
from .indexing import Index, flat_index


class Strips(NamedTuple):
    """One axis is cut into strips. A strip's number follows the first `outer` axes, and the place in it comes last."""

    axis: int
    width: int
    outer: int

    def cut(self, shape: Sequence[Dim]) -> Shape:
        """The tensor's shape, with the axis as two."""
        return (*shape[: self.axis], shape[self.axis] // self.width, self.width, *shape[self.axis + 1 :])

    def axes(self, rank: int) -> tuple[int, ...]:
        """Those of the cut shape, in the order of memory."""
        others = [axis for axis in range(rank + 1) if axis not in (self.axis, self.axis + 1)]
        return (*others[: self.outer], self.axis, *others[self.outer :], self.axis + 1)

    def address(self, at: Index, shape: Shape) -> Dim:
        along = at[self.axis]
        index = (*at[: self.axis], along // self.width, along % self.width, *at[self.axis + 1 :])
        axes, sizes = self.axes(len(shape)), self.cut(shape)
        return flat_index(tuple(index[axis] for axis in axes), tuple(sizes[axis] for axis in axes))
