"""Time, bytes and multiply-adds, by kernel and by source line."""

from __future__ import annotations

import time
import warnings
from typing import Any, NamedTuple

from lanec.base.errors import Error, Notice
from lanec.base.progress import progress
from lanec.ir.plan import Launch
from lanec.lanes.backends.cpu import CpuBackend
from lanec.lanes.backends.optional import TimesLaunches
from lanec.lanes.lane import Lane

from .costs import Costs, macs, runs_for_each_token, weight_bytes
from .limits import measure_limits
from .repeats import grouped, located, site
from .workload import Workload


class Timed(NamedTuple):
    launch: Launch
    seconds: float | None
    bytes: float
    macs: float


def profile(lane: Lane, prefill: int = 512, decode: int = 64, depth: int = 0) -> dict[str, Any]:
    """Decoding's figures are for one token, and prefill's for all. The lane's timers stay on afterwards.

    A target without timers gives the seconds of each phase, and none for its kernels and lines.
    """
    if (costs := Costs.of(lane)) is None:
        raise Error(f"the `{lane.target}` target cannot time its kernels", "use `--target cpu`, or `lanec bench`")
    if not isinstance(lane.backend, TimesLaunches):
        message = f"the `{lane.target}` target cannot time single kernels, so only the totals have a time"
        warnings.warn(message, Notice, stacklevel=2)
    with progress("Warming up"):
        work = Workload.warmed(lane, prefill, decode, depth)
    with work.start:
        result = {phase: _phase(lane, costs, work, phase) for phase in work.phases()}
    if isinstance(lane.backend, CpuBackend):
        result["limits"] = measure_limits(lane.threads)
    elif isinstance(lane.backend, TimesLaunches) and lane.backend.rated_bandwidth:
        result["limits"] = {"bandwidth": lane.backend.rated_bandwidth}
    return result


def _phase(lane: Lane, costs: Costs, work: Workload, phase: str) -> dict[str, Any]:
    tokens, step = work.phases()[phase], costs.prefill_step if phase == "prefill" else "decode"
    runs, chunk = (1, lane.chunk) if phase == "prefill" else (tokens, 1)
    timing = lane.backend if isinstance(lane.backend, TimesLaunches) else None
    if timing and lane.model.target.on_device:  # its first timed run builds the graphs that hold the timers
        timing.time_launches(step)
        with work.start.fork() as sequence:
            work.run(phase, sequence)
    timers, before = (timing.time_launches(step), timing.running_seconds) if timing else (None, 0.0)
    with work.start.fork() as sequence:
        began = time.perf_counter()
        work.run(phase, sequence)
        seconds = (time.perf_counter() - began) / runs
    timed = []
    for index, launch in enumerate(costs.steps[step]):
        spent = None if timers is None else float(timers[index]) / runs
        first = 0 if phase == "decode" or runs_for_each_token(launch, step) else tokens - 1
        chunks = [range(start, min(start + chunk, tokens)) for start in range(first, tokens, chunk)]
        moved = sum(
            weight_bytes(launch, costs.formats, len(rows))
            + launch.row_bytes * len(rows)
            + launch.key_bytes * (work.start.pos + rows.stop)
            for rows in chunks
        )
        timed.append(Timed(launch, spent, moved / runs, macs(launch) * (tokens - first) / runs))
    result = {**_total(timed), "seconds": seconds, "tokens": tokens, "speed": tokens / runs / seconds}
    if timing and timers is not None and (running := timing.running_seconds - before):
        result["waiting_seconds"] = (running - float(timers.sum())) / runs
        result["python_seconds"] = seconds - running / runs
    kernels = [
        {**_total(same), "label": same[0].launch.label, **located([x.launch.origin for x in same])}
        for same in grouped(timed, lambda x: (x.launch.label, site(x.launch.origin)))
    ]
    lines = [
        {**_total(same), "line": str(same[0].launch.origin), "source": same[0].launch.origin.span.text.strip()}
        for same in grouped([part for x in timed for part in _by_line(x)], lambda x: str(x.launch.origin))
    ]
    return {**result, "kernels": _slowest_first(kernels), "lines": _slowest_first(lines)}


def _by_line(timed: Timed) -> list[Timed]:
    """A kernel that joins several lines is charged to them by their work."""
    launch, seconds = timed.launch, timed.seconds
    return [
        Timed(launch._replace(origin=origin), seconds and seconds * part, timed.bytes * part, timed.macs * part)
        for origin, part in launch.lines
    ]


def _total(timed: list[Timed]) -> dict[str, Any]:
    columns = {name: [getattr(x, name) for x in timed] for name in ("seconds", "bytes", "macs")}
    return {name: None if None in column else sum(column) for name, column in columns.items()}


def _slowest_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: (-(row["seconds"] or 0), -row["bytes"]))
