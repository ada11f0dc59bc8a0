"""Time, bytes and multiply-adds, by kernel and by source line."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lanec.ir.errors import Error
from lanec.ir.plan import Launch

from ..backends.base import backend_class
from ..backends.cpu import CpuBackend
from ..lane import Lane
from ..model import Model
from ..progress import progress
from .costs import Costs, macs, runs_for_each_token, weight_bytes
from .folding import grouped, located, site
from .limits import measure_limits
from .workload import Workload


class Timed(NamedTuple):
    launch: Launch
    seconds: float
    bytes: float
    macs: float


def has_timers(model: Model) -> bool:
    return hasattr(backend_class(model.target), "time_launches")


def profile(lane: Lane, prefill: int = 512, decode: int = 64, depth: int = 0) -> dict[str, Any]:
    """Decoding's figures are for one token, and prefill's for all. The lane's timers stay on afterwards."""
    costs = Costs.of(lane)
    if costs is None or not has_timers(lane.model):
        raise Error(f"the `{lane.target}` target cannot time its kernels", "use `--target cpu`, or `lanec bench`")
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
    timers = lane.backend.time_launches(step)  # type: ignore[attr-defined]
    with work.start.fork() as sequence, _native_calls(lane) as native:
        began = time.perf_counter()
        work.run(phase, sequence)
        seconds = (time.perf_counter() - began) / runs
    timed = []
    for launch, spent in zip(costs.steps[step], timers.tolist(), strict=True):
        first = 0 if phase == "decode" or runs_for_each_token(launch, step) else tokens - 1
        passes = [range(start, min(start + chunk, tokens)) for start in range(first, tokens, chunk)]
        moved = sum(
            weight_bytes(launch, costs.formats, len(rows))
            + launch.row_bytes * len(rows)
            + launch.key_bytes * (work.start.pos + rows.stop)
            for rows in passes
        )
        timed.append(Timed(launch, spent / runs, moved / runs, macs(launch) * (tokens - first) / runs))
    result = {**_total(timed), "seconds": seconds, "tokens": tokens, "speed": tokens / runs / seconds}
    if native:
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
    return {name: sum(getattr(x, name) for x in timed) for name in ("seconds", "bytes", "macs")}


def _slowest_first(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: -row["seconds"])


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
