"""Multiplies by matrices whose columns are stored in another order, by putting their inputs in that order too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..ops import Gather, Iota, Matvec
from .rewrite import rewrite


class Reordered(NamedTuple):
    matrix: Tensor  # its column j is the declared one's column order[j]
    order: np.ndarray  # for a stack, a row for each matrix


def with_column_orders(graph: StepGraph, reordered: Mapping[Tensor, Reordered]) -> StepGraph:
    """Any use but a matmul with the whole matrix, or with those chosen from a stack, keeps the declared one."""

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if not isinstance(op, Matvec):
            return None
        chosen = op.matrix.op if isinstance(op.matrix.op, Gather) else None
        declared = (
            chosen.x if chosen and (chosen.axis, len(chosen.ids), len(chosen.x.shape)) == (0, 1, 3) else op.matrix
        )
        if declared not in reordered:
            return None
        matrix, order = reordered[declared].matrix, builder.literal(reordered[declared].order, "i32")
        if chosen:
            matrix, order = (builder.add(Gather(x, chosen.ids, 0)) for x in (matrix, order))
        return builder.add(Matvec(matrix, _taken(builder, op.vector, order)))

    declared = (new for x in graph.declared for new in ([x, reordered[x].matrix] if x in reordered else [x]))
    return rewrite(replace(graph, declared=tuple(declared)), rule)


def _taken(builder: Builder, x: Tensor, order: Tensor) -> Tensor:
    """`x` in that order along its last axis. Their other axes broadcast."""
    *lead, _ = x.shape
    if len(order.shape) == 1:
        return builder.add(Gather(x, (order,), len(lead)))
    ids = [
        builder.reshape(builder.add(Iota(size)), (size, *[1] * (len(lead) - axis))) for axis, size in enumerate(lead)
    ]
    return builder.add(Gather(x, (*ids, order), 0))
