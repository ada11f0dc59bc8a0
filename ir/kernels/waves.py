"""Waves: kernels that run together, with a barrier only between one wave and the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..job import Job
from .kernel import Kernel, TimeLoop
from .order import levels


class Waves(NamedTuple):
    waves: list[list[Kernel]]
    loops: list[range]  # the ranges of waves that repeat for each position


def form_waves(kernels: Sequence[Kernel], job: Job) -> Waves:
    result = Waves([], [])
    for level in [[kernel] for kernel in kernels] if "waves" in job.without else levels(kernels):
        together = [kernel for kernel in level if not isinstance(kernel, TimeLoop)]
        for start in range(0, len(together), job.target.wave_width):
            result.waves.append(together[start : start + job.target.wave_width])
            for kernel in result.waves[-1][1:]:
                job.matched(kernel.origin, "shares a wave with an independent kernel")
        for loop in (kernel for kernel in level if isinstance(kernel, TimeLoop)):
            body = form_waves(loop.body, job).waves
            result.loops.append(range(len(result.waves), len(result.waves) + len(body)))
            result.waves.extend(body)
    return result
