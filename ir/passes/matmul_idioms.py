"""Matmul idioms: matmuls that a program writes as a sum of multiplications."""

from __future__ import annotations

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor, viewed
from ..job import Job
from ..ops import Matvec, Reduce
from .rewrite import args_of, is_stored, rewrite, with_rank

SMALLEST = 1024  # weights; a smaller matrix does as well in a plain loop


def recognise_matmul_idioms(graph: StepGraph, job: Job) -> StepGraph:
    """`sum(w * x)` over either axis of a stored matrix `w` becomes `matvec`."""

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if not isinstance(op, Reduce) or op.fn != "sum" or op.output.role == "constant" or op.x.dtype != "f32":
            return None
        factors, shape, rank = args_of(op.x, "mul"), op.x.shape, len(op.x.shape)
        along = op.axis - rank
        if not factors or rank < 2 or along < -2:
            return None
        for matrix, vector in (factors, factors[::-1]):
            whole = matrix.shape[-2:] == shape[-2:] and matrix.row_size >= SMALLEST
            sizes = (1, 1, *vector.shape)
            if not (
                whole and all(map(is_stored, viewed(matrix))) and (sizes[along], sizes[-3 - along]) == (shape[along], 1)
            ):
                continue
            if len(graph.users[old.inputs[0]]) > 1:
                job.missed(op.origin, "this sum is a matmul, but its terms are read elsewhere")
                return None
            job.matched(op.origin, "this sum is a matmul with a stored matrix")
            flat = builder.reshape(vector, (*with_rank(builder, vector, rank).shape[:-2], shape[along]))
            matmul = builder.add(Matvec(matrix if along == -1 else builder.swap_last(matrix), flat))
            return builder.reshape(matmul, op.output.shape)
        return None

    return rewrite(graph, rule)
