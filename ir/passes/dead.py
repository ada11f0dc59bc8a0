"""Dead code elimination."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..graph import Op, StepGraph
from ..job import Job
from ..ops import Attention, Map, Matvec, Reduce


def drop_dead_code(graph: StepGraph, job: Job) -> StepGraph:
    """Ops that feed no output, write or check are dropped."""

    def drop(op: Op) -> bool:
        if op.output.role != "constant" and isinstance(op, Matvec | Attention | Reduce | Map):
            job.matched(op.origin, f"nothing reads this `{op.label}`")
        return True

    return drop_unread(graph, drop)


def drop_unread(graph: StepGraph, may_drop: Callable[[Op], bool]) -> StepGraph:
    live = set(graph.outputs)
    kept = []
    for op in reversed(graph.ops):
        if op.output in live or _has_effect(op) or not may_drop(op):
            live.update(op.inputs)
            live.add(op.output)
            kept.append(op)
    bindings = {name: x for name, x in graph.bindings.items() if x in live or x.op is None}
    return replace(graph, ops=tuple(reversed(kept)), bindings=bindings)


def _has_effect(op: Op) -> bool:
    return op.effect or (op.output.role != "constant" and any(map(_has_effect, op.inner)))
