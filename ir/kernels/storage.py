"""Where each state tensor lives, and in what order its elements lie."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from ..affine import Dim, of
from ..graph import DType, StepGraph, Tensor, fixed_sizes
from ..passes.caches import CacheStorage, PartNames
from ..target import Target
from .expr import ROW, loop_over, unclamped
from .groups import in_strips
from .indexing import flat_index
from .kernel import KEY_BLOCK, Attention, Kernel, Stages, flatten
from .layout import Strips
from .reach import find_reaches
from .staging import POSITIONED_STEPS, key_position, position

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
    """One state tensor, within each sequence's dense block, its settled block, or each of its pages.

    The first axis is cut into blocks of `KEY_BLOCK` unless `order` is "plain". Within a block, "rows" has whole
    rows one after another, "keys" has the position last, and "values" has it after the head.
    """

    shape: tuple[int, ...]
    dtype: DType
    element: str
    order: str
    paged: bool
    offset: int  # bytes
    reach: int | None = None  # if paged: a call at `pos` reads no row before `pos - reach + 1`; none if one may
    strips: Strips | None = None  # if plain
    settled: int = 0  # if it lies in the settled block: that block's entry in the page table, after the last page's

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
            return self.settled, self.strips.address(at, self.shape) if self.strips else flat_index(at, self.shape)
        block, row, depth = at[0] // KEY_BLOCK, at[0] % KEY_BLOCK, self._depth
        inside = flat_index((*at[1:depth], row, *at[depth:]), (*self.shape[1:depth], KEY_BLOCK, *self.shape[depth:]))
        return (block, inside) if self.paged else (self.settled, block * self.block_size + inside)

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
    settled_bytes: int
    quantised: PartNames


def lay_out_state(
    steps: Sequence[tuple[StepGraph, Sequence[Kernel]]], caches: CacheStorage, target: Target
) -> StateLayout:
    """State is paged if it has a row for each position, starts as zeros, and each call writes only its own rows.

    Slabs of equal reach lie together in a page, so that the part behind a window can be released as one range.
    """
    tensors: dict[Tensor, bool] = {}  # whether each may be paged
    orders: dict[Tensor, str] = {}
    strips: dict[Tensor, Strips] = {}
    for graph, kernels in steps:
        for x in graph.declared:
            if x.role == "state":
                tensors.setdefault(x, x.shape[:1] == (graph.context,) and not x.sources and not x.initial)
        for kernel in flatten(kernels):
            own = _own_row(graph, kernel)
            for stage in kernel.all_stages():
                if tensors.get(stage.out) and unclamped(stage.nest.out.at[0]) != own:
                    tensors[stage.out] = False
            if isinstance(kernel, Stages):
                strips |= in_strips(kernel, target)
            elif isinstance(kernel, Attention):
                key = key_position(kernel.op.keys.shape[0])
                for stage, order in ((kernel.keys, "keys"), (kernel.values, "values")):
                    for x in stage.reads:
                        if x.role == "state" and all(load.at[:1] == (key,) for load in stage.loads_of(x)):
                            orders.setdefault(x, order)
    elements = dict.fromkeys(caches.halves, "f16")
    for levels, scales in caches.quantised.values():
        elements |= {levels: "i8", scales: "f16"}
    slabs, ends = {}, dict.fromkeys(("dense", "page", "settled"), 0)
    settled = _settled(steps, [x for x, paged in tensors.items() if not paged])
    reaches = {x: reach for x, reach in find_reaches(steps).items() if tensors[x] and x.row_size}
    for x in sorted(tensors, key=lambda x: reaches.get(x, 0)):
        paged = tensors[x] and x.row_size > 0
        order = orders.get(x, "rows" if paged else "plain")
        block = "page" if paged else "settled" if x in settled else "dense"
        slab = Slab(fixed_sizes(x.shape), x.dtype, elements.get(x, x.dtype), order, paged, ends[block])
        slab = slab._replace(settled=settled.get(x, 0))
        slabs[x] = slab._replace(reach=reaches.get(x), strips=strips.get(x) if order == "plain" else None)
        ends[block] += aligned(slab.size * element_size(slab.element))
    return StateLayout({x.name: slabs[x] for x in tensors}, ends["dense"], ends["page"], ends["settled"], caches.parts)


def _settled(steps: Sequence[tuple[StepGraph, Sequence[Kernel]]], unpaged: Sequence[Tensor]) -> dict[Tensor, int]:
    """If decoding writes the dense block, what it only reads lies apart, so that forks go on sharing that."""
    decoding = [(graph, kernels) for graph, kernels in steps if graph.name in POSITIONED_STEPS]
    written = {x for _, kernels in decoding for kernel in kernels for x in kernel.writes}
    if written.isdisjoint(unpaged):
        return {}
    entry = -(-decoding[0][0].context // KEY_BLOCK)
    return {x: entry for x in unpaged if x not in written and not x.sources and not x.initial}


def _own_row(graph: StepGraph, kernel: Kernel) -> Dim | None:
    if graph.name not in POSITIONED_STEPS:
        return None
    tokens = graph.params[0].rows
    return position(graph.context) + (of(loop_over(ROW, tokens).symbol) if kernel.rows == tokens and tokens else 0)
