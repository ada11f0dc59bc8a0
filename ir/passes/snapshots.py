"""Copies that let writes to state happen in place."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from ..builder import Builder
from ..graph import VIEWS, Op, StepGraph, Tensor, viewed
from ..job import Job
from .caches import SCALES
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
    written = {op.output.storage for op in graph.ops if op.kind == "write"}
    snapshots: dict[Tensor, Tensor] = {}
    late = _late_reads(graph, written)

    def changes(x: Tensor) -> bool:
        return any(base.storage in written for base in viewed(x))

    def rule(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor:
        inputs = tuple(snapshots.get(old, new) for old, new in zip(op.inputs, inputs, strict=True))
        if op.kind == "write" and position[graph.users[op.inputs[0]][-1]] > position[op]:
            job.matched(op.origin, f"`{op.output.storage.name}` is copied first: its old value is read later")
            snapshots[op.inputs[0]] = builder.add("copy", inputs[0])
        apart = late.get(op) or [_is_better_apart(op, at, graph.context) and changes(x) for at, x in enumerate(inputs)]
        inputs = tuple(builder.add("copy", x) if copied else x for x, copied in zip(inputs, apart, strict=True))
        return builder.keep(op, inputs)

    return rewrite(graph, rule)


def _is_better_apart(op: Op, at: int, context: int) -> bool:
    """A counter in the same scan as a matrix would leave that scan no axis to split along."""
    if op.kind == "product":
        return True
    if op.kind == "attention":
        return at in (3, 4)  # the position and the length
    x = op.inputs[at]
    if op.kind not in ("map", "matvec", "gather", "write") or x.row_size > min(SMALL_STATE, op.output.row_size // 4):
        return False
    is_cache = len(x.shape) > 1 and x.shape[0] == context
    return not is_cache and not under_views(x).storage.name.endswith(SCALES)


class _Sources(NamedTuple):
    """Sets of state tensors, with a bit for each."""

    shown: int = 0  # what a value reads with nothing stored in between
    behind: int = 0  # what it depends on
    multiplied: int = 0  # what it depends on through a product


def _late_reads(graph: StepGraph, written: set[Tensor]) -> dict[Op, list[bool]]:
    """The elementwise ops, and which of their inputs, that show state which another input has from a product."""
    sources = {x: _Sources(1 << bit, 1 << bit) for bit, x in enumerate(written)}
    late = {}
    for op in graph.ops:
        inputs = [sources.get(x, _Sources()) for x in op.inputs]
        shown, behind, multiplied = (reduce(or_, masks) for masks in zip(_Sources(), *inputs, strict=True))
        if op.kind == "map" and shown & multiplied and op.output.row_size <= LARGEST_COPY:
            late[op] = [bool(x.shown & multiplied & ~x.multiplied) for x in inputs]
        if op.kind == "write":
            shown = inputs[0].shown
        elif op.kind not in VIEWS and op.kind not in ("map", "concat", "gather"):
            shown = 0
        sources[op.output] = _Sources(shown, behind, behind if op.kind == "product" else multiplied)
    return late


def _copy_outputs(graph: StepGraph) -> StepGraph:
    builder = builder_after(graph)
    outputs = []
    for x in graph.outputs:
        builder.origin = x.origin or builder.origin
        outputs.append(builder.add("copy", x))
    return replace(graph, ops=(*graph.ops, *builder.ops), outputs=tuple(outputs))
