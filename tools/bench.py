"""Tokens a second, or calls of a step."""

from __future__ import annotations

import time
from statistics import median
from typing import Any

from lanec.base.checks import whole
from lanec.base.progress import progress
from lanec.lanes.lane import Lane

from .costs import Costs, macs
from .step_calls import StepCalls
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


def bench_step(lane: Lane, calls: StepCalls, repeat: int = 3) -> dict[str, Any]:
    """The median speed of a step other than `decode`. Its rows are those of its largest row count."""
    whole("repeat", repeat, 1, 1 << 20)
    with progress("Warming up"):
        step, batch, counts = calls.warmed(lane)
    samples = []
    for _ in range(repeat):
        began = time.perf_counter()
        lane.call(step, batch)
        samples.append(len(batch) / (time.perf_counter() - began))
    speed = median(samples)
    result = {"step": step, "calls_per_second": speed, "rows_per_second": speed * max(counts.values(), default=1)}
    if costs := Costs.of(lane):
        result["macs_per_call"] = sum(macs(launch) * costs.rows(step, launch, counts) for launch in costs.steps[step])
    setting = {"target": lane.target, "threads": lane.threads, "calls": len(batch), "rows": counts}
    return {**result, **setting, "samples": samples}
