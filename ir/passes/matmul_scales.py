"""Moves a scale off a stored matrix."""

from __future__ import annotations

from typing import NamedTuple

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor, viewed
from ..job import Job
from ..ops import Gather, Map, Matvec, Transpose, View
from .rewrite import is_stored, rewrite, with_rank

DEEPEST = 8  # views between a matmul and the scaling of its matrix


class Scaled(NamedTuple):
    matrix: Tensor
    fn: str  # "mul" or "div"
    scale: Tensor


def move_scales(graph: StepGraph, job: Job) -> StepGraph:
    """A scale on a stored matrix moves to the matmul's input or output, so the matrix keeps its format."""

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if not isinstance(op, Matvec) or (scaled := _scaled(builder, op.matrix, DEEPEST)) is None:
            return None
        matrix, fn, scale = scaled
        *lead, rows, columns = with_rank(builder, scale, max(2, len(scale.shape))).shape
        if rows != 1 and columns != 1:
            job.missed(op.origin, "the matrix's scale varies along both of its axes, so it cannot move")
            return None
        job.matched(op.origin, f"the matrix's scale moves to the matmul's {'output' if columns == 1 else 'input'}")
        if columns == 1:
            return builder.map(fn, builder.add(Matvec(matrix, op.vector)), builder.reshape(scale, (*lead, rows)))
        return builder.add(Matvec(matrix, builder.map(fn, op.vector, builder.reshape(scale, (*lead, columns)))))

    return rewrite(graph, rule)


def _scaled(builder: Builder, x: Tensor, depth: int) -> Scaled | None:
    op = x.op
    if op is None or not depth or x.dtype != "f32":
        return None
    if isinstance(op, Map) and op.fn in ("mul", "div"):
        for matrix, scale in (op.args, op.args[::-1])[: 2 if op.fn == "mul" else 1]:
            if matrix.shape == x.shape and all(map(is_stored, viewed(matrix))):
                return Scaled(matrix, op.fn, scale)
    if isinstance(op, View | Gather) and (inner := _scaled(builder, op.x, depth - 1)):
        if all(size == 1 for size in inner.scale.shape):
            scale = builder.reshape(inner.scale, ())
        elif isinstance(op, Transpose):
            scale = builder.transpose(with_rank(builder, inner.scale, len(x.shape)), op.axes)
        else:
            return None
        return Scaled(builder.add(op.with_inputs([inner.matrix, *op.inputs[1:]])), inner.fn, scale)
    return None
