"""Constant folding."""

from __future__ import annotations

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..job import Job
from ..ops import Broadcast, Check, Iota, Literal, Packed, View
from .dead import drop_unread
from .rewrite import rewrite, under_views


def fold_constants(graph: StepGraph, job: Job) -> StepGraph:
    """What depends on constants alone becomes a declared constant, computed once at binding.

    Numbers, `arange` and broadcasts stay as they are: a kernel makes them for less than a load costs.
    With the pass switched off, only matrices are folded, since they must be packed.
    """
    folded: dict[Tensor, Tensor] = {}
    kept: set[Tensor] = set()

    def leaf(x: Tensor) -> Tensor:
        if x.role != "constant" or x.op is None:
            return x
        if x not in folded:
            folded[x] = Tensor(x.name + "'", x.shape, x.dtype, "constant", origin=x.origin, initial=x)
            if (base := under_views(x).op) and not isinstance(base, Literal):
                job.matched(base.origin, f"`{base.label}` is computed once, at binding")
        return folded[x]

    def rule(builder: Builder, op: Op, old: Op) -> Tensor:
        free = isinstance(op, Broadcast | Iota) or (isinstance(op, Literal) and op.output.row_size == 1)
        free = free or (isinstance(op, View) and op.x in kept)
        inputs = (leaf(op.matrix), *op.inputs[1:]) if isinstance(op, Packed) else op.inputs
        if "fold" not in job.without and (free or isinstance(op, Check) or op.output.role != "constant"):
            inputs = tuple(x if x in kept else leaf(x) for x in inputs)
        result = builder.keep(op, inputs)
        if free:
            kept.add(result)
        return result

    return drop_unread(rewrite(graph, rule), lambda op: op.output.role == "constant")
