"""Prefill needs logits only for its last row, so what feeds nothing else is skipped for the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..batching.positions import BATCHED_STEP
from ..graph import StepGraph, Tensor
from ..job import Job
from .kernel import LOGITS_ROWS, Kernel, Stages


def skip_dead_rows(kernels: Sequence[Kernel], graph: StepGraph, job: Job) -> list[Kernel]:
    """A kernel that feeds no state and no check runs only for the logits rows."""
    if graph.name != BATCHED_STEP:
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
            kernel = replace(kernel, rows=LOGITS_ROWS)
            if not isinstance(kernel, Stages):
                job.matched(kernel.origin, "runs only for the logits rows")
        marked.append(kernel)
    return marked[::-1]
