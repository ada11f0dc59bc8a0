"""What every family of kernels shares: a `__global__` function, its launch, and the device's limits."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ..abi import Areas

COUNTERS = 1024  # for each kernel of a wave
BLOCKS_A_PROCESSOR = 4
SHARED_KB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}  # for a thread block; the others have 99
STATIC_KB = 5  # of those, for `lc_exchange`: a word for each of 512 threads and their warps, in each of two types


def shared_limit(arch: int) -> int:
    """The bytes of dynamic shared memory that a launch may ask for."""
    return (SHARED_KB.get(arch, 99) - STATIC_KB) << 10


def overlapping(arch: int, threads: int) -> int:
    """The resident thread blocks that hold a kernel to 64 registers; 0 where no kernel can start early."""
    return 1024 // threads if arch >= 90 else 0


class Function(NamedTuple):
    """One `__global__` function."""

    name: str
    threads: int
    shared: int  # bytes
    scratch: int  # bytes of global memory for each thread block
    parts: int = 1  # tasks for each row or batch
    together: int = 1  # entries in a batch


class Launch(NamedTuple):
    function: Function
    grid: tuple[int, int, int]
    areas: Areas = Areas()  # bytes; the scratch area follows from the function and the grid
    transform: tuple[int, int] | None = None  # then a library transforms the data area: its lines, and their points
    splits: int = 0  # these are passed to the kernel
    batch: int = 0
    first: int = 0
    most: int = 0


class Kernel(Protocol):
    """What a piece of scheduled code becomes."""

    @property
    def functions(self) -> tuple[Function, ...]:
        """All that some number of rows may launch."""

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        """The functions that run for `rows` rows, with their grids, in order; those in one list are independent.

        `one_each` says that no two rows are of the same sequence.
        """


def ceil_div(total: int, size: int) -> int:
    return -(-total // size)


def grid_for(tasks: int, processors: int) -> tuple[int, int, int]:
    """Thread blocks loop over tasks, so the grid need only fill the device."""
    return (max(1, min(tasks, BLOCKS_A_PROCESSOR * processors)), 1, 1)
