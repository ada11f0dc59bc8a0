"""Cuts each axis that runs along the context to what `T` positions can reach, so that the cost follows `T`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import NamedTuple

from lanec.ir.affine import Dim, Symbol, least, nominal, of
from lanec.ir.axes import axis_after
from lanec.ir.batching.accesses import keys_seen
from lanec.ir.batching.graph import BatchedGraph, Node, Region, ops_of
from lanec.ir.batching.ops import Bounded, Guarded, Latest
from lanec.ir.batching.positions import BATCHED_STEP, extremes, find_positions, over_rows, position
from lanec.ir.graph import Op, Range, Role, Shape, Tensor, along
from lanec.ir.ops import (
    Attention,
    Broadcast,
    Concat,
    Copy,
    Cumsum,
    Gather,
    Iota,
    Map,
    Matmul,
    Matvec,
    Reduce,
    Reshape,
    Slice,
    Sweep,
    Transpose,
)

LENGTH = "#length"  # the number of positions in a call of the module
CUTTABLE = (Map, Broadcast, Transpose, Copy, Cumsum, Iota, Bounded, Latest, Reduce, Matvec, Gather, Concat)


class Cut(NamedTuple):
    """An op's output has the cut shape, which its attributes may not show."""

    graph: BatchedGraph
    state: Mapping[Tensor, Shape]  # of the caches that are cut
    positions: Mapping[Tensor, Dim]


def cut_to_length(graph: BatchedGraph) -> Cut:
    return _Extents(graph).cut() if graph.step.name == BATCHED_STEP else Cut(graph, {}, {})


class _Extents:
    def __init__(self, graph: BatchedGraph) -> None:
        self.graph, self.positions = graph, find_positions(graph.step)
        self.length = of(Symbol(LENGTH, 1, graph.step.context))
        self.slack: dict[tuple[Tensor, int], float] = defaultdict(int)  # no index from `T + slack` on is read
        self.slack |= {(x, axis): inf for x in graph.step.outputs for axis in range(len(x.shape))}
        for op in reversed([op for node in graph.nodes for op in ops_of(node)]):
            for axis in range(len(op.output.shape)):
                if not op.writes and not _can_cut(op, axis):
                    self.slack[op.output, axis] = inf
                elif isinstance(op, Concat) and op.axis == axis:
                    self.slack[op.output, axis] = max(self.slack[op.output, axis], _before_last(op))
            for operand, x in enumerate(op.inputs):
                for axis in range(len(x.shape)) if operand or not op.writes else ():
                    self.slack[x.storage, axis] = max(self.slack[x.storage, axis], self._read(op, operand, axis))

    def _read(self, op: Op, operand: int, axis: int) -> float:
        x = op.inputs[operand]
        match op:
            case Attention() if operand in (1, 2) and axis == 0:
                return self._past_position(keys_seen(op, self.positions)[1])
            case Attention() if axis == 0 and _is_indexed_by_score(op, operand):
                return 0
            case Sweep() if not operand and axis == op.axis:
                return self._past_position(op.end - 1) + (op.k or 0)
            case Gather() if not operand and 0 <= axis - op.axis < len(op.ids):
                bounded = axis == 0 and isinstance(x.op, Bounded) and (len(op.ids) == 1 or type(x.op) is not Guarded)
                return 0 if bounded else self._past_position(self.positions.get(op.ids[axis - op.axis]))
            case Slice(range=(int(start), 1, _)) if axis == op.axis:
                return self.slack[op.output, axis] + start
            case Concat() if axis == op.axis:
                return self.slack[op.output, axis] - _before_last(op) if operand == len(op.parts) - 1 else inf
        moved = None if op.writes else axis_after(op, operand, axis)
        return inf if moved is None or x.shape[axis] != op.output.shape[moved] else self.slack[op.output, moved]

    def _past_position(self, last: Dim | None) -> float:
        last = None if last is None else over_rows(last)[1]
        return inf if last is None else max(0, extremes(last - position(self.graph.step.context))[1])

    def _size(self, size: Dim, slack: float) -> Dim:
        return size if slack == inf else least(size, self.length + int(slack))

    def _shape(self, x: Tensor) -> Shape:
        if x.storage.role == "state":
            paged = self.graph.state[x.storage].paged
            return along(x.shape, 0, self._size(x.shape[0], self.slack[x.storage, 0])) if paged else x.shape
        return tuple(self._size(size, self.slack[x, axis]) for axis, size in enumerate(x.shape)) if x.op else x.shape

    def cut(self) -> Cut:
        graph, new = self.graph, dict[Tensor, Tensor]()
        nodes: list[Node] = []
        for node in graph.nodes:
            ops = [made for op in ops_of(node) for made in self._remade(op, new)]
            nodes += [replace(node, body=tuple(ops))] if isinstance(node, Region) else ops
        all_ops = tuple(op for node in nodes for op in ops_of(node))
        step = replace(graph.step, ops=all_ops, outputs=tuple(new.get(x, x) for x in graph.step.outputs))
        graph = replace(graph, step=step, nodes=tuple(nodes), inlined={new.get(x, x) for x in graph.inlined})
        positions = {new.get(x, x): value for x, value in self.positions.items()}
        return Cut(graph, {x: self._shape(x) for x in graph.state}, positions)

    def _remade(self, op: Op, new: dict[Tensor, Tensor]) -> list[Op]:
        """The op on the cut values, after a slice of each that is longer than it needs."""
        ops, inputs = list[Op](), []
        for operand, old in enumerate(op.inputs):
            x, shape = new.get(old, old), self._shape(old)
            indexed = not operand and (op.writes or isinstance(op, Gather))
            for axis, size in enumerate(shape):
                needed = self._size(old.shape[axis], self._read(op, operand, axis))
                chosen = indexed and (not isinstance(op, Gather) or 0 <= axis - op.axis < len(op.ids))
                if needed != size and not chosen:
                    shape = along(shape, axis, needed)
                    role: Role = "constant" if x.role == "constant" else "activation"
                    part = Tensor(x.name, shape, x.dtype, role, origin=op.origin)
                    ops.append(Slice(x, axis, Range(0, 1, needed)).define(part, op.origin))
                    x = part
            inputs.append(x)
        new[op.output] = replace(op.output, shape=self._shape(op.output))
        return [*ops, op.with_inputs(inputs).define(new[op.output], op.origin)]


def _can_cut(op: Op, axis: int) -> bool:
    """Whether the op gives the start of this axis from the starts of its operands'."""
    if isinstance(op, Reshape):
        size = op.output.shape[axis]
        return any(axis_after(op, 0, at) == axis and own == size for at, own in enumerate(op.x.shape))
    if isinstance(op, Matmul):
        return not op.ids and axis < len(op.output.shape) - 1
    return axis != op.axis or op.range.step == 1 if isinstance(op, Slice) else isinstance(op, CUTTABLE)


def _before_last(op: Concat) -> int:
    return sum(nominal(x.shape[op.axis]) for x in op.parts[:-1])


def _is_indexed_by_score(op: Attention, operand: int) -> bool:
    """Whether the operand is a cache in which `score` looks up only rows that have been written."""
    view, captured = op.inputs[operand].op, operand - len(op.inputs) + len(op.captured)
    if captured < 0 or not op.score or not isinstance(view, Bounded) or isinstance(view, Guarded):
        return False
    table = op.score.params[4 + captured]
    users = (user for user in op.score.ops if table in user.inputs)
    return all(isinstance(user, Gather) and user.axis == 0 and table not in user.ids for user in users)
