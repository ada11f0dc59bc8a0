"""Values with an element for each row of a cache. They are not stored, but computed as they are read."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from ..axes import Axes, axes_from, axes_into, axis_after
from ..graph import Op, Tensor, reachable
from ..ops import Concat, Cumsum, Gather, Iota, Map, Matvec, Reduce, Slice, Sweep, View, Windows
from .graph import BatchedGraph
from .ops import Bounded
from .positions import takes_one_token

STREAMABLE = (View, Map, Concat, Gather, Iota, Matvec, Reduce, Cumsum)


class Streams(NamedTuple):
    possible: frozenset[Tensor] = frozenset()  # each is read only by sweeps, by `chosen`, and by others of these
    chosen: Set[Tensor] = frozenset()  # the gathers and slices that take a few of their rows

    def storing(self, values: Set[Tensor]) -> Streams:
        """What they need is then read whole, and so is stored too."""
        needed = reachable(values, lambda x: self.possible.intersection(x.op.inputs if x.op else ()))
        return self._replace(possible=self.possible.difference(needed))


NO_STREAMS = Streams()


def find_streams(batched: BatchedGraph) -> Streams:
    graph = batched.step
    if not takes_one_token(graph):
        return NO_STREAMS
    rows = axes_from(graph.ops, [(op.output, 0) for op in graph.ops if isinstance(op, Bounded)])
    swept = axes_into(graph.ops, [(op.x, op.axis) for op in graph.ops if isinstance(op, Sweep)])
    long = {x: {*rows.get(x, ()), *swept.get(x, ())} for x in (*rows, *swept)}
    computed: set[Tensor] = set()  # those that are more than a view of memory
    for op in graph.ops:
        if op.output in long and (isinstance(op, Matvec | Reduce | Cumsum) or not computed.isdisjoint(op.inputs)):
            computed.add(op.output)
    possible, chosen = set[Tensor](), set[Tensor]()
    in_order: set[Tensor] = (
        set()
    )  # each sweep takes these from their first row on, so a running sum can be carried along
    for op in reversed(graph.ops):
        x = op.output
        if x not in long or not isinstance(op, STREAMABLE) or x.rows is not None:
            continue
        choosers = {user.output for user in graph.users[x] if x in computed and _chooses(user, x, long)} - possible
        readers = (user for user in graph.users[x] if not (isinstance(user, Sweep) and user.rest is not x))
        if all(user.output in possible or user.output in choosers for user in readers):
            in_step = not choosers and all(_keeps_order(user, x, long, in_order) for user in graph.users[x])
            if isinstance(op, Cumsum) and not (in_step and long[x] == {op.axis}):
                continue
            possible.add(x)
            chosen |= choosers
            in_order.update([x] * in_step)
    return Streams(frozenset(possible), chosen)


def _keeps_order(op: Op, x: Tensor, long: Axes, in_order: Set[Tensor]) -> bool:
    if isinstance(op, Sweep):
        return op.first == 0 and long[x] == {op.axis}
    if op.output not in in_order or len(long[x]) > 1 or len(long[op.output]) > 1:
        return False
    ((before,), (after,)) = long[x], long[op.output]
    if any(axis_after(op, at, before) != after for at, operand in enumerate(op.inputs) if operand is x):
        return False
    if isinstance(op, Slice | Concat | Windows) and op.axis == before:
        return isinstance(op, Slice) and op.range[:2] == (0, 1)
    return x.shape[before] == op.output.shape[after]


def _chooses(op: Op, x: Tensor, long: Axes) -> bool:
    if not isinstance(op, Gather | Slice) or op.x is not x or op.output.rows is not None:
        return False
    return all(axis_after(op, 0, axis) is None or op.output.shape[axis] == 1 for axis in long[x])
