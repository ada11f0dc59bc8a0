"""Keeps values of a state's size inside its loop. Outside, training would hold one of them for each row."""

from __future__ import annotations

from dataclasses import replace

from ..batching.graph import BatchedGraph
from ..graph import Op, Tensor
from ..ops import Map, Matvec, Reduce, View
from .scans import is_outer_product


def with_wide_readers(batched: BatchedGraph) -> BatchedGraph:
    """Before regions are formed. A value that is marked as inlined takes its readers into the region."""
    step, wide = batched.step, _outer_products(batched)
    sizes = {x: x.row_size for x, use in batched.state.items() if use.kind == "recurrent"}
    inlined = set(batched.inlined)
    for op in step.ops:
        size = min((sizes[x.storage] for x in op.inputs if x.storage in sizes), default=None)
        if isinstance(op, Map | View) and size is not None and op.output.row_size >= size:
            sizes[op.output] = size
            if op.output in wide and all(_is_cheap(user) or user.writes for user in step.users[op.output]):
                inlined.add(op.output)
    return replace(batched, inlined=inlined)


def _outer_products(batched: BatchedGraph) -> set[Tensor]:
    """Those, and the values of no smaller size that elementwise ops and views make of them."""
    wide: set[Tensor] = set()
    for op in batched.step.ops:
        keeps = isinstance(op, Map | View) and any(x in wide and x.row_size <= op.output.row_size for x in op.inputs)
        if op.output.role != "constant" and (keeps or is_outer_product(op)):
            wide.add(op.output)
    return wide


def _is_cheap(op: Op) -> bool:
    return isinstance(op, Map | View | Reduce | Matvec)
