"""The portable bodies of fused ops."""

from __future__ import annotations

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..job import Job
from ..ops import Gather, Lookup, Matmul, Matvec
from .rewrite import rewrite


def lower_fused_ops(graph: StepGraph, job: Job) -> StepGraph:
    """A fused op that the target lacks expands into primitives. The matrix is then never packed."""

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if not isinstance(op, Matmul | Lookup) or op.kind in job.target.ops:
            return None
        job.slow(op.origin, f"the `{job.target.name}` target has no `{op.kind}`: a plain loop reads f32 weights")
        return expanded(builder, op)

    return rewrite(graph, rule)


def expanded(builder: Builder, op: Matmul | Lookup) -> Tensor:
    if isinstance(op, Lookup):
        return builder.add(Gather(op.matrix, (op.ids,), 0))
    return builder.add(Matvec(builder.add(Gather(op.matrix, op.ids, 0)) if op.ids else op.matrix, op.vector))
