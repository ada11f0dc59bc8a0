"""Common subexpression elimination."""

from __future__ import annotations

from collections.abc import Hashable

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..job import Job
from ..ops import Check
from .rewrite import rewrite

COMMUTATIVE = frozenset({"add", "mul", "eq", "ne", "and", "or"})


def merge_common(graph: StepGraph, job: Job) -> StepGraph:
    """Equal ops on equal inputs become one. Two versions of state are never equal inputs."""
    seen: dict[Hashable, Tensor] = {}

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if op.writes:
            return None
        if isinstance(op, Check):  # of two equal checks, only the first can be the one that is reported
            attrs: Hashable = (op.low, op.high)
        else:
            attrs = tuple([repr(x) if isinstance(x, float) else x for x in op.attrs.values()])
        key = (op.kind, frozenset(op.inputs) if op.label in COMMUTATIVE else op.inputs, attrs)
        if key not in seen:
            seen[key] = builder.keep(op)
        elif op.output.role != "constant":
            job.matched(op.origin, f"this `{op.label}` was already computed")
        return seen[key]

    return rewrite(graph, rule)
