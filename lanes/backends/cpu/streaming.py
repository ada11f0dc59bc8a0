"""Expert streaming: which stacks of experts each launch asks for, and the threads that read them from their file."""

from __future__ import annotations

import mmap
import os
import re
import weakref
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lanec.base.errors import Error
from lanec.base.machine import memory_limit
from lanec.ir.plan import StepPlan
from lanec.weights.packing import Packed

DEFAULT_READERS = 4


class Route(NamedTuple):
    """Places in a step's table of stacks, as `lc_launch` describes them."""

    routed: int = 0
    routed_end: int = 0
    ahead_end: int = 0


def routes_of(step: StepPlan) -> tuple[list[int], list[Route]]:
    """The stacks that a step's launches choose from, in order, and each launch's places among them."""
    launches = [launch for wave in step.waves for launch in wave]
    routed = [index for index, launch in enumerate(launches) if launch.router is not None]
    groups = [list(group) for _, group in groupby(routed, lambda index: launches[index].router)]
    sizes = [sum(len(launches[index].matrices) for index in group) for group in groups]
    stacks, routes = list[int](), [Route()] * len(launches)
    for group, size, next_size in zip(groups, sizes, [*sizes[1:], 0], strict=False):
        end = len(stacks) + size
        for index in group:
            routes[index] = Route(len(stacks), end, end + next_size)
            stacks += [number for number, *_ in launches[index].matrices]
    return stacks, routes


def automatic_readers(weight_bytes: int) -> int | None:
    """Prefetching pays only if the weights cannot stay in memory, of which state may take a quarter."""
    return DEFAULT_READERS if weight_bytes > memory_limit() * 3 // 4 else None


def faults_read_huge_pages() -> bool:
    """Whether a fault in a file's mapping reads 2 MB even with read-ahead off, as it does from Linux 5.18."""
    release = tuple(int(number) for number in re.findall(r"\d+", os.uname().release)[:2])
    return release >= (5, 18) and mmap.PAGESIZE == 4096 and Path("/sys/kernel/mm/transparent_hugepage").is_dir()


class Readers:
    """Holds the mapping for as long as a thread may be reading it."""

    def __init__(
        self, runtime: Any, mapping: np.ndarray, matrices: Any, places: Sequence[Packed], stacks: set[int]
    ) -> None:
        self._runtime, self.handle = runtime, runtime.lc_readers_new()
        self._mapping: Any = mapping
        if self.handle:
            weakref.finalize(self, _free, runtime, self.handle, matrices, mapping).atexit = False
        counts = {number: places[number].size // places[number].stack_bytes for number in stacks if places[number].size}
        if not self.handle or any(runtime.lc_register_stack(matrices + number, n) for number, n in counts.items()):
            raise Error("cannot allocate the table of experts", "free some memory")

    def resize(self, threads: int | None) -> None:
        """None leaves reading ahead to the system. Otherwise its reads would compete with the chosen experts."""
        self._runtime.lc_readers_resize(self.handle, threads or 0)
        if faults_read_huge_pages():
            self._mapping.base.obj.madvise(mmap.MADV_NORMAL if threads is None else mmap.MADV_RANDOM)

    def counts(self) -> dict[str, int]:
        """The fields of `lc_reader_counts`, since the lane was made."""
        counts = self._runtime.lc_readers_counts(self.handle)
        return {name: getattr(counts, name) for name in dir(counts)}


def _free(runtime: Any, handle: Any, matrices: Any, _mapping: object) -> None:
    runtime.lc_readers_free(handle, matrices, len(matrices))
