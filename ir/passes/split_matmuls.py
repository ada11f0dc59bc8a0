"""Matmuls whose output is only ever read in slices."""

from __future__ import annotations

from functools import cache
from typing import TypeGuard

from ..builder import Builder
from ..graph import Op, Range, StepGraph, Tensor
from ..job import Job
from ..ops import Map, Matmul, Slice
from .rewrite import rewrite

MOST_PIECES = 8
DEEPEST = 4  # elementwise ops between the matmul and the slices


def split_matmuls(graph: StepGraph, job: Job) -> StepGraph:
    """Slices of a matmul become matmuls with slices of its matrix.

    A checkpoint's joint QKV or gate-up matrix then takes the same form as separate ones, and fuses as they do.
    """
    outputs = set(graph.outputs)

    def follows_matmul(x: Tensor, depth: int) -> bool:
        if not isinstance(x.op, Map):
            return isinstance(x.op, Matmul)
        varying = [y for y in x.op.args if y.role != "constant"]
        if not depth or len(varying) != 1 or varying[0].shape != x.shape:
            return False
        return len(graph.users[varying[0]]) == 1 and varying[0] not in outputs and follows_matmul(varying[0], depth - 1)

    @cache
    def can_split(x: Tensor) -> bool:
        if not follows_matmul(x, DEEPEST):
            return False
        users = graph.users[x]
        if x in outputs or not all(map(_slices_last_axis, users)):
            reason = "it is also read whole"
        elif len(users) > MOST_PIECES:
            reason = f"it is read in more than {MOST_PIECES} pieces"
        elif sum(op.output.shape[-1] for op in users) > x.shape[-1]:  # type: ignore[operator]
            reason = "its slices overlap"
        else:
            job.matched(users[0].origin, f"the matmul is split into {len(users)}, by rows of its matrix")
            return True
        job.missed(users[0].origin, f"the matmul stays in one piece: {reason}")
        return False

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if _slices_last_axis(op) and can_split(old.inputs[0]):
            return _sliced(builder, op.x, op.range)
        return None

    return rewrite(graph, rule)


def _slices_last_axis(op: Op) -> TypeGuard[Slice]:
    return isinstance(op, Slice) and op.axis == len(op.output.shape) - 1 and op.output.row_size > 0


def _sliced(builder: Builder, x: Tensor, part: Range) -> Tensor:
    if x.role == "constant":
        return builder.slice(x, len(x.shape) - 1, part) if x.shape and x.shape[-1] != 1 else x
    op = x.op
    if isinstance(op, Map):
        return builder.add(Map(tuple(_sliced(builder, y, part) for y in op.args), op.fn))
    assert isinstance(op, Matmul)
    return builder.add(Matmul(builder.slice(op.matrix, len(op.matrix.shape) - 2, part), op.vector, op.ids))
