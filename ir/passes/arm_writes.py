"""Caches that several arms of one run-time `if` write."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ..branches import Branches
from ..builder import moved
from ..graph import Op, StepGraph, Tensor
from ..job import Job
from ..ops import Write


def read_after_other_arms(graph: StepGraph, job: Job) -> StepGraph:
    """An arm reads a cache after the later arms' writes, which change nothing for the calls that take it.

    A cache is append-only only if its earlier rows are read after its last write.
    """
    branches = Branches(graph)
    writes = [op for op in graph.ops if isinstance(op, Write) and op.ids and op.origin.branch and op.target.op]
    inputs = {op: op.inputs for op in graph.ops} if writes else {}
    position = {op: at for at, op in enumerate(inputs)}
    later: dict[Tensor, list[Op]] = defaultdict(list)  # the readers that have moved to each version
    for write in writes:
        users = dict.fromkeys([*graph.users[write.target], *later[write.target]])
        readers = [op for op in users if branches.exclusive(branches.needing(op), branches.needing(write))]
        if not readers:
            continue
        needed, pending, first = set[Op](), list[Op]([write]), min(map(position.__getitem__, readers))
        while pending:
            if (op := pending.pop()) not in needed and position[op] >= first:
                needed.add(op)
                pending += (x.op for x in inputs[op] if x.op)
        for op in (op for op in readers if op not in needed):
            job.matched(write.origin, "this write goes before another arm's read")
            inputs[op] = tuple(write.output if x is write.target else x for x in inputs[op])
            later[write.output].append(op)
        order = sorted(position, key=lambda op: (position[op] >= first and op not in needed, position[op]))
        position = {op: at for at, op in enumerate(order)}
    if not any(later.values()):
        return graph
    new: dict[Tensor, Tensor] = {}
    ops = []
    for op in position:
        ops.append(moved(op, tuple(new.get(x, x) for x in inputs[op])))
        new[op.output] = ops[-1].output
    bindings = {name: new.get(x, x) for name, x in graph.bindings.items()}
    return replace(graph, ops=tuple(ops), outputs=tuple(new.get(x, x) for x in graph.outputs), bindings=bindings)
