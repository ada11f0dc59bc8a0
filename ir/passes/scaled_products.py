"""Scales on a matrix."""

from __future__ import annotations

from typing import NamedTuple

from ..builder import Builder
from ..graph import VIEWS, Op, StepGraph, Tensor, viewed
from ..job import Job
from .rewrite import again, is_stored, rewrite, with_rank

DEEPEST = 8  # views between a product and the scaling of its matrix


class Scaled(NamedTuple):
    matrix: Tensor
    fn: str  # "mul" or "div"
    scale: Tensor


def move_scales(graph: StepGraph, job: Job) -> StepGraph:
    """A scale on a stored matrix moves to the product's input or output, so the matrix keeps its format."""

    def rule(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
        scaled = _scaled(builder, inputs[0], DEEPEST) if op.kind == "matvec" else None
        if scaled is None:
            return None
        matrix, fn, scale = scaled
        *lead, rows, columns = with_rank(builder, scale, max(2, len(scale.shape))).shape
        if rows != 1 and columns != 1:
            job.missed(op.origin, "the matrix's scale varies along both of its axes, so it cannot move")
            return None
        job.matched(op.origin, f"the matrix's scale moves to the product's {'output' if columns == 1 else 'input'}")
        if columns == 1:
            return builder.map(fn, builder.add("matvec", matrix, inputs[1]), builder.reshape(scale, (*lead, rows)))
        return builder.add("matvec", matrix, builder.map(fn, inputs[1], builder.reshape(scale, (*lead, columns))))

    return rewrite(graph, rule)


def _scaled(builder: Builder, x: Tensor, depth: int) -> Scaled | None:
    op = x.op
    if op is None or not depth or x.dtype != "f32":
        return None
    if op.label in ("mul", "div"):
        for matrix, scale in (op.inputs, op.inputs[::-1])[: 2 if op.label == "mul" else 1]:
            if matrix.shape == x.shape and all(map(is_stored, viewed(matrix))):
                return Scaled(matrix, op.label, scale)
    if (op.kind in VIEWS or op.kind == "gather") and (inner := _scaled(builder, op.inputs[0], depth - 1)):
        if all(size == 1 for size in inner.scale.shape):
            scale = builder.reshape(inner.scale, ())
        elif op.kind == "transpose":
            scale = again(builder, op, [with_rank(builder, inner.scale, len(x.shape))])
        else:
            return None
        return Scaled(again(builder, op, [inner.matrix, *op.inputs[1:]]), inner.fn, scale)
    return None
