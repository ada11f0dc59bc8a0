"""Where each state tensor lives, and in what order its elements lie."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from ..affine import Dim
from ..formats import KEY_BLOCK, PartNames
from ..graph import NUMPY_TYPES, DType, Shape, fixed_sizes

ALIGNMENT = 64  # bytes: a cache line
ELEMENTS = NUMPY_TYPES | {"f16": np.float16, "bf16": np.uint16, "i8": np.int8}


def element_size(element: str) -> int:
    return np.dtype(ELEMENTS[element]).itemsize


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def strides(shape: Shape) -> list[int]:
    return [prod(fixed_sizes(shape[axis + 1 :])) for axis in range(len(shape))]


def flat_index(at: tuple[Dim, ...], shape: Shape) -> Dim:
    return sum(i * stride for i, stride in zip(at, strides(shape), strict=True))


class Strips(NamedTuple):
    """One axis is cut into strips. A strip's number follows the first `outer` axes, and the place in it comes last."""

    axis: int
    width: int
    outer: int

    def cut(self, shape: Shape) -> Shape:
        """The tensor's shape, with the axis as two."""
        return (*shape[: self.axis], shape[self.axis] // self.width, self.width, *shape[self.axis + 1 :])

    def axes(self, rank: int) -> tuple[int, ...]:
        """Those of the cut shape, in the order of memory."""
        others = [axis for axis in range(rank + 1) if axis not in (self.axis, self.axis + 1)]
        return (*others[: self.outer], self.axis, *others[self.outer :], self.axis + 1)

    def address(self, at: tuple[Dim, ...], shape: Shape) -> Dim:
        along = at[self.axis]
        index = (*at[: self.axis], along // self.width, along % self.width, *at[self.axis + 1 :])
        axes, sizes = self.axes(len(shape)), self.cut(shape)
        return flat_index(tuple(index[axis] for axis in axes), tuple(sizes[axis] for axis in axes))


class Slab(NamedTuple):
    """One state tensor, within each sequence's dense block, its read-only block, or each of its pages.

    The first axis is cut into blocks of `KEY_BLOCK` unless `order` is "plain". Within a block, "rows" has whole
    rows one after another, "keys" has the position last, and "values" has it after the head. A compressed cache has
    smaller blocks: row `r` lies in the page of position `r * every`.
    """

    shape: tuple[int, ...]
    dtype: DType
    element: str
    order: str
    paged: bool
    offset: int  # bytes
    window: int | None = None  # if paged: a call at `pos` reads no row before `pos - window + 1`; none if one may
    strips: Strips | None = None  # if plain
    read_only: int = 0  # if it lies in the read-only block: that block's entry in the page table, after the last page's
    every: int = 1  # if paged: the positions that write each row
    overwritten: bool = False  # if paged: truncation cannot undo its writes
    draft_only: bool = False  # it changes no result but those of `draft`
    fleeting: bool = False  # if so, and paged: no call reads a row more than a page before `pos`

    @property
    def block_rows(self) -> int:
        return -(-KEY_BLOCK // self.every)

    @property
    def block_size(self) -> int:
        return self.block_rows * prod(self.shape[1:])

    def rows_in(self, block: int) -> range:
        first, end = (-(-at * KEY_BLOCK // self.every) for at in (block, block + 1))
        return range(min(first, self.shape[0]), min(end, self.shape[0]))

    @property
    def size(self) -> int:
        """Elements in the dense block, or in one page."""
        if self.order == "plain":
            return prod(self.shape)
        return self.block_size * (1 if self.paged else -(-self.shape[0] // KEY_BLOCK))

    def address(self, at: tuple[Dim, ...]) -> tuple[Dim, Dim]:
        """The page, and the element within the slab."""
        if self.order == "plain":
            return self.read_only, self.strips.address(at, self.shape) if self.strips else flat_index(at, self.shape)
        rows, depth, first = self.block_rows, self._depth, at[0] * self.every
        if KEY_BLOCK % self.every:
            block, row = first // KEY_BLOCK, first % KEY_BLOCK // self.every
        else:
            block, row = at[0] // rows, at[0] % rows
        inside = flat_index((*at[1:depth], row, *at[depth:]), (*self.shape[1:depth], rows, *self.shape[depth:]))
        return (block, inside) if self.paged else (self.read_only, block * self.block_size + inside)

    def view(self, memory: np.ndarray) -> np.ndarray:
        """This tensor within some bytes: [blocks, block_rows, ...] unless plain. An axis in strips shows as two."""
        end = self.offset + self.size * element_size(self.element)
        elements: np.ndarray = memory[self.offset : end].view(ELEMENTS[self.element])
        if self.strips:
            sizes, axes = fixed_sizes(self.strips.cut(self.shape)), self.strips.axes(len(self.shape))
            return elements.reshape([sizes[axis] for axis in axes]).transpose(np.argsort(axes))
        if self.order == "plain":
            return elements.reshape(self.shape)
        depth, rows = self._depth, self.block_rows
        return np.moveaxis(elements.reshape(-1, *self.shape[1:depth], rows, *self.shape[depth:]), depth, 1)

    @property
    def _depth(self) -> int:
        """Where the position lies among a block's axes, counting from 1."""
        return {"rows": 1, "keys": len(self.shape), "values": 2 if len(self.shape) > 2 else 1}[self.order]


class StateLayout(NamedTuple):
    slabs: Mapping[str, Slab]
    dense_bytes: int
    page_bytes: int
    read_only_bytes: int
    quantised: PartNames
    pages: int  # entries of the page table, before the read-only block's
    guarded: bool = False  # whether `decode` takes the rows past its own for zeros, when it runs several at once
    position_axes: Mapping[str, int] = {}  # the declared axis that a slab has first, where that is another
