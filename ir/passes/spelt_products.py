"""Products that are spelt as a sum of multiplications."""

from __future__ import annotations

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor, viewed
from ..job import Job
from .rewrite import is_stored, made_by, rewrite, swap_last, with_rank

SMALLEST = 1024  # weights; a smaller matrix does as well in a plain loop


def recognise_spelt_products(graph: StepGraph, job: Job) -> StepGraph:
    """`sum(w * x)` over either axis of a stored matrix `w` becomes `matvec`."""

    def rule(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
        terms = made_by(inputs[0], "mul") if op.label == "sum" and op.output.role != "constant" else None
        if terms is None or terms.output.dtype != "f32":
            return None
        shape, rank = terms.output.shape, len(terms.output.shape)
        along = op.attrs["axis"] - rank
        if rank < 2 or along < -2:
            return None
        for matrix, vector in (terms.inputs, terms.inputs[::-1]):
            whole = matrix.shape[-2:] == shape[-2:] and matrix.row_size >= SMALLEST
            sizes = (1, 1, *vector.shape)
            if not (
                whole and all(map(is_stored, viewed(matrix))) and (sizes[along], sizes[-3 - along]) == (shape[along], 1)
            ):
                continue
            if len(graph.users[op.inputs[0]]) > 1:
                job.missed(op.origin, "this sum is a product, but its terms are read elsewhere")
                return None
            job.matched(op.origin, "this sum is a product with a stored matrix")
            flat = builder.reshape(vector, (*with_rank(builder, vector, rank).shape[:-2], shape[along]))
            product = builder.add("matvec", matrix if along == -1 else swap_last(builder, matrix), flat)
            return builder.reshape(product, op.output.shape)
        return None

    return rewrite(graph, rule)
