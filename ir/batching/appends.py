"""Makes the batched graph, with explicit ops on each append-only cache."""

from __future__ import annotations

from collections import defaultdict

from ..affine import bounds
from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..ops import Write
from ..passes.rewrite import rewrite
from .accesses import Access, find_accesses
from .graph import BatchedGraph, row_by_row
from .ops import Append, Prefix, Window
from .positions import BATCHED_STEP
from .state import StateUses


def to_batched(graph: StepGraph, state: StateUses) -> BatchedGraph:
    """Writes to an append-only cache become `Append`, and each read goes through a `Prefix` or a `Window`."""
    if graph.name != BATCHED_STEP:
        return row_by_row(graph, state)
    reads: dict[Op | None, dict[tuple[Tensor, int], Access]] = defaultdict(dict)
    for access in find_accesses(graph):
        if state[access.state].kind == "append-only" and not access.writes:
            reads[access.op][access.operand, access.axis] = access

    def bounded(x: Tensor, access: Access) -> Op:
        if access.first is None or access.last is None:
            return Prefix(x, graph.params[1], access.axis)
        return Window(x, graph.params[1], access.axis, bounds(access.last - access.first)[1] + 1)

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if isinstance(op, Write) and op.value.row_size and state[op.output.storage].kind == "append-only":
            return builder.add(Append(op.target, op.value, op.ids, op.index))
        if old not in reads:
            return None
        operands = dict(zip(old.inputs, op.inputs, strict=True))
        for (x, _), access in reads[old].items():
            operands[x] = builder.add(bounded(operands[x], access))
        return builder.keep(op, tuple(operands[x] for x in old.inputs))

    return row_by_row(rewrite(graph, rule), state)
