"""Which integer tensors are known functions of the position."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from ..affine import Dim, Symbol, bounds, combine, leaves, of, rebuild
from ..graph import Op, StepGraph, Tensor, fixed_sizes
from ..ops import Broadcast, Count, Iota, Literal, Map, Reshape, Slice

BATCHED_STEP = "decode"  # the step of which one batch can hold several calls for one sequence
POSITIONED_STEPS = (BATCHED_STEP, "prefill")  # lanes keep their second parameter inside the context

# `#` keeps these apart from a program's row counts.
POS = "#pos"
ROW = "#row"  # the index along a tensor's first axis


def position(context: int) -> Dim:
    return of(Symbol(POS, 0, context - 1))


def row_index(size: Dim) -> Dim:
    return of(Symbol(ROW, 0, max(0, bounds(size)[1] - 1)))


def find_positions(graph: StepGraph) -> dict[Tensor, Dim]:
    """Each tensor's elements as an expression in `POS`, `ROW` and row counts, where there is one."""
    known = {graph.params[1]: position(graph.context)} if graph.name in POSITIONED_STEPS else {}
    for op in graph.ops if known else ():
        if op.output.dtype == "i32" and op.output.row_size and all(x in known for x in op.inputs):
            value = _value(op, known)
            if value is not None:
                known[op.output] = value
    return known


def _value(op: Op, known: Mapping[Tensor, Dim]) -> Dim | None:
    shape = op.output.shape
    match op:
        case Literal() if op.output.row_size == 1:
            return int(op.value.item())
        case Count():
            return op.value
        case Iota():
            return row_index(op.size)
        case Slice(axis=0):
            return _at_row(known[op.x], op.range.start + row_index(shape[0]) * op.range.step)
        case Slice():
            return known[op.x]
        case Reshape() if not _varies(known[op.x]):
            return known[op.x]
        case Reshape():
            parts, rest = divmod(prod(fixed_sizes(op.x.shape[1:])), prod(fixed_sizes(shape[1:])))
            return None if rest else _at_row(known[op.x], row_index(shape[0]) // parts)
        case Broadcast() | Map() if all(len(x.shape) == len(shape) for x in op.inputs if _varies(known[x])):
            return combine(op.fn, [known[x] for x in op.args]) if isinstance(op, Map) else known[op.x]
    return None


def _varies(value: Dim) -> bool:
    return any(isinstance(leaf, Symbol) and leaf.name == ROW for leaf in leaves(value))


def _at_row(value: Dim, row: Dim) -> Dim:
    return rebuild(value, lambda leaf: row if isinstance(leaf, Symbol) and leaf.name == ROW else of(leaf))
