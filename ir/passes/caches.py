"""KV caches in fewer bits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from lanec.base.errors import CacheOverflow

from ..builder import Builder, moved
from ..drafts import draft_only
from ..formats import CACHE_BLOCK, F16_OVERFLOW, PartNames
from ..graph import Op, Range, StepGraph, Tensor, fixed_sizes
from ..job import Job
from ..ops import Check, Reduce, Write
from .rewrite import rewrite, with_outputs_copied

F16_LARGEST = 65504


class Quantised(NamedTuple):
    """A `q8_0` cache is two state tensors: its elements over their block's scale, and the scales."""

    levels: Tensor  # i32, stored in a byte each
    scales: Tensor  # f32, stored as f16


class CacheStorage(NamedTuple):
    halves: frozenset[Tensor]  # the caches that are stored as f16
    quantised: Mapping[Tensor, Quantised]
    saturating: frozenset[Tensor] = frozenset()  # a draft's: an overflow there must not widen the others

    @property
    def parts(self) -> PartNames:
        return {x.name: (levels.name, scales.name) for x, (levels, scales) in self.quantised.items()}

    def replacing(self, new: Mapping[Tensor, Tensor]) -> CacheStorage:
        quantised = {x: Quantised(*(new.get(part, part) for part in parts)) for x, parts in self.quantised.items()}
        return self._replace(halves=frozenset(new.get(x, x) for x in self.halves), quantised=quantised)


def choose_cache_storage(graphs: Iterable[StepGraph], format: str, job: Job) -> CacheStorage:
    """A cache that is written in parts of its last axis, or does not start as zeros, is f16 in place of q8_0."""
    graphs = list(graphs)
    caches = {graph.tensors[name] for graph in graphs for name in graph.caches()} if format != "f32" else set()
    caches = {x for x in caches if x.dtype == "f32" and x.shape and x.row_size}
    quantised = {}
    if format == "q8_0":
        writes = (op for graph in graphs for op in graph.ops if isinstance(op, Write) and op.output.storage in caches)
        partial = {op.output.storage for op in writes if op.index[-1] != (0, 1, op.output.shape[-1])}
        for x in sorted(caches, key=lambda x: x.name):
            assert x.origin is not None and isinstance(x.shape[-1], int)
            if x in partial or x.initial or x.sources:
                job.slow(x.origin, "this cache is stored as f16: q8_0 needs whole rows written, and zeros to start")
                continue
            blocks = x.shape[-1] // CACHE_BLOCK if x.shape[-1] % CACHE_BLOCK == 0 else 1
            scales = replace(x, name=f"{x.name}:scales", part="scales", shape=(*x.shape[:-1], blocks))
            quantised[x] = Quantised(replace(x, name=f"{x.name}:levels", part="levels", dtype="i32"), scales)
    return CacheStorage(frozenset(caches - quantised.keys()), quantised, frozenset(caches & draft_only(graphs)))


def narrow_caches(graph: StepGraph, storage: CacheStorage) -> StepGraph:
    """Writes to a cache round to its format. Reads of a quantised one multiply its two tensors."""
    current = dict(storage.quantised)
    values: dict[Tensor, Tensor] = {}

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        cache = op.output.state
        for x in old.inputs:  # the first version is unpacked before the first op that names it
            if x in storage.quantised and x not in values:
                values[x] = _unpack(builder, storage.quantised[x])
        op = moved(op, tuple(values.get(x, x) for x in op.inputs)) if values else op
        to_f16 = _saturated if cache in storage.saturating else _to_f16
        if isinstance(op, Write) and cache in storage.halves:
            return builder.keep(op, (op.target, to_f16(builder, op.value), *op.ids))
        if not isinstance(op, Write) or cache not in current:
            return builder.keep(op)
        levels, scales = current[cache]
        new = _pack(builder, op.value, fixed_sizes(scales.shape)[-1], to_f16)
        current[cache] = Quantised(
            builder.add(Write(levels, new.levels, op.ids, op.index)),
            builder.add(Write(scales, new.scales, op.ids, (*op.index[:-1], Range(0, 1, scales.shape[-1])))),
        )
        return _unpack(builder, current[cache])

    if not storage.halves and not storage.quantised:
        return graph
    declared = tuple(part for x in graph.declared for part in storage.quantised.get(x, (x,)))
    graph = with_outputs_copied(graph, storage.quantised)  # a cache that is returned needs an op to read it
    return replace(rewrite(graph, rule), declared=declared)


def _to_f16(builder: Builder, x: Tensor) -> Tensor:
    """The call fails where a finite value would become infinite."""
    whole = builder.map("i32", builder.map("add", x, builder.map("sub", x, x)))  # an infinity gives NaN, and so 0
    builder.add(Check(whole, 1 - F16_OVERFLOW, F16_OVERFLOW - 1, CacheOverflow.MESSAGE, CacheOverflow.HINT))
    return builder.map("f16", x)


def _saturated(builder: Builder, x: Tensor) -> Tensor:
    low, high = (builder.literal(sign * F16_LARGEST, "f32") for sign in (-1, 1))
    return builder.map("f16", builder.map("minimum", builder.map("maximum", x, low), high))


def _pack(builder: Builder, x: Tensor, blocks: int, to_f16: Callable[[Builder, Tensor], Tensor]) -> Quantised:
    grouped = builder.reshape(x, (*x.shape[:-1], blocks, x.shape[-1] // blocks))
    largest = builder.add(Reduce(builder.map("abs", grouped), "max", len(x.shape)))
    scales = builder.map("div", largest, builder.literal(127, "f32"))
    levels = builder.map("i32", builder.map("round", builder.map("div", grouped, scales)))  # 0 / 0 gives 0
    return Quantised(builder.reshape(levels, x.shape), builder.reshape(to_f16(builder, scales), grouped.shape[:-1]))


def _unpack(builder: Builder, cache: Quantised) -> Tensor:
    shape, blocks = cache.levels.shape, cache.scales.shape
    assert isinstance(blocks[-1], int)
    grouped = builder.reshape(builder.map("f32", cache.levels), (*blocks, shape[-1] // blocks[-1]))
    return builder.reshape(builder.map("mul", grouped, builder.reshape(cache.scales, (*blocks, 1))), shape)
