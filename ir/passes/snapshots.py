"""Copies that let writes to state happen in place."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor, viewed
from ..job import Job
from ..ops import Attention, Copy, Gather, Map, Matmul, Matvec, Write
from .rewrite import builder_after, rewrite, under_views

LARGEST_COPY = 1 << 16  # elements for each row; a loop over time is better than a copy of a whole cache
SMALL_STATE = 8192  # elements


def insert_copies(graph: StepGraph, job: Job) -> StepGraph:
    """Copies each output to the caller's buffer, and each version of state that is read after it is overwritten.

    A scan holds every reader of its state, so a reader that is better left outside gets a copy too: a product, an
    elementwise function that meets the state again after a product, and an op that is larger than the state it reads.
    """
    graph = _copy_outputs(graph)
    position = {op: at for at, op in enumerate(graph.ops)}
    written = {op.output.storage for op in graph.ops if op.writes}
    snapshots: dict[Tensor, Tensor] = {}
    late = _late_reads(graph, written)

    def changes(x: Tensor) -> bool:
        return any(base.storage in written for base in viewed(x))

    def rule(builder: Builder, op: Op, old: Op) -> Tensor:
        inputs = tuple(snapshots.get(x, new) for x, new in zip(old.inputs, op.inputs, strict=True))
        if isinstance(old, Write) and position[graph.users[old.target][-1]] > position[old]:
            job.matched(op.origin, f"`{op.output.storage.name}` is copied first: its old value is read later")
            snapshots[old.target] = builder.add(Copy(inputs[0]))
        pairs = zip(old.inputs, inputs, strict=True)
        apart = late.get(old) or [_is_better_apart(old, x, graph.context) and changes(new) for x, new in pairs]
        inputs = tuple(builder.add(Copy(x)) if copied else x for x, copied in zip(inputs, apart, strict=True))
        return builder.keep(op, inputs)

    return rewrite(graph, rule)


def _is_better_apart(op: Op, x: Tensor, context: int) -> bool:
    """A counter in the same scan as a matrix would leave that scan no axis to split along."""
    if isinstance(op, Matmul):
        return True
    if isinstance(op, Attention):
        return x in (op.pos, op.length)
    if not isinstance(op, Map | Matvec | Gather | Write) or x.row_size > min(SMALL_STATE, op.output.row_size // 4):
        return False
    is_cache = len(x.shape) > 1 and x.shape[0] == context
    return not is_cache and under_views(x).storage.part != "scales"


class _Sources(NamedTuple):
    """Sets of state tensors, with a bit for each."""

    shown: int = 0  # what a value reads with nothing stored in between
    behind: int = 0  # what it depends on
    multiplied: int = 0  # what it depends on through a product


def _late_reads(graph: StepGraph, written: set[Tensor]) -> dict[Op, list[bool]]:
    """The elementwise ops, and which of their inputs, that show state which another input has from a product."""
    sources = {x: _Sources(1 << bit, 1 << bit) for bit, x in enumerate(written)}
    late: dict[Op, list[bool]] = {}
    for op in graph.ops:
        inputs = [sources.get(x, _Sources()) for x in op.inputs]
        shown, behind, multiplied = (reduce(or_, masks) for masks in zip(_Sources(), *inputs, strict=True))
        if isinstance(op, Map) and shown & multiplied and op.output.row_size <= LARGEST_COPY:
            late[op] = [bool(x.shown & multiplied & ~x.multiplied) for x in inputs]
        if op.writes:
            shown = inputs[0].shown
        elif not op.shown and not isinstance(op, Map):
            shown = 0
        sources[op.output] = _Sources(shown, behind, behind if isinstance(op, Matmul) else multiplied)
    return late


def _copy_outputs(graph: StepGraph) -> StepGraph:
    builder = builder_after(graph)
    outputs = []
    for x in graph.outputs:
        builder.origin = x.origin or builder.origin
        outputs.append(builder.add(Copy(x)))
    return replace(graph, ops=(*graph.ops, *builder.ops), outputs=tuple(outputs))
