"""Common subexpressions."""

from __future__ import annotations

from collections.abc import Hashable

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..job import Job
from .rewrite import rewrite

COMMUTATIVE = frozenset({"add", "mul", "eq", "ne", "and", "or"})


def merge_common(graph: StepGraph, job: Job) -> StepGraph:
    """Equal ops on equal inputs become one. Two versions of state are never equal inputs."""
    seen: dict[Hashable, Tensor] = {}

    def rule(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if op.kind == "write":
            return None
        if op.kind == "check":  # of two equal checks, only the first can be the one that is reported
            attrs: Hashable = (op.attrs["low"], op.attrs["high"])
        else:
            attrs = tuple((name, repr(x) if isinstance(x, float) else x) for name, x in op.attrs.items())
        key = (op.kind, frozenset(inputs) if op.label in COMMUTATIVE else inputs, attrs)
        if key not in seen:
            seen[key] = builder.keep(op, inputs)
        elif op.output.role != "constant":
            job.matched(op.origin, f"this `{op.label}` was already computed")
        return seen[key]

    return rewrite(graph, rule)
