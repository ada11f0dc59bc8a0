"""The portable bodies of fused ops."""

from __future__ import annotations

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..job import Job
from .rewrite import rewrite


def lower_fused_ops(graph: StepGraph, job: Job) -> StepGraph:
    """A fused op that the target lacks expands into primitives. Its matrix is then never packed."""

    def rule(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if op.kind not in ("product", "lookup") or op.kind in job.target.ops:
            return None
        job.slow(op.origin, f"the `{job.target.name}` target has no `{op.kind}`: a plain loop reads f32 weights")
        if op.kind == "lookup":
            return builder.add("gather", *inputs, axis=0)
        matrix, vector, *ids = inputs
        return builder.add("matvec", builder.add("gather", matrix, *ids, axis=0) if ids else matrix, vector)

    return rewrite(graph, rule)
