"""Decides which values are stored, and which are computed inside the loops that read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import inf, prod

from ..affine import nominal
from ..axes import axes_into
from ..graph import Op, Tensor, viewed
from ..job import Job
from ..ops import (
    Attention,
    Concat,
    Count,
    Gather,
    Iota,
    Literal,
    Lookup,
    Map,
    Matmul,
    Matvec,
    Reshape,
    Sweep,
    View,
    Windows,
    Write,
)
from ..passes.rewrite import under_views
from .graph import BatchedGraph
from .ops import Past
from .positions import is_positioned
from .streams import NO_STREAMS, Streams, find_streams

INLINABLE = (View, Map, Concat, Gather, Iota, Count)
INDEX_ARITHMETIC = frozenset({"add", "sub", "mul", "floordiv", "mod", "neg", "minimum", "maximum"})
HEAVIEST = 96  # nodes in one expression, which bounds its depth too
MOST_COPIES = 16  # of an index in one expression: a reshape repeats it for each axis that it merges
LARGE = 512  # elements


def inline_values(batched: BatchedGraph, job: Job) -> BatchedGraph:
    graph = batched.step
    positions = graph.params[1:2] if is_positioned(graph) else ()
    caches = {x for op in graph.ops for operand in op.attended for x in _state_behind(operand)}
    streams = find_streams(batched)
    while True:
        inlined, streamed = choose_inlined(graph.ops, (), positions, caches, job, streams)
        if not (stored := streams.possible - inlined - streamed):  # such a value outlives the state that it reads
            break
        streams = streams.storing(stored)
    return replace(batched, inlined=inlined | streamed, streamed=streamed, chosen=streams.chosen)


def choose_inlined(
    ops: Sequence[Op],
    results: Collection[Tensor],
    positions: Collection[Tensor],
    caches: Collection[Tensor],
    job: Job,
    streams: Streams = NO_STREAMS,
) -> tuple[set[Tensor], set[Tensor]]:
    """A value is inlined if that computes no element twice, and no write to state lies in between.

    Views, index arithmetic on `positions`, and elementwise functions of whole `caches` are inlined for any reader.
    What could be streamed is, unless it is inlined. Gives those two sets.
    """
    free = (_free(ops, positions, caches) | _chosen_keys(ops)) - streams.chosen
    for op in ops:  # a mask costs less to compute than to load, and a sweep may find that it always holds
        if (
            op.output in streams.possible
            and op.output.dtype == "bool"
            and all(x in free or x in positions for x in op.inputs)
        ):
            free.add(op.output)
    fuse = "elementwise" not in job.without
    demand: dict[Tensor, float] = defaultdict(float, {x: size(x) for x in results})  # evaluations that readers need
    inlined = set()
    for op in reversed(ops):
        x = op.output
        once = demand[x] <= size(x) * _repeats(op) or (demand[x] < inf and _shifts_an_argument(op))
        if x in free or (fuse and isinstance(op, INLINABLE) and once and x not in streams.chosen):
            inlined.add(x)
        times = demand[x] if x in inlined else _evaluations(op)
        for operand in op.inputs:
            share = size(operand) / max(1, size(x)) if isinstance(op, Concat) and size(operand) else 1
            demand[operand] += size(operand) if isinstance(op, Sweep) and operand is op.rest else times * share

    last_use = {x: at for at, op in enumerate(ops) for x in op.inputs}
    expiry: dict[Tensor, float] = {op.inputs[0]: at for at, op in enumerate(ops) if op.writes}
    windowed = {op.x for op in ops if isinstance(op, Windows) and not isinstance(op.x.op, Windows)}
    weight: dict[Tensor, int] = {}
    copies: dict[Tensor, int] = {}
    streamed = set()
    for op in ops:
        x = op.output
        if x not in inlined and x not in streams.possible:
            continue
        expires = inf if isinstance(op, Past) else min((expiry.get(y, inf) for y in op.inputs), default=inf)
        nodes = 1 + sum(weight.get(operand, 1) for operand in op.inputs)
        repeats = max((copies.get(operand, 1) for operand in op.inputs), default=1) * _merged_axes(op)
        if isinstance(op, Gather):  # the ids stand wherever the table's index does
            nodes *= copies.get(op.x, 1)
        crowds = x in windowed and (repeats > 1 or nodes > HEAVIEST // 2)  # or else the patches would be stored
        if x not in inlined or last_use.get(x, 0) > expires or nodes > HEAVIEST or repeats > MOST_COPIES or crowds:
            inlined.discard(x)
            if x in streams.possible and last_use.get(x, 0) <= expires:
                streamed.add(x)
                expiry[x] = expires
            continue
        expiry[x], weight[x], copies[x] = expires, nodes, repeats
        if isinstance(op, Map) and x not in free:
            job.matched(op.origin, f"`{op.label}` is computed inside the loop that reads it")
    return inlined, streamed


def size(x: Tensor) -> int:
    return prod(map(nominal, x.shape))


def _repeats(op: Op) -> int:
    """How often each element may be computed. A large outer product, or scaled state, costs more to store."""
    if op.label != "mul" or size(op.output) < LARGE or len(op.output.shape) < 2:
        return 1
    whole = [x for x in op.inputs if size(x) == size(op.output)]
    return 3 if [under_views(x).storage.role for x in whole] in ([], ["state"]) else 1


def _shifts_an_argument(op: Op) -> bool:
    """Such as `1 + scale`: under a broadcast, one more instruction costs less than one more kernel."""
    if op.label not in ("add", "sub", "mul", "neg"):
        return False
    bases = [under_views(x) for x in op.inputs if x.role != "constant" or size(x) > 1]
    return len(bases) == 1 and bases[0].role == "parameter" and bases[0].dtype == "f32"


def _evaluations(op: Op) -> float:
    """How many times an op that is stored evaluates each of its inputs' expressions."""
    if isinstance(op, Matmul | Attention):
        return inf  # what a matmul's input fuses with is decided among kernels
    if isinstance(op, Matvec):
        return size(op.output) * nominal(op.vector.shape[-1])
    if isinstance(op, Write | Lookup):
        return size(op.value if isinstance(op, Write) else op.ids)
    return size(op.output if isinstance(op, INLINABLE) or not op.inputs else op.inputs[0])


