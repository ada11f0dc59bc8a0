"""Tells users of the work whose cost follows `context`, and not the position."""

from __future__ import annotations

from ..affine import nominal
from ..axes import axes_from, axis_after, row_axes, written_by_rows
from ..formats import KEY_BLOCK
from ..graph import Op, Tensor
from ..job import Job
from ..ops import Attention, Gather, Map, Slice, Sweep, Write
from .accesses import keys_seen
from .graph import BatchedGraph
from .positions import find_positions, is_positioned

HINT = (
    "so its cost follows `context`: bound it by the position, as `where(arange(context) <= pos, …)` or `[:pos + 1]` do"
)


class WholeReads:
    def __init__(self, batched: BatchedGraph, job: Job) -> None:
        graph, self._job = batched.step, job
        self._positions = find_positions(graph)
        caches = {x for x in written_by_rows(graph.ops) if batched.state[x].paged or x.shape[0] == graph.context}
        caches = {x for x in caches if nominal(x.shape[0]) > KEY_BLOCK}  # one block costs the same with a bound
        versions = row_axes(graph.ops, caches)
        masks = [(op.output, 0) for op in graph.ops if self._is_mask(op) and op.output.shape[:1] == (graph.context,)]
        followed = [op for op in graph.ops if not _takes_few(op)]
        self._long = axes_from(followed, versions + masks) if is_positioned(graph) else {}
        self._told: set[str] = set()

    def _is_mask(self, op: Op) -> bool:
        compares = isinstance(op, Map) and op.output.dtype == "bool" and op.output.role != "constant"
        return compares and all(x in self._positions for x in op.inputs)

    def note(self, op: Op) -> None:
        """`op` has a kernel of its own."""
        if str(op.origin) in self._told or self._long.keys().isdisjoint(op.inputs):
            return
        if op.output in self._long and not op.writes:
            self._job.slow(op.origin, f"this stores a value for every position, {HINT}")
        elif any(self._reads_all(op, n, x) for n, x in enumerate(op.inputs) if x in self._long):
            self._job.slow(op.origin, f"this reads every position, {HINT}")
        else:
            return
        self._told.add(str(op.origin))

    def _reads_all(self, op: Op, operand: int, x: Tensor) -> bool:
        if isinstance(op, Attention):
            last = keys_seen(op, self._positions)[1]
            bounded = op.length not in self._positions or (op.causal if last is None else not isinstance(last, int))
            return x in op.attended and not bounded and (last is None or 2 * nominal(last) >= nominal(x.shape[0]))
        if isinstance(op, Sweep | Gather | Slice | Write) and not operand:
            return False
        return any(axis_after(op, operand, axis) is None for axis in self._long[x])


def _takes_few(op: Op) -> bool:
    return isinstance(op, Slice) and 2 * abs(op.range.step) * nominal(op.range.size) < nominal(op.x.shape[op.axis])
