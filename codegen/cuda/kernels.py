"""The kernels that each piece of scheduled code becomes, and how each is launched."""

from __future__ import annotations

from typing import NamedTuple

from ..abi import BATCH, MATMUL_BATCH, Areas

MOST_STREAMED = 16  # entries, or rows of a gathered matmul, that are multiplied without tensor cores
MOST_KV_SPLITS = 32  # into which one query's keys are split; a lane merges each
COUNTERS = 1024  # for each kernel of a wave
BLOCKS_A_PROCESSOR = 4
STREAMING_BLOCKS = 2  # for each processor: all of them run at once, and leave room for the next kernel to start
SHARED_KB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}  # for a thread block; the others have 99
STATIC_KB = 5  # of those, for `lc_exchange`: a word for each of 512 threads and their warps, in each of two types


def shared_limit(arch: int) -> int:
    """The bytes of dynamic shared memory that a launch may ask for."""
    return (SHARED_KB.get(arch, 99) - STATIC_KB) << 10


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


class Stages(NamedTuple):
    function: Function

    @property
    def functions(self) -> tuple[Function, ...]:
        return (self.function,)

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        return [[Launch(self.function, _grid(rows * self.function.parts, processors))]]


class Fourier(NamedTuple):
    """An `rfft` that is a kernel of its own, so that a library can take its complex transforms."""

    whole: Function
    before: Function
    after: Function
    lines: int  # for each task
    points: int

    @property
    def functions(self) -> tuple[Function, ...]:
        return (self.whole, self.before, self.after)

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        return Stages(self.whole).launches(rows, processors, one_each)

    def through_library(self, rows: int, processors: int) -> list[list[Launch]]:
        tasks = rows * self.whole.parts
        grid, areas = _grid(tasks, processors), Areas(data=8 * tasks * self.lines * self.points)
        return [
            [Launch(self.before, grid, areas, (tasks * self.lines, self.points))],
            [Launch(self.after, grid, areas)],
        ]


class Matmul(NamedTuple):
    items: int
    choices: int
    input_bytes: int  # of one prepared entry
    streamed: tuple[Function, ...]  # for one entry at a time, and for several
    tiled: tuple[Function, ...]  # the ones that prepare, then the one that multiplies; none if its tiles are too large
    inputs: int
    operands: str  # the format that tensor cores take
    in_range: bool = True  # whether the weights fit it

    @property
    def functions(self) -> tuple[Function, ...]:
        return self.streamed + self.tiled

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        """In order; those in one list are independent."""
        entries = rows * self.items
        few = entries <= MOST_STREAMED or (rows <= MOST_STREAMED and entries <= 2 * self.choices)
        if few or not self.tiled or not self.in_range:
            function = self.streamed[0 if entries == 1 else -1]
            batches = min(_pieces(entries, function.together), BLOCKS_A_PROCESSOR * processors)
            across = min(function.parts, max(1, STREAMING_BLOCKS * processors // batches))
            return [[Launch(function, (across, batches, 1))]]
        prepare, *group, multiply = self.tiled
        batches = _pieces(entries, BATCH) + min(self.choices, entries)
        areas = Areas(
            data=entries * self.input_bytes,
            scales=4 * entries,
            order=4 * entries,
            batches=MATMUL_BATCH.size * (1 + batches),
            sorting=4 * (self.choices + entries),
        )
        first = [Launch(prepare, _grid(entries, processors), areas), *(Launch(f, (1, 1, 1), areas) for f in group)]
        return [first, [Launch(multiply, _grid(batches * multiply.parts, processors), areas)]]


class Attention(NamedTuple):
    items: int
    partial_bytes: int  # of one KV split of one query's key head
    single: Function
    runs: Function

    @property
    def functions(self) -> tuple[Function, ...]:
        return (self.single, self.runs)

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        """`one_each` says that no two rows are of the same sequence."""
        entries = rows * self.items
        units = entries * self.single.parts
        if units > 2 * processors and not (one_each and self.items == 1):
            return [[Launch(self.runs, _grid(units, processors))]]
        splits = min(MOST_KV_SPLITS, _pieces(2 * processors, units)) if units <= COUNTERS else 1
        grid = (_grid(units, processors)[0], splits, 1)
        return [[Launch(self.single, grid, Areas(data=units * splits * self.partial_bytes * (splits > 1)))]]


Kernel = Stages | Fourier | Matmul | Attention


def _pieces(total: int, size: int) -> int:
    return -(-total // size)


def _grid(tasks: int, processors: int) -> tuple[int, int, int]:
    """Thread blocks loop over tasks, so the grid need only fill the device."""
    return (max(1, min(tasks, BLOCKS_A_PROCESSOR * processors)), 1, 1)
