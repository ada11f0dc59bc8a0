"""Finds the ops of `decode` that must take rows in order. All the others run on every row at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from ..graph import Op, StepGraph, Tensor
from ..job import Job
from ..ops import Attention, Matmul
from .graph import BatchedGraph, Node, Region, Scan, TimeLoop
from .ops import Append, Bounded, Past, Ring
from .positions import BATCHED_STEP
from .state import StateUse, StateUses

SCANNED = {
    "recurrent": "a recurrence: one scan loops over the rows",
    "compressed": "a compressed cache: one scan writes it, and then all rows read it at once",
    "ring": "a ring: all rows read it at once, and then one scan writes it",
}

Readers = Mapping[Op, Set[Op | None]]  # each with the views of the batched graph through which it reads; none for none


def batch_rows(batched: BatchedGraph, job: Job) -> BatchedGraph:
    """The ops that touch the same recurrent state, and all that lie between them, form a region."""
    graph, state = batched.step, batched.state
    if graph.name != BATCHED_STEP:
        return batched
    number = {op.output: at for at, op in enumerate(graph.ops)}
    after = [{number[x] for x in op.inputs if x in number} for op in graph.ops]
    for x, readers in touching(graph, batched.inlined).items():
        for later, earlier in _waits(x, state[x], readers):
            after[number[later.output]].add(number[earlier.output])
    nodes: list[Node] = []
    for component in _components(after):
        in_order = len(component) > 1 or component[0] in after[component[0]]
        ops = [graph.ops[at] for at in component]
        nodes.append(_region(ops, state, job) if in_order else ops[0])
        if isinstance(nodes[-1], Append):
            job.matched(ops[0].origin, "an append-only cache: all rows run at once")
    return replace(batched, nodes=tuple(nodes))


def touching(graph: StepGraph, inlined: Set[Tensor]) -> Mapping[Tensor, Readers]:
    """The ops that read or write each state tensor, in order. An op reads what its inlined operands read."""
    ops: dict[Tensor, dict[Op, set[Op | None]]] = defaultdict(dict)
    behind: dict[Tensor, Mapping[tuple[Tensor, Op | None], None]] = {}
    for op in graph.ops:
        touched: dict[tuple[Tensor, Op | None], None] = {}
        for operand, x in enumerate(op.inputs):
            if x.storage.role != "state":
                touched |= behind.get(x, {})
            elif operand or not op.writes:
                touched[x.storage, op if isinstance(op, Bounded | Ring) else None] = None
        if op.output in inlined:
            behind[op.output] = touched
        if op.writes:
            ops[op.output.storage][op] = set()
        for x, view in touched:
            ops[x].setdefault(op, set()).add(view)
    return ops


def _waits(x: Tensor, use: StateUse, readers: Readers) -> Iterator[tuple[Op, Op]]:
    """Pairs of ops, of which the first waits for the second: in its own row, or in an earlier one."""

    def together(ops: Sequence[Op]) -> Iterator[tuple[Op, Op]]:
        return zip(ops, (*ops[1:], *ops[:1]), strict=True)

    ops = list(readers)
    writes = [op for op in ops if op.writes and op.output.storage is x and op.inputs[1].row_size]
    if use.kind == "recurrent":
        yield from together(ops)
    if use.kind in ("recurrent", "unchanged"):
        return
    if use.kind != "append-only":  # several rows write one place
        yield from together(writes)
    later = writes[:]
    for op in ops:
        for view in readers[op]:
            own = isinstance(view, Bounded) and not view.looks_back
            if later and not isinstance(view, Past) and op is not later[0]:
                yield later[0], op
            if not isinstance(view, Ring) and (use.kind == "compressed" if own else later):
                yield op, writes[-1]
                if own and not later:
                    yield writes[0], op
        later = later[1:] if later and op is later[0] else later


def _region(ops: Sequence[Op], state: StateUses, job: Job) -> Region:
    writes = [op for op in ops if op.writes]
    carried = tuple(dict.fromkeys(op.output.storage for op in writes))
    first = min(writes, key=lambda op: isinstance(op, Append))
    obstacle = next((op for op in ops if isinstance(op, Matmul | Attention)), None)
    if obstacle is None:
        job.matched(first.origin, SCANNED.get(state[first.output.storage].kind, SCANNED["recurrent"]))
        return Scan(carried, tuple(ops))
    what = "attention" if isinstance(obstacle, Attention) else "a matmul"
    reason = f"this state carries over from row to row through {what} ({obstacle.origin})"
    job.slow(first.origin, f"{reason}, so that part of prefill runs one position at a time")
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
