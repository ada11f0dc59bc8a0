"""The lists of the rows that take run-time branches, which a kernel makes on the device."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanec.codegen.abi import CUDA_LAUNCH, ROW, SELECT_THREADS

from .driver import Kernel, KernelLaunch
from .memory import StreamMemory

SELECT = "lc_select_rows"


class RowList(NamedTuple):
    """Offsets or addresses."""

    rows: int
    length: int

    def at(self, base: int) -> RowList:
        return RowList(base + self.rows, base + self.length)


def select_rows(kernel: Kernel, among: RowList, flags: int, stride: int, out: RowList, aborted: int) -> KernelLaunch:
    """Kernels read their count of rows before they wait, so none may start while this one runs."""
    head = CUDA_LAUNCH.pack(rows=among.rows, count=among.length, aborted=aborted)
    params = head + np.array([flags, stride, *out], np.uint64).tobytes()
    return KernelLaunch(kernel, (1, 1, 1), SELECT_THREADS, 0, params, overlaps_next=False)


def selection_fault(kernel: Kernel, memory: StreamMemory, aborted: int) -> str:
    """The self-test's part: what is wrong with the kernel; empty if nothing is."""
    random = np.random.default_rng(0)
    for count in (1, 2 * SELECT_THREADS + 7):
        rows, flags = np.zeros(count, ROW.dtype), random.integers(0, 2, count, np.uint8)
        rows["call"], rows["pos"], flags[0] = np.arange(count), np.arange(count) + 5, 1
        given = [memory.holding(x, "the self-test") for x in (rows.view(np.uint8), np.array([count], np.int32), flags)]
        out = [memory.zeros(size, "the self-test") for size in (rows.nbytes, 4)]
        among, taken = (RowList(spans[0].address, spans[1].address) for spans in (given, out))
        memory.stream.launch(select_rows(kernel, among, given[2].address, 1, taken, aborted))
        listed = memory.read(out[0]).view(ROW.dtype)[: memory.read(out[1]).view(np.int32)[0]]
        if not np.array_equal(listed, rows[flags == 1]):
            return "the kernel that lists the rows of a run-time branch got them wrong"
    return ""
