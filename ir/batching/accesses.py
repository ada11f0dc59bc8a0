"""Which rows of each state tensor a call reads and writes, as functions of the position.

A read is followed through the ops that keep a state's rows apart, such as views and elementwise functions. It ends at
the op that chooses among the rows, or mixes them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from ..affine import Dim
from ..graph import Op, StepGraph, Tensor
from ..ops import Attention, Broadcast, Concat, Gather, Map, Reshape, Slice, Transpose, Write
from .ops import Prefix, Window
from .positions import find_positions

Rows = tuple[Dim | None, Dim | None]
ANY_ROW = (None, None)


class Access(NamedTuple):
    state: Tensor
    op: Op | None  # none where the step returns it
    operand: Tensor  # a version of the state, or a function of one
    axis: int  # of the operand, along which the state's rows lie
    first: Dim | None  # none where nothing bounds it
    last: Dim | None
    writes: bool = False


def find_accesses(graph: StepGraph) -> Iterator[Access]:
    """In the order of the ops."""
    positions = find_positions(graph)
    latest = {x: x for x in graph.declared if x.role == "state"}
    shown: dict[Tensor, dict[tuple[Tensor, int], None]] = defaultdict(dict, {x: {(x, 0): None} for x in latest})
    for op in graph.ops:
        for x in dict.fromkeys(op.inputs[1:] if op.writes else op.inputs):
            for version, axis in shown.get(x, ()):
                if version is not latest[version.storage]:  # an overwritten version is read from a whole copy
                    yield Access(version.storage, op, x, axis, *ANY_ROW)
                elif x.shape and (moved := _axis_after(op, x, axis)) is not None:
                    shown[op.output][version, moved] = None
                else:
                    yield Access(version.storage, op, x, axis, *_rows_read(op, x, axis, positions))
        if isinstance(op, Write):
            state = op.output.storage
            latest[state], shown[op.output] = op.output, {(op.output, 0): None}
            if op.value.row_size:
                row = positions.get(op.ids[0]) if op.index[:1] == (None,) else None
                yield Access(state, op, op.target, 0, row, row, writes=True)
    for x in graph.outputs:
        yield from (Access(version.storage, None, x, axis, *ANY_ROW) for version, axis in shown.get(x, ()))


def _axis_after(op: Op, x: Tensor, axis: int) -> int | None:
    """The axis of the output whose index `i` depends only on index `i` along this axis of `x`."""
    shape = op.output.shape
    grown = axis + len(shape) - len(x.shape)
    match op:
        case Map() | Broadcast() if shape[grown] == x.shape[axis]:
            return grown
        case Transpose():
            return op.axes.index(axis)
        case Reshape() if x.rows is None:
            alike = (at for at, size in enumerate(shape) if size == x.shape[axis])
            return next((at for at in alike if prod(shape[:at]) == prod(x.shape[:axis])), None)
        case Slice() if op.axis != axis or (op.range.start, op.range.step) == (0, 1):
            return axis
        case Concat() | Prefix() if op.axis != axis:
            return axis
        case Gather() if x not in op.ids and not op.axis <= axis < op.axis + len(op.ids):
            return axis if axis < op.axis else grown
    return None


def _rows_read(op: Op, x: Tensor, axis: int, positions: Mapping[Tensor, Dim]) -> Rows:
    match op:
        case Gather() if x not in op.ids:
            row = positions.get(op.ids[axis - op.axis])
            return row, row
        case Attention() if axis == 0 and op.inputs.count(x) == op.attended.count(x) and op.pos in positions:
            query = positions[op.pos]
            return query - op.window + 1 if op.window else None, query if op.causal else None
        case Prefix():
            last = positions[op.pos]
            return last - op.size + 1 if isinstance(op, Window) else None, last
    return ANY_ROW
