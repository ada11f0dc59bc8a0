"""Runs a step that has no state straight on a caller's arrays, in a few microseconds."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lanec.ir.plan import StepPlan

from .cpu_native import PAUSED, Pool, interface, refused
from .planned import NO_ERROR, raise_failed_check

SMALL_BYTES = 128 << 10  # one thread moves this much sooner than it could wake another


class SharedPool(Pool):
    """Steps take turns on it."""

    def __init__(self, runtime: Path, threads: int) -> None:
        super().__init__(runtime, threads)
        self.unlock()
        os.register_at_fork(after_in_child=self.unlock)

    def unlock(self) -> None:
        self.lock = threading.Lock()


_shared_pool = cache(SharedPool)


class DirectStep:
    def __init__(self, plan: StepPlan, step: Any, runtime: Path, threads: int) -> None:
        ffi = interface()
        launches = [launch for wave in plan.waves for launch in wave]
        work = sum(x.row_bytes + 1024 * x.key_bytes + sum(macs for *_, macs in x.matrices) for x in launches)
        self._plan, self._step, self._pool = plan, step, _shared_pool(runtime, threads if work > SMALL_BYTES else 1)
        domains, ports = len(plan.row_bytes), len(plan.signature.params) + len(plan.signature.results)
        self._counts = ffi.new("int32_t[]", [1] * 2 * domains)  # and room for the starts
        self._segment = ffi.new("lc_segment *", (ffi.NULL, ffi.NULL, self._counts, self._counts + domains, 0, NO_ERROR))
        self._io, self._ports = ffi.new("char *[]", ports), slice(0, ports)
        self._address, self._run = ffi.from_buffer, self._pool.library.lc_run

    def run(self, arrays: Sequence[np.ndarray]) -> None:
        """Raises `ValueError`, before anything has run, for an array that is not contiguous."""
        pool, segment = self._pool, self._segment
        with pool.lock:
            self._io[self._ports] = list(map(self._address, arrays))
            segment.error = NO_ERROR
            status = self._run(pool.handle, self._step, segment, 1, self._io)
            while status == PAUSED:
                status = pool.library.lc_resume(pool.handle)
            error = segment.error
        if status:
            raise refused(sum(self._plan.row_bytes))
        if error != NO_ERROR:
            raise_failed_check(self._plan, [error])
