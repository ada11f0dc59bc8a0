"""Prefill needs logits only for its last row, so what feeds nothing else is skipped for the others."""

from __future__ import annotations

from dataclasses import replace

from ..batching.positions import BATCHED_STEP
from ..batching.state import StateUses
from ..graph import Tensor
from ..job import Job
from .graph import KernelGraph
from .kernel import LOGITS_ROWS, Stages


def skip_dead_rows(step: KernelGraph, state: StateUses, job: Job) -> KernelGraph:
    """A kernel that feeds no state and no check runs only for the logits rows. So does a draft's `last_row`."""
    if step.graph.name != BATCHED_STEP:
        return step
    results = set(step.graph.outputs)
    needed: set[Tensor] = set()
    marked = []
    for kernel in reversed(step.kernels):
        effect = any(x in needed or (x.role == "state" and not state[x].last_row) for x in kernel.writes)
        effect = effect or any(stage.nest.fn == "check" for stage in kernel.all_stages())
        if effect or ("dead_rows" in job.without and results.isdisjoint(kernel.writes)):
            needed.update(kernel.reads)
        else:
            kernel = replace(kernel, rows=LOGITS_ROWS)
            if not isinstance(kernel, Stages):
                job.matched(kernel.origin, "runs only for the logits rows")
        marked.append(kernel)
    return replace(step, kernels=marked[::-1])
