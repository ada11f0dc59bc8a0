"""Waves: kernels that run together, with a barrier only between one wave and the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..job import Job
from .graph import KernelGraph
from .kernel import Kernel, TimeLoop
from .order import levels


def form_waves(step: KernelGraph, job: Job) -> KernelGraph:
    waves: list[Sequence[Kernel]] = []
    loops = []
    for level in [[kernel] for kernel in step.kernels] if "waves" in job.without else levels(step.kernels):
        together = [kernel for kernel in level if not isinstance(kernel, TimeLoop)]
        for start in range(0, len(together), job.target.wave_width):
            waves.append(together[start : start + job.target.wave_width])
            for kernel in waves[-1][1:]:
                job.matched(kernel.origin, "shares a wave with an independent kernel")
        for loop in (kernel for kernel in level if isinstance(kernel, TimeLoop)):
            body = form_waves(replace(step, kernels=loop.body), job).waves
            loops.append(range(len(waves), len(waves) + len(body)))
            waves += body
    return replace(step, waves=waves, loops=tuple(loops))
