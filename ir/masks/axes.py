"""Which reductions are worth a closer look."""

from __future__ import annotations

from ..axes import Axes, axes_from, row_axes, written_by_rows
from ..formats import KEY_BLOCK
from ..graph import Op, StepGraph
from ..ops import Gather, Iota, Matvec, Reduce, TopK


def masked_axes(graph: StepGraph) -> Axes:
    """Those that come from comparing an `arange` at run time."""
    long = (op.output for op in graph.ops if isinstance(op, Iota) and op.output.row_size > KEY_BLOCK)
    declared = (x for x in graph.declared if x.role == "constant" and x.initial is not None and x.dtype != "bool")
    counted = axes_from(graph.ops, [(x, 0) for x in (*long, *declared) if x.shape])
    masks = (x for x in counted if x.dtype == "bool")
    return axes_from(graph.ops, [(x, axis) for x in masks for axis in counted[x]])


def cache_axes(graph: StepGraph) -> Axes:
    """Those that come from the rows of state that is written a row at a time, or from a choice among them."""
    versions = row_axes(graph.ops, written_by_rows(graph.ops))
    rows = axes_from(graph.ops, versions)
    chosen = [
        (op.output, axis)
        for op in graph.ops
        if isinstance(op, Gather) and not rows.get(op.x, set()).isdisjoint(range(op.axis, op.axis + len(op.ids)))
        for axis in range(op.axis, op.axis + len(op.output.shape) - len(op.x.shape) + len(op.ids))
    ]
    return axes_from(graph.ops, versions + chosen) if chosen else rows


def reduces(op: Op, axes: Axes) -> bool:
    if op.output.role == "constant" or any(x.rows is not None or not x.row_size for x in op.inputs):
        return False
    if isinstance(op, Reduce | TopK):
        return op.axis in axes.get(op.x, ())
    return isinstance(op, Matvec) and any(len(x.shape) - 1 in axes.get(x, ()) for x in op.inputs)
