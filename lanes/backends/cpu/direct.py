"""Runs a stateless step directly on a caller's arrays, which it reaches through the buffer protocol."""

from __future__ import annotations

import os
import threading
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from lanec.codegen.abi import NO_ERROR, PAUSED
from lanec.ir.plan import StepPlan

from ..optional import NotContiguous
from ..planned import raise_failed_check
from .native import Pool, interface, refused

SMALL_BYTES = 128 << 10  # one thread moves this much sooner than it could wake another


class SharedPool(Pool):
    """A thread pool that runs one step at a time, under its lock."""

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
        self._plan, self._pool = plan, _shared_pool(runtime, threads if work > SMALL_BYTES else 1)
        domains, ports = len(plan.row_bytes), len(plan.signature.params) + len(plan.signature.results)
        self._counts = counts = ffi.new("int32_t[]", [1] * 2 * domains)  # the row counts, then room for their starts
        self._segment = ffi.new("lc_segment *", {"counts": counts, "starts": counts + domains})
        self._step, self._io, self._ports = step, ffi.new("char *[]", ports), slice(0, ports)
        self._from_buffer = partial(ffi.from_buffer, ffi.typeof("char[]"))

    def run(self, arrays: tuple[np.ndarray, ...]) -> None:
        """`arrays` are the step's arguments and then its results. Their types and shapes are not checked."""
        try:  # cffi asks for plain bytes, so a type with no buffer format, such as bf16, is fine
            buffers = [*map(self._from_buffer, arrays)]
        except ValueError:
            raise NotContiguous from None
        pool, segment = self._pool, self._segment
        with pool.lock:
            self._io[self._ports], segment.error = buffers, NO_ERROR
            status = pool.library.lc_run(pool.handle, self._step, segment, 1, self._io)
            while status == PAUSED:
                status = pool.library.lc_resume(pool.handle)
            if status:
                raise refused(sum(self._plan.row_bytes))
            if segment.error != NO_ERROR:
                raise_failed_check(self._plan, [segment.error])