def _merged_axes(op: Op) -> int:
    """How many of its input's indices a reshape takes from one flat index."""
    if not isinstance(op, Reshape):
        return 1
    before, after = ([n for n in x.shape if n != 1] for x in (op.x, op.output))
    for end in (0, -1):
        while before and after and before[end] == after[end]:
            del before[end], after[end]
    return max(1, len(before))


def _free(ops: Sequence[Op], positions: Collection[Tensor], caches: Collection[Tensor]) -> set[Tensor]:
    free = set()
    indices = set(positions)
    whole = set(caches)
    for op in ops:
        x = op.output
        counting = isinstance(op, Iota | Count) or (isinstance(op, Literal) and x.row_size == 1)
        affine = isinstance(op, View) or (op.label in INDEX_ARITHMETIC and x.dtype == "i32")
        if counting or (affine and indices.issuperset(op.inputs)):
            indices.add(x)
        keeps_rows = any(operand in whole and operand.shape[:1] == x.shape[:1] for operand in op.inputs)
        if keeps_rows and (isinstance(op, INLINABLE) or op.writes):
            whole.add(x)
        if x in indices or isinstance(op, View) or (x in whole and not op.writes):
            free.add(x)
    return free


def _chosen_keys(ops: Sequence[Op]) -> set[Tensor]:
    """Keys and values that are gathered from state or joined with it, and what is done to them on the way."""
    shows_state: set[Tensor] = set()
    chosen: set[Tensor] = set()
    for op in (op for op in ops if isinstance(op, INLINABLE) and op.output.rows is None):
        sources = op.shown or op.inputs
        if any(x.storage.role == "state" or x in shows_state for x in sources):
            shows_state.add(op.output)
            if isinstance(op, Gather | Concat) or not chosen.isdisjoint(sources):
                chosen.add(op.output)
    attended = axes_into(ops, [(x, 0) for op in ops for x in op.attended if x in chosen])
    return shows_state.intersection(attended)


def _state_behind(x: Tensor, depth: int = 4) -> Iterator[Tensor]:
    """The state that `x` shows, through views and a few elementwise functions."""
    for base in viewed(x):
        if base.storage.role == "state":
            yield base.storage
        elif depth and isinstance(base.op, Map):
            for operand in base.op.args:
                if operand.shape[:1] == base.shape[:1]:
                    yield from _state_behind(operand, depth - 1)
