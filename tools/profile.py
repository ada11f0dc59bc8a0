"""Time, bytes and multiply-adds, by kernel and by source line."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from lanec.base.errors import Error, Notice
from lanec.base.progress import progress
from lanec.ir.plan import Launch
from lanec.lanes.backends.cpu import CpuBackend
from lanec.lanes.backends.optional import TimesLaunches
from lanec.lanes.lane import Lane
from lanec.lanes.state.batched import batches_of

from .costs import Costs, macs, runs_for_each_token, weight_bytes
from .limits import measure_limits
from .repeats import grouped, located, site
from .step_calls import StepCalls
from .workload import Workload


class Timed(NamedTuple):
    launch: Launch
    seconds: float | None
    bytes: float
    macs: float


class Run(NamedTuple):
    """What is timed. The figures are for one of its `parts`."""

    step: str
    tokens: int
    parts: int
    seconds: Callable[[], float]  # runs it
    passes: Callable[[Launch], list[tuple[int, int]]]  # the launch's rows in each forward pass, and the keys it reads


def profile(
    lane: Lane, prefill: int = 512, decode: int = 64, depth: int = 0, calls: StepCalls | None = None
) -> dict[str, Any]:
    """Decoding's figures are for one token, and prefill's for all. The lane's timers stay on afterwards.

    With `calls`, another step is timed in place of those two, under the key `step`, and the figures are for all calls.

    A target without timers gives the seconds of each phase, and none for its kernels and lines.
    """
    if (costs := Costs.of(lane)) is None:
        raise Error(f"the `{lane.target}` target cannot time its kernels", "use `--target cpu`, or `lanec bench`")
    if not isinstance(lane.backend, TimesLaunches):
        message = f"the `{lane.target}` target cannot time single kernels, so only the totals have a time"
        warnings.warn(message, Notice, stacklevel=2)
    if calls is not None:
        run = _calls_run(lane, costs, calls)
        result = {"step": {"name": run.step, **_phase(lane, costs, run)}}
    else:
        with progress("Warming up"):
            work = Workload.warmed(lane, prefill, decode, depth)
        with work.start:
            result = {phase: _phase(lane, costs, _tokens_run(lane, costs, work, phase)) for phase in work.phases()}
    if isinstance(lane.backend, CpuBackend):
        result["limits"] = measure_limits(lane.threads)
    elif isinstance(lane.backend, TimesLaunches) and lane.backend.rated_bandwidth:
        result["limits"] = {"bandwidth": lane.backend.rated_bandwidth}
    return result


def _tokens_run(lane: Lane, costs: Costs, work: Workload, phase: str) -> Run:
    tokens, step = work.phases()[phase], costs.prefill_step if phase == "prefill" else "decode"
    parts, chunk = (1, lane.chunk) if phase == "prefill" else (tokens, 1)

    def seconds() -> float:
        with work.start.fork() as sequence:
            began = time.perf_counter()
            work.run(phase, sequence)
            return time.perf_counter() - began

    def passes(launch: Launch) -> list[tuple[int, int]]:
        first = 0 if phase == "decode" or runs_for_each_token(launch, step) else tokens - 1
        chunks = (range(start, min(start + chunk, tokens)) for start in range(first, tokens, chunk))
        return [(len(rows), work.start.pos + rows.stop) for rows in chunks]

    return Run(step, tokens, parts, seconds, passes)


def _calls_run(lane: Lane, costs: Costs, calls: StepCalls) -> Run:
    with progress("Warming up"):
        step, batch, counts = calls.warmed(lane)
    sizes, rows = [len(group) for group in batches_of(lane, step, batch)], max(counts.values(), default=1)

    def seconds() -> float:
        began = time.perf_counter()
        lane.call(step, batch)
        return time.perf_counter() - began

    def passes(launch: Launch) -> list[tuple[int, int]]:
        return [(size * costs.rows(step, launch, counts), size * rows) for size in sizes]

    return Run(step, len(batch) * rows, 1, seconds, passes)


def _phase(lane: Lane, costs: Costs, run: Run) -> dict[str, Any]:
    step, tokens, runs = run[:3]
    timing = lane.backend if isinstance(lane.backend, TimesLaunches) else None
    if timing and lane.model.target.on_device:  # its first timed run builds the graphs that hold the timers
        timing.time_launches(step)
        run.seconds()
    timers, before = (timing.time_launches(step), timing.running_seconds) if timing else (None, 0.0)
    seconds = run.seconds() / runs
    timed = []
    for index, launch in enumerate(costs.steps[step]):
        spent, passes = None if timers is None else float(timers[index]) / runs, run.passes(launch)
        moved = sum(
            weight_bytes(launch, costs.sizes, rows) + launch.row_bytes * rows + launch.key_bytes * keys
            for rows, keys in passes
        )
        timed.append(Timed(launch, spent, moved / runs, macs(launch) * sum(rows for rows, _ in passes) / runs))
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
