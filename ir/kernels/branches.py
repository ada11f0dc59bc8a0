"""A kernel that only a run-time branch needs runs only on the rows that take it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ..branches import Branches
from ..job import Job
from ..ops import Branch
from .graph import KernelGraph
from .kernel import Attention, Kernel, Matmul, Stages, TimeLoop
from .order import hazards


def skip_branches(step: KernelGraph, job: Job) -> KernelGraph:
    branches = Branches(step.graph)
    if not branches.flags or "branches" in job.without:
        return step
    if not job.is_on("branches"):
        origin = next(iter(branches.flags.values())).origin
        job.slow(origin, f"the `{job.target.name}` target skips nothing: it computes both sides of a run-time `if`")
        return step
    ready = {0}  # the branches whose flags have been computed

    def guarded(kernel: Kernel) -> Kernel:
        if isinstance(kernel, TimeLoop):
            return replace(kernel, body=tuple(map(guarded, _flags_first(kernel.body, branches))))
        number = wanted = _needing(kernel, branches)
        while number not in ready:
            number = branches.flags[number].parent
        ready.update(_flags_in(kernel))
        if number != wanted and kernel.origin.branch and isinstance(kernel, Matmul | Attention):
            reason = "its condition depends on state that this feeds, so it runs for all rows"
            job.slow(kernel.origin, f"this is not skipped: {reason}")
        elif number and (not isinstance(kernel, Stages) or kernel.scan):
            job.matched(kernel.origin, f"runs only for the rows that take {branches.flags[number].origin}")
        return replace(kernel, guard=branches.flags[number].output) if number else kernel

    return replace(step, kernels=list(map(guarded, _flags_first(step.kernels, branches))))


def _needing(kernel: Kernel, branches: Branches) -> int:
    ops = [kernel.op] if isinstance(kernel, Attention) else [stage.op for stage in kernel.all_stages()]
    return reduce(branches.around, map(branches.needing, ops))


def _flags_in(kernel: Kernel) -> list[int]:
    return [x.op.number for x in kernel.writes if isinstance(x.op, Branch)]


def _flags_first(kernels: Sequence[Kernel], branches: Branches) -> list[Kernel]:
    """A kernel may stand before its branch's flag. The flag then moves up, with all that it waits for."""
    after, order = hazards(kernels), dict[int, None]()
    makers = {number: at for at, kernel in enumerate(kernels) for number in _flags_in(kernel)}
    for at, kernel in enumerate(kernels):
        own = kernel.body if isinstance(kernel, TimeLoop) else (kernel,)
        pending = [makers[n] for x in own if (n := _needing(x, branches)) in makers and x.origin.branch]
        moved = set()
        while pending:
            if (index := pending.pop()) not in order and index not in moved:
                moved.add(index)
                pending += after[index]
        order |= dict.fromkeys([*sorted(moved), at])
    return [kernels[at] for at in order]
