"""Tokens a second."""

from __future__ import annotations

import time
from statistics import median
from typing import Any

from lanec.base.checks import whole
from lanec.base.progress import progress
from lanec.lanes.lane import Lane

from .costs import Costs
from .workload import Workload


def bench(lane: Lane, prefill: int = 512, decode: int = 64, depth: int = 0, repeat: int = 3) -> dict[str, Any]:
    """The median speed of each phase, or none for one of no tokens. Both start `depth` tokens into a sequence."""
    whole("repeat", repeat, 1, 1 << 20)
    with progress("Warming up"):
        work = Workload.warmed(lane, prefill, decode, depth)
    samples: dict[str, list[float]] = {phase: [] for phase in work.phases()}
    with work.start:
        for phase, tokens in work.phases().items():  # with no progress bar, which would take time from the threads
            for _ in range(repeat):
                with work.start.fork() as sequence:
                    began = time.perf_counter()
                    work.run(phase, sequence)
                    samples[phase].append(tokens / (time.perf_counter() - began))
    result: dict[str, Any] = {"prefill": None, "decode": None} | {phase: median(x) for phase, x in samples.items()}
    if costs := Costs.of(lane):
        result |= {"bytes_per_token": costs.bytes_per_token, "macs_per_token": costs.macs_per_token}
    setting = {"target": lane.target, "threads": lane.threads, "depth": work.start.pos, "tokens": work.phases()}
    return {**result, **setting, "samples": samples}
