"""Makes the batched graph, with explicit ops on each cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..affine import Dim
from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..ops import Copy, Gather, Write
from ..passes.rewrite import rewrite
from .accesses import Access, find_accesses
from .graph import BatchedGraph, row_by_row
from .ops import Append, Guarded, Latest, Past, Prefix, Ring, Window
from .positions import BATCHED_STEP, extremes, position
from .state import GROWING, StateUses, ends_by, needed_early


def to_batched(graph: StepGraph, state: StateUses) -> BatchedGraph:
    """Writes to an append-only cache become `Append`. Each reader of a cache is shown only the rows that it may see."""
    if graph.name != BATCHED_STEP:
        return row_by_row(graph, state)
    pos, at = graph.params[1], position(graph.context)
    rings = {
        op.target: op
        for op in graph.ops
        if isinstance(op, Write) and op.value.row_size and state[op.output.storage].kind == "ring"
    }
    for write in rings.values():
        early, first = needed_early(write, graph) or set(), graph.ops.index(graph.users[write.target][0])
        graph = replace(
            graph, ops=(*graph.ops[:first], *sorted(graph.ops[first:], key=early.__contains__, reverse=True))
        )
    reads: dict[tuple[Op | None, Tensor], list[Access]] = defaultdict(list)
    for access in find_accesses(graph):
        if not access.writes:
            reads[access.path.user, access.path.version].append(access)
    overwritten = {op.inputs[0] for op in graph.ops if op.writes}
    made: dict[tuple[object, ...], Tensor] = {}
    commits: set[Tensor] = set()  # the writes to rings, which move to the end

    def once(builder: Builder, op: Op) -> Tensor:
        key = (type(op), *op.inputs, *op.attrs.values())
        if key not in made:
            made[key] = builder.add(op)
        return made[key]

    def bounded(builder: Builder, x: Tensor, accesses: Sequence[Access], is_last: bool) -> Tensor:
        every = state[x.storage].every
        own, firsts = at // every, [access.first for access in accesses if access.first is not None]
        size = (
            max(extremes(own - first)[1] + 1 for first in firsts) if firsts and len(firsts) == len(accesses) else None
        )

        def end_by(row: Dim) -> bool:
            return all(ends_by(access, row) for access in accesses)

        if end_by(own - 1):
            return once(builder, Past(x, pos, every))
        if end_by(own) and size is not None and (size <= 1 or every == 1):
            return once(builder, Window(x, pos, every, max(1, size)))
        if end_by((at + 1) // every - 1):
            return once(builder, Prefix(x, pos, every))
        others = once(builder, (Prefix if end_by(own) and is_last else Guarded)(x, pos, every))
        if every == 1 or not is_last:  # a read before a write runs in order with it
            return others
        if (x,) not in made:
            row = builder.map("floordiv", pos, builder.literal(every, "i32"))
            made[x,] = builder.add(Copy(builder.add(Gather(once(builder, Window(x, pos, every, 1)), (row,), 0))))
        return once(builder, Latest(others, made[x,], pos, every))

    def rule(builder: Builder, op: Op, old: Op) -> Tensor:
        inputs = list(op.inputs)
        for operand, x in enumerate(old.inputs):
            if x.storage.role == "state" and state[x.storage].kind in GROWING and (operand or not op.writes):
                inputs[operand] = bounded(builder, inputs[operand], reads[old, x], x not in overwritten)
            elif x in rings and op.output.storage is not x:
                inputs[operand] = once(builder, Ring(x, once(builder, Copy(new[rings[x].value])), pos, lag=1))
        if isinstance(op, Write) and op.value.row_size:
            target, value, *ids = inputs
            if state[target.storage].kind == "append-only":
                return builder.add(Append(target, value, tuple(ids), op.index))
            if target in rings:
                value = once(builder, Copy(value))
                commits.add(builder.keep(op, (target, value, *ids)))
                return builder.add(Ring(target, value, pos, lag=0))
        return builder.keep(op, tuple(inputs))

    def noting(builder: Builder, op: Op, old: Op) -> Tensor:
        return new.setdefault(old.output, rule(builder, op, old))

    new = {write.value: write.value for write in rings.values() if write.value.op is None}
    graph = rewrite(graph, noting)
    return row_by_row(replace(graph, ops=tuple(sorted(graph.ops, key=lambda op: op.output in commits))), state)
