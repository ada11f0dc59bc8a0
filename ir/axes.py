"""Follows one axis through the ops that keep its indices apart, such as views and elementwise functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from math import prod

from .graph import Op, Tensor
from .ops import (
    Concat,
    Copy,
    Cumsum,
    Gather,
    Lookup,
    Map,
    Matmul,
    Matvec,
    Reduce,
    Reshape,
    Sweep,
    Transpose,
    View,
    Windows,
    Write,
)

Axes = Mapping[Tensor, Set[int]]


def axis_after(op: Op, operand: int, axis: int) -> int | None:
    """Where an axis of an operand lies in the output. None if the op mixes its indices, or chooses among them.

    A reshape may cut the axis into several, of which this is the first, or join it with those after it. A
    `cumsum` keeps its axis too, though each index then needs all those before it.
    """
    before, after = op.inputs[operand].shape, op.output.shape
    grown = axis + len(after) - len(before)
    match op:
        case Transpose():
            return op.axes.index(axis)
        case Reshape() if op.x.rows is None and op.output.rows is None:
            starts = [at for at in range(len(after)) if prod(after[:at]) == prod(before[:axis])]
            return next((at for at in starts if after[at] != 1 or before[axis] == 1), None)
        case Reshape():
            return None
        case Windows():
            return axis + (axis > op.axis)
        case Map() | View() | Copy() | Concat() | Cumsum():
            return grown if before[axis] != 1 or after[grown] == 1 else None
        case Gather() if operand:
            return grown - (len(op.x.shape) - op.axis - len(op.ids))
        case Gather():
            return axis if axis < op.axis else grown if axis >= op.axis + len(op.ids) else None
        case Lookup() if operand:
            return axis
        case Reduce() | Sweep() if not operand and axis != op.axis:
            return grown
        case Matvec() | Matmul() if axis < len(before) - 1:
            is_matrix = operand == 0
            return None if is_matrix and isinstance(op, Matmul) else grown + is_matrix
    return None


def links(op: Op) -> Iterator[tuple[Tensor, int, int]]:
    """Each operand's axes that reach the output, with their places there."""
    for operand, x in enumerate(op.inputs):
        for axis, size in enumerate(x.shape):
            if size != 1 and (moved := axis_after(op, operand, axis)) is not None:
                yield x, axis, moved


def axes_from(ops: Sequence[Op], starts: Iterable[tuple[Tensor, int]]) -> Axes:
    """Those axes, and all that they become."""
    found = _by_tensor(starts)
    for op in ops:
        if not found.keys().isdisjoint(op.inputs):
            for x, axis, moved in links(op):
                if axis in found.get(x, ()):
                    found[op.output].add(moved)
    return dict(found)


def axes_into(ops: Sequence[Op], ends: Iterable[tuple[Tensor, int]]) -> Axes:
    """Those axes, and all that become them."""
    found = _by_tensor(ends)
    for op in reversed(ops):
        for x, axis, moved in links(op) if op.output in found else ():
            if moved in found[op.output]:
                found[x].add(axis)
    return dict(found)


def written_by_rows(ops: Sequence[Op]) -> set[Tensor]:
    """The state that is written a row at a time."""
    return {op.output.storage for op in ops if isinstance(op, Write) and op.index[:1] == (None,)}


def row_axes(ops: Sequence[Op], state: Set[Tensor]) -> list[tuple[Tensor, int]]:
    """The leading axis of each version of that state."""
    return [(x, 0) for x in (*state, *(op.output for op in ops)) if x.storage in state]


def _by_tensor(axes: Iterable[tuple[Tensor, int]]) -> dict[Tensor, set[int]]:
    found = defaultdict(set)
    for x, axis in axes:
        found[x].add(axis)
    return found
