"""Loads the CPU target's libraries, and owns a pool of threads."""

from __future__ import annotations

import weakref
from functools import cache
from pathlib import Path
from typing import Any

from cffi import FFI

from lanec.base.errors import Error
from lanec.codegen.cpu.toolchain import NATIVE


@cache
def interface() -> Any:
    ffi = FFI()
    ffi.cdef("".join((NATIVE / name).read_text() for name in ("runtime.h", "sampling.h")))
    return ffi


def load(path: Path) -> Any:
    try:
        return interface().dlopen(str(path))
    except OSError as error:
        hint = "point LANEC_CACHE at a folder from which code may run, or check the compiler with `lanec doctor`"
        raise Error(f"cannot load the compiled kernels: {error}", hint) from None


def refused(activation_bytes: int) -> Error:
    message = f"the system refused the threads, or the {activation_bytes / 2**20:,.0f} MiB, that this call needs"
    return Error(message, "pass fewer rows, or lower `chunk` or `threads`")


class Pool:
    """A thread pool. Its threads start with the first batch, and again in a forked child."""

    def __init__(self, runtime: Path, threads: int) -> None:
        self.library = load(runtime)
        self.handle = self.library.lc_pool_new(threads)
        if not self.handle:
            raise Error(f"cannot allocate a pool of {threads} threads", "lower `threads`, or free some memory")
        # At exit, another thread may still be running a batch.
        weakref.finalize(self, _free, self.library, self.handle).atexit = False


def _free(library: Any, handle: Any) -> None:
    library.lc_pool_free(handle)
