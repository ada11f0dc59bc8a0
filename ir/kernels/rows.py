"""Derives prefill and batching from `decode`: how its kernels may run over many rows at once."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from ..affine import Dim
from ..graph import StepGraph, Tensor
from ..job import Job
from .expr import Position, unclamped
from .kernel import TURN, WANTED, Attention, Kernel, Stages, TimeLoop
from .order import hazards
from .staging import key_position, position

ROW_STEP = "decode"  # the step of which one pass can hold several calls for one sequence


def derive_rows(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
    """Kernels that touch the same changing state, and all that lie between them, go one row at a time.

    Such a cycle becomes a scan if it is all stages, and else a loop over time. An append-only cache makes no cycle.
    """
    if graph.name != ROW_STEP:
        return list(kernels)
    touching: dict[Tensor, list[int]] = defaultdict(list)
    for index, kernel in enumerate(kernels):
        for x in kernel.reads:
            if x.role == "state":
                touching[x].append(index)
    after = hazards(kernels)
    for x, indices in touching.items():
        users = [kernels[index] for index in indices]
        writer = next((kernel for kernel in users if x in kernel.writes), None)
        if writer is None or _append_only(x, users, position(graph.context)):
            if writer:
                job.matched(writer.origin, "an append-only cache: all rows run at once")
            del indices[:]
        for earlier, later in pairwise(indices):
            after[earlier].add(later)
            after[later].add(earlier)
    carried = {index for indices in touching.values() for index in indices}
    return [
        _sequential([kernels[index] for index in cycle], job) if cycle[0] in carried else kernels[cycle[0]]
        for cycle in _in_order(_components(after), after)
    ]


def _append_only(cache: Tensor, users: Sequence[Kernel], pos: Dim) -> bool:
    """Each call touches only row `pos`, except for causal attention at `pos` after the last write."""
    attended = False
    for kernel in users:
        if cache in kernel.writes and attended:
            return False
        for stage in kernel.all_stages():
            rows = [load.at[:1] for load in (*stage.loads_of(cache), *[stage.nest.out] * (stage.out is cache))]
            own = pos
            if rows and isinstance(kernel, Attention) and (stage is kernel.keys or stage is kernel.values):
                if not kernel.op.causal or kernel.extent[0].nest.value != Position(pos):
                    return False
                attended, own = True, key_position(kernel.op.keys.shape[0])
            if any(not row or unclamped(row[0]) != own for row in rows):
                return False
    return True


def _sequential(cycle: Sequence[Kernel], job: Job) -> Kernel:
    writer = next(kernel for kernel in cycle if any(x.role == "state" for x in kernel.writes))
    obstacle = next((kernel for kernel in cycle if not isinstance(kernel, Stages)), None)
    if obstacle is None:
        job.matched(writer.origin, "a recurrence: one scan loops over the rows")
        return Stages(writer.rows, tuple(stage for kernel in cycle for stage in kernel.all_stages()), scan=True)
    what = "attention" if isinstance(obstacle, Attention) else "a product"
    reason = f"this state carries over from row to row through {what} ({obstacle.origin})"
    job.slow(writer.origin, f"{reason}, so that part of prefill runs one position at a time")
    return TimeLoop(writer.rows, tuple(replace(kernel, rows=TURN) for kernel in cycle))


def _components(after: Sequence[set[int]]) -> list[list[int]]:
    """The strongly connected components, by Kosaraju's two searches."""
    finished: list[int] = []
    seen: set[int] = set()
    for root in range(len(after)):
        stack = [] if root in seen else [(root, iter(after[root]))]
        seen.add(root)
        while stack:
            child = next((node for node in stack[-1][1] if node not in seen), None)
            if child is None:
                finished.append(stack.pop()[0])
            else:
                seen.add(child)
                stack.append((child, iter(after[child])))
    before: list[list[int]] = [[] for _ in after]
    for node, others in enumerate(after):
        for other in others:
            before[other].append(node)
    components = []
    for root in reversed(finished):
        if root in seen:
            seen.remove(root)
            component = [root]
            for node in component:
                fresh = seen.intersection(before[node])
                seen -= fresh
                component += fresh
            components.append(sorted(component))
    return components


def _in_order(components: Sequence[list[int]], after: Sequence[set[int]]) -> list[list[int]]:
    """An order that respects the hazards, and otherwise keeps to the program's."""
    by_first = {component[0]: component for component in components}
    owner = {node: first for first, component in by_first.items() for node in component}
    waits = {first: {owner[x] for node in nodes for x in after[node]} - {first} for first, nodes in by_first.items()}
    frees: dict[int, list[int]] = defaultdict(list)
    for first, others in waits.items():
        for other in others:
            frees[other].append(first)
    ready = sorted(first for first, others in waits.items() if not others)
    order = []
    while ready:
        first = heapq.heappop(ready)
        order.append(by_first[first])
        for other in frees[first]:
            waits[other].remove(first)
            if not waits[other]:
                heapq.heappush(ready, other)
    return order


def skip_dead_rows(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
    """A kernel that feeds no state and no check runs only for the rows whose outputs are wanted."""
    if graph.name != ROW_STEP:
        return list(kernels)
    results = set(graph.outputs)
    needed: set[Tensor] = set()
    marked = []
    for kernel in reversed(kernels):
        effect = any(x.role == "state" or x in needed for x in kernel.writes)
        effect = effect or any(stage.nest.fn == "check" for stage in kernel.all_stages())
        if effect or ("dead_rows" in job.without and results.isdisjoint(kernel.writes)):
            needed.update(kernel.reads)
        else:
            kernel = replace(kernel, rows=WANTED)
            if not isinstance(kernel, Stages):
                job.matched(kernel.origin, "runs only for the rows whose logits are wanted")
        marked.append(kernel)
    return marked[::-1]
