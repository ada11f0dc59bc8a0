"""Chooses the fused ops that read weights in their stored format."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from ..builder import Builder
from ..graph import Op, Shape, StepGraph, Tensor, fixed_sizes, viewed
from ..job import Job
from ..ops import Gather, Iota, Lookup, Matmul, Matvec, Reshape, Slice, Transpose
from .rewrite import is_stored, rewrite

NARROWEST_TABLE = 32  # a narrower one is read as plain f32
DEEPEST = 8  # views between a matmul and the gather of its matrix


class Choice(NamedTuple):
    """The matrices `stack[ids]`."""

    stack: Tensor  # a constant [E, n, k]
    ids: Tensor


def select_matmuls(graph: StepGraph, job: Job) -> StepGraph:
    """`matvec` of a constant or gathered constant matrix becomes a `Matmul`; a gather of stored rows, a `Lookup`."""

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if op.output.role == "constant" or op.output.dtype != "f32" or not all(x.row_size for x in op.inputs):
            return None
        if isinstance(op, Gather) and op.axis == 0 and len(op.ids) == 1 and _is_table(op.x):
            job.matched(op.origin, "rows are read from the stored table")
            return builder.add(Lookup(op.x, *op.ids))
        if not isinstance(op, Matvec):
            return None
        matrix, vector = op.matrix, op.vector
        if result := _matmul(builder, matrix, vector, op.output.shape):
            job.matched(op.origin, "a matmul with a packed matrix")
            return result
        if vector.role == "constant" and len(matrix.shape) == len(vector.shape) == 2 and matrix.rows is None:
            job.matched(op.origin, "a matmul with a packed matrix, transposed")
            return builder.swap_last(builder.add(Matmul(vector, matrix, ids=())))
        if any(map(is_stored, viewed(matrix))):
            job.slow(op.origin, "this matmul's matrix is rearranged at run time, so it is read as plain f32")
        return None

    return rewrite(graph, rule)


def _is_table(x: Tensor) -> bool:
    return len(x.shape) == 2 and isinstance(x.shape[1], int) and x.shape[1] >= NARROWEST_TABLE and is_stored(x)


def _matmul(builder: Builder, matrix: Tensor, vector: Tensor, shape: Shape) -> Tensor | None:
    lead = shape[:-1]
    if matrix.role == "constant" and prod(matrix.shape[:-2]) == 1:
        stack, ids = builder.reshape(matrix, matrix.shape[-2:]), []
    elif choice := _choice(builder, matrix, DEEPEST):
        stack, ids = choice.stack, [choice.ids]
    else:
        return None
    # A kernel sees a row count and at most one more leading axis: the items.
    fixed = fixed_sizes(lead)
    items = (*lead[: len(lead) - len(fixed)], prod(fixed)) if len(fixed) > 1 else lead
    vector = builder.reshape(builder.broadcast(vector, (*lead, vector.shape[-1])), (*items, vector.shape[-1]))
    ids = [builder.reshape(builder.broadcast(x, lead), items) for x in ids]
    return builder.reshape(builder.add(Matmul(stack, vector, tuple(ids))), shape)


def _choice(builder: Builder, x: Tensor, depth: int) -> Choice | None:
    """`x` as a gather of constant matrices. Views of each matrix move to the stack, and other views to the ids."""
    lead, rank, op = x.shape[:-2], len(x.shape), x.op
    if x.role == "constant":
        count = prod(lead)
        return Choice(builder.reshape(x, (count, *x.shape[-2:])), builder.reshape(builder.add(Iota(count)), lead))
    if not isinstance(op, Gather | Transpose | Slice | Reshape) or not depth or len(op.x.shape) < 2:
        return None
    if isinstance(op, Gather):
        chosen = op.x.role == "constant" and len(op.x.shape) == 3 and op.axis == 0 and len(op.ids) == 1
        return Choice(op.x, *op.ids) if chosen else None
    if (inner := _choice(builder, op.x, depth - 1)) is None:
        return None
    match op:
        case Transpose() if op.axes == (*range(rank - 2), rank - 1, rank - 2):
            return Choice(builder.swap_last(inner.stack), inner.ids)
        case Slice() if op.axis >= rank - 2:
            return Choice(builder.slice(inner.stack, op.axis - rank + 3, op.range), inner.ids)
        case Slice():
            return Choice(inner.stack, builder.slice(inner.ids, op.axis, op.range))
        case Reshape() if op.x.shape[-2:] == x.shape[-2:]:
            return Choice(inner.stack, builder.reshape(inner.ids, lead))
    return None
