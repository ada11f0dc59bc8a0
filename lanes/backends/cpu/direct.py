"""Runs a step that has no state straight on a caller's arrays, in a few microseconds."""

from __future__ import annotations

import os
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.ir.plan import StepPlan

from ..base import NotContiguous
from ..planned import raise_failed_check
from .native import PAUSED, Pool, interface, refused

REFUSED, NOT_CONTIGUOUS = -1, -2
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
        self._plan, self._pool = plan, _shared_pool(runtime, threads if work > SMALL_BYTES else 1)
        domains, ports = len(plan.row_bytes), len(plan.signature.params) + len(plan.signature.results)
        counts, io = ffi.new("int32_t[]", [1] * 2 * domains), ffi.new("char *[]", ports)  # counts, and room for starts
        self._segment = ffi.new("lc_segment *", (ffi.NULL, ffi.NULL, counts, counts + domains))
        self._call = ffi.new("lc_direct *", (self._pool.handle, step, self._segment, io, ports, *_headers()))
        self._kept, self._run = (step, counts, io), self._pool.library.lc_run_arrays

    def run(self, arrays: tuple[np.ndarray, ...]) -> None:
        """Takes its arguments and then its results, of the right types and shapes: nothing here checks them."""
        with self._pool.lock:
            if status := self._run(self._call, id(arrays)):
                self._finish(status)

    def _finish(self, status: int) -> None:
        while status == PAUSED:
            status = self._pool.library.lc_resume(self._pool.handle)
        if status == NOT_CONTIGUOUS:
            raise NotContiguous
        if status == REFUSED:
            raise refused(sum(self._plan.row_bytes))
        raise_failed_check(self._plan, [self._segment.error])


@cache
def _headers() -> tuple[int, int]:
    """Where `native/arrays.h` finds a tuple's items and an array's fields, once a probe has shown them to be there."""
    ffi, probe, headers = interface(), (np.empty(1),), (tuple.__basicsize__, object.__basicsize__)
    if sys.implementation.name == "cpython":
        item, data = (
            ffi.cast("uintptr_t *", id(x) + size)[0] for x, size in zip((probe, *probe), headers, strict=True)
        )
        if (item, data) == (id(probe[0]), probe[0].ctypes.data):
            return headers
    raise Error("traces on the `cpu` target need the objects of CPython and NumPy 2", 'use `target="numpy"`')
