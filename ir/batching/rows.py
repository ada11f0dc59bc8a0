"""Finds the ops of `decode` that must take rows in order. All the others run on every row at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import pairwise

from ..graph import Op, StepGraph, Tensor
from ..job import Job
from ..ops import Attention, Matmul
from .graph import BatchedGraph, Node, Scan, TimeLoop
from .ops import Prefix
from .positions import BATCHED_STEP
from .state import StateUses


def batch_rows(batched: BatchedGraph, job: Job) -> BatchedGraph:
    """The ops that touch the same recurrent state, and all that lie between them, form a region."""
    graph, state, inlined = batched.step, batched.state, batched.inlined
    if graph.name != BATCHED_STEP:
        return batched
    number = {op.output: at for at, op in enumerate(graph.ops)}
    after = [{number[x] for x in op.inputs if x in number} for op in graph.ops]
    in_place: set[Op] = set()
    for x, ops in touching(graph, inlined).items():
        numbers = [number[op.output] for op in ops]
        if state[x].kind == "recurrent":
            for earlier, later in pairwise(numbers):
                after[earlier].add(later)
                after[later].add(earlier)
        elif state[x].kind == "append-only":
            appends = [at for at, op in enumerate(ops) if op.writes and op.output.storage is x]
            for at in appends:
                after[numbers[at]].update(numbers[:at])
            job.matched(ops[appends[0]].origin, "an append-only cache: all rows run at once")
            in_place.update(op for op in ops if op.output in inlined)
    for op in graph.ops:
        if isinstance(op, Prefix) and op not in in_place:
            job.slow(op.origin, "this reads a function of a whole cache, which is stored anew for each row")
    nodes = [_node([graph.ops[at] for at in component], state, job) for component in _components(after)]
    return replace(batched, nodes=tuple(nodes))


def touching(graph: StepGraph, inlined: Set[Tensor]) -> Mapping[Tensor, list[Op]]:
    """The ops that read or write each state tensor. An op reads what its inlined operands read."""
    ops: dict[Tensor, list[Op]] = defaultdict(list)
    behind: dict[Tensor, dict[Tensor, None]] = {}
    for op in graph.ops:
        bases = (base for x in op.inputs for base in behind.get(x, (x.storage,)))
        touched = dict.fromkeys(base for base in bases if base.role == "state")
        if op.output in inlined:
            behind[op.output] = touched
        for x in touched:
            ops[x].append(op)
    return ops


def _node(ops: Sequence[Op], state: StateUses, job: Job) -> Node:
    writes = [op for op in ops if op.writes and state[op.output.storage].kind == "recurrent"]
    if not writes:
        (op,) = ops
        return op
    carried = tuple(dict.fromkeys(op.output.storage for op in writes))
    obstacle = next((op for op in ops if isinstance(op, Matmul | Attention)), None)
    if obstacle is None:
        job.matched(writes[0].origin, "a recurrence: one scan loops over the rows")
        return Scan(carried, tuple(ops))
    what = "attention" if isinstance(obstacle, Attention) else "a matmul"
    reason = f"this state carries over from row to row through {what} ({obstacle.origin})"
    job.slow(writes[0].origin, f"{reason}, so that part of prefill runs one position at a time")
    return TimeLoop(carried, tuple(ops))


def _components(after: Sequence[Set[int]]) -> Iterator[list[int]]:
    """The strongly connected components, each after those that it waits for, by Gabow's path-based search."""
    unfinished: list[int] = []
    place: dict[int, int] = {}  # in `unfinished`
    starts: list[int] = []  # the places at which components may still begin
    finished: set[int] = set()
    path: list[tuple[int | None, Iterator[int]]] = [(None, iter(range(len(after))))]
    while path:
        node, others = path[-1]
        other = next(others, None)
        if other is None:
            path.pop()
            if node is not None and starts[-1] == place[node]:
                start = starts.pop()
                finished.update(unfinished[start:])
                yield sorted(unfinished[start:])
                del unfinished[start:]
        elif other not in place:
            place[other] = len(unfinished)
            starts.append(len(unfinished))
            unfinished.append(other)
            path.append((other, iter(sorted(after[other]))))
        elif other not in finished:
            while starts[-1] > place[other]:
                starts.pop()
