"""Time, bytes and multiply-adds, by kernel and by source line."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
    return result


def _phase(lane: Lane, costs: Costs, work: Workload, phase: str) -> dict[str, Any]:
    tokens, step = work.phases()[phase], costs.prefill_step if phase == "prefill" else "decode"
    runs, chunk = (1, lane.chunk) if phase == "prefill" else (tokens, 1)
    timers = lane.backend.time_launches(step) if isinstance(lane.backend, TimesLaunches) else None
    with work.start.fork() as sequence, _native_calls(lane) as native:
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
    if native and timers is not None:
        result["waiting_seconds"] = (sum(native) - float(timers.sum())) / runs
        result["python_seconds"] = seconds - sum(native) / runs
    kernels = [
        {**_total(same), "label": same[0].launch.label, **located([x.launch.origin for x in same])}
        for same in grouped(timed, lambda x: (x.launch.label, site(x.launch.origin)))
    ]
    lines = [
        {**_total(same), "line": str(same[0].launch.origin), "source": same[0].launch.origin.span.text.strip()}
        for same in grouped(timed, lambda x: str(x.launch.origin))
    ]
    return {**result, "kernels": _slowest_first(kernels), "lines": _slowest_first(lines)}


def _total(timed: list[Timed]) -> dict[str, Any]:
    columns = {name: [getattr(x, name) for x in timed] for name in ("seconds", "bytes", "macs")}
    return {name: None if None in column else sum(column) for name, column in columns.items()}


def _slowest_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: (-(row["seconds"] or 0), -row["bytes"]))


class _TimedLibrary:
    def __init__(self, library: Any, seconds: list[float]) -> None:
        self._library, self._seconds = library, seconds

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, name)

        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments)
            self._seconds.append(time.perf_counter() - began)
            return result

        setattr(self, name, timed)
        return timed


@contextmanager
def _native_calls(lane: Lane) -> Iterator[list[float]]:
    """The seconds of each call into the CPU runtime. They are taken from outside, so that other runs pay nothing."""
    seconds: list[float] = []
    if not isinstance(lane.backend, CpuBackend):
        yield seconds
        return
    pool = lane.backend._pool
    library, pool.library = pool.library, _TimedLibrary(pool.library, seconds)
    try:
        yield seconds
    finally:
        pool.library = library
