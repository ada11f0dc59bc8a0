"""Where each state tensor lives, and in what order its elements lie."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from ..affine import Dim
from ..batching.state import StateUses
from ..graph import DType, fixed_sizes
from ..passes.caches import CacheStorage, PartNames
from ..target import Target
from .groups import in_strips
from .indexing import flat_index
from .kernel import KEY_BLOCK, Kernel, Stages, flatten
from .layout import Strips

ALIGNMENT = 64  # bytes: a cache line
ELEMENTS: dict[str, type] = {
    "f32": np.float32,
    "i32": np.int32,
    "f64": np.float64,
    "i64": np.int64,
    "bool": np.bool_,
    "f16": np.float16,
    "bf16": np.uint16,
    "i8": np.int8,
}


def element_size(element: str) -> int:
    return np.dtype(ELEMENTS[element]).itemsize


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Slab(NamedTuple):
    """One state tensor, within each sequence's dense block, its read-only block, or each of its pages.

    The first axis is cut into blocks of `KEY_BLOCK` unless `order` is "plain". Within a block, "rows" has whole
    rows one after another, "keys" has the position last, and "values" has it after the head.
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

    @property
    def block_size(self) -> int:
        return KEY_BLOCK * prod(self.shape[1:])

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
        block, row, depth = at[0] // KEY_BLOCK, at[0] % KEY_BLOCK, self._depth
        inside = flat_index((*at[1:depth], row, *at[depth:]), (*self.shape[1:depth], KEY_BLOCK, *self.shape[depth:]))
        return (block, inside) if self.paged else (self.read_only, block * self.block_size + inside)

    def view(self, memory: np.ndarray) -> np.ndarray:
        """This tensor within some bytes: [blocks, KEY_BLOCK, ...] unless plain. An axis in strips shows as two."""
        end = self.offset + self.size * element_size(self.element)
        elements: np.ndarray = memory[self.offset : end].view(ELEMENTS[self.element])
        if self.strips:
            sizes, axes = fixed_sizes(self.strips.cut(self.shape)), self.strips.axes(len(self.shape))
            return elements.reshape([sizes[axis] for axis in axes]).transpose(np.argsort(axes))
        if self.order == "plain":
            return elements.reshape(self.shape)
        depth = self._depth
        return np.moveaxis(elements.reshape(-1, *self.shape[1:depth], KEY_BLOCK, *self.shape[depth:]), depth, 1)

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


def lay_out_state(
    state: StateUses, context: int, kernels: Iterable[Kernel], caches: CacheStorage, target: Target
) -> StateLayout:
    """Slabs of equal window lie together in a page, so that the part behind it can be released as one range."""
    strips = {x: cut for k in flatten(kernels) if isinstance(k, Stages) for x, cut in in_strips(k, target).items()}
    elements = dict.fromkeys(caches.halves, "f16")
    for levels, scales in caches.quantised.values():
        elements |= {levels: "i8", scales: "f16"}
    # If decoding writes the dense block, what it only reads lies apart, so that forks never copy that.
    apart = any(not use.paged and not use.read_only for use in state.values())
    slabs, ends = {}, dict.fromkeys(("dense", "page", "read-only"), 0)
    for x, use in sorted(state.items(), key=lambda item: item[1].window or 0):
        order = use.attended or ("rows" if use.paged else "plain")
        read_only = apart and use.read_only and not x.sources and not x.initial
        block = "page" if use.paged else "read-only" if read_only else "dense"
        slab = slabs[x] = Slab(
            fixed_sizes(x.shape),
            x.dtype,
            elements.get(x, x.dtype),
            order,
            use.paged,
            offset=ends[block],
            window=use.window,
            strips=strips.get(x) if order == "plain" else None,
            read_only=-(-context // KEY_BLOCK) if block == "read-only" else 0,
        )
        ends[block] += aligned(slab.size * element_size(slab.element))
    return StateLayout({x.name: slabs[x] for x in state}, ends["dense"], ends["page"], ends["read-only"], caches.parts)
