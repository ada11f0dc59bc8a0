"""A frame is a step's launches for batches up to some size, with every address worked out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from lanec.codegen.abi import CALLS, CUDA_LAUNCH, ROW, SELECT_THREADS, TIME_STEP, Areas
from lanec.codegen.arguments import Argument, launches_in
from lanec.codegen.cuda import kernels
from lanec.codegen.cuda.program import Program
from lanec.codegen.cuda.stages import Fourier
from lanec.ir.plan import Launch, StepPlan

from ..layout import Carver, Layout
from .branches import SELECT, RowList, select_rows
from .driver import Kernel, KernelLaunch
from .fourier import Transforms

SELECTION = kernels.Launch(kernels.Function(SELECT, SELECT_THREADS, 0, 0), (1, 1, 1))


class Size(NamedTuple):
    step: str
    capacity: tuple[int, ...]  # rows, by domain
    segments: int
    time_steps: tuple[int, ...]  # the most rows in each step of a loop over time
    one_each: bool  # every segment has one row of `decode`


class Binding(NamedTuple):
    """What lasts as long as the lane."""

    program: Program
    function: Callable[[kernels.Function], Kernel]
    processors: int
    matrices: Sequence[int]
    constants: int
    aborted: int
    counters: int
    transforms: Transforms | None


class _Placed(NamedTuple):
    launch: Launch
    time_step: int
    slot: int  # within its wave
    call: kernels.Launch
    areas: Areas  # offsets


class Frame:
    """A frame needs `bytes` of working memory, which it shares with the lane's other frames."""

    def __init__(self, plan: StepPlan, size: Size, binding: Binding) -> None:
        self._size, self._binding = size, binding
        self.layout = Layout(plan, size.capacity, size.segments, size.time_steps)
        carver = Carver(self.layout.size)
        self._takers: dict[tuple[int, int], RowList] = {}  # by branch and domain
        for launch in launches_in([plan]):
            if (key := self._list_of(launch)) and key not in self._takers:
                self._takers[key] = RowList(
                    carver.take(ROW.size * self.layout.rows(launch.domain, 0)[1]), carver.take(4)
                )
        self.bytes = lasting = carver.used
        listed: set[tuple[tuple[int, int], int]] = set()  # with the time step
        self._waves: list[list[_Placed]] = []
        for wave, time_step in self.layout.waves():
            fresh = {(key, time_step): x for x in wave if (key := self._list_of(x)) and (key, time_step) not in listed}
            listed.update(fresh)
            self._waves += [[_Placed(x, time_step, 0, SELECTION, Areas()) for x in fresh.values()]] * bool(fresh)
            carver = Carver(lasting)  # a wave's areas are free again in the next
            phases = [self._place(launch, time_step, slot, carver) for slot, launch in enumerate(wave)]
            self._waves += [[x for some in phase for x in some] for phase in zip_longest(*phases, fillvalue=[])]
            self.bytes = max(self.bytes, carver.used)

    def _list_of(self, launch: Launch) -> tuple[int, int] | None:
        """Which list of rows a launch runs over, if not all. A scan steps from row to row, so it takes no gaps."""
        if not launch.guard or not self.layout.rows(launch.domain, 0)[1]:
            return None
        whole = self._binding.program.entry(launch).scan and not self._size.one_each
        return None if whole else (launch.guard.branch, launch.domain)

    def _place(self, launch: Launch, time_step: int, slot: int, carver: Carver) -> list[list[_Placed]]:
        _, rows = self.layout.rows(launch.domain, time_step)
        if not rows:
            return []
        kernel = self._binding.program.entry(launch).kernel
        phases = kernel.launches(rows, self._binding.processors, launch.domain == TIME_STEP or self._size.one_each)
        if isinstance(kernel, Fourier) and self._binding.transforms:
            phases = kernel.through_library(rows, self._binding.processors)
        common = Areas(*map(carver.take, phases[0][0].areas))

        def placed(call: kernels.Launch) -> _Placed:
            scratch = carver.take(call.function.scratch * call.grid[0] * call.grid[1])
            return _Placed(launch, time_step, slot, call, common._replace(scratch=scratch))

        return [[placed(call) for call in phase] for phase in phases]

    def launches(self, base: int) -> list[list[KernelLaunch]]:
        """By wave, for working memory at `base`."""
        return [[self._bound(placed, base) for placed in wave] for wave in self._waves]

    def sources(self) -> list[Launch]:
        """The plan's launch that each of `launches` is a part of."""
        return [placed.launch for wave in self._waves for placed in wave]

    def transforms(self, base: int) -> dict[int, Callable[[], None]]:
        """What a library queues after some launches, by their number among all."""
        library, launches = self._binding.transforms, enumerate(chain.from_iterable(self._waves))
        return {
            n: library.bind(base + x.areas.data, x.call.transform) for n, x in launches if library and x.call.transform
        }

    def _bound(self, placed: _Placed, base: int) -> KernelLaunch:
        launch, time_step, slot, call, offsets = placed
        binding, layout = self._binding, self.layout
        rows, _ = layout.rows(launch.domain, time_step)
        count = len(self._size.capacity) + time_step if launch.domain == TIME_STEP else launch.domain
        listed = RowList(rows, layout.counts + 4 * count).at(base)
        if launch.guard and (key := self._list_of(launch)):
            among, listed = listed, self._takers[key].at(base)
            if call is SELECTION:
                flags = layout.offset(Argument("activation", CALLS), launch.guard.offset)
                assert flags is not None
                kernel = binding.function(call.function)
                return select_rows(kernel, among, base + flags, launch.guard.stride, listed, binding.aborted)
        head = CUDA_LAUNCH.pack(
            rows=listed.rows,
            count=listed.length,
            aborted=binding.aborted,
            counters=binding.counters + 4 * kernels.COUNTERS * slot,
            areas=[base + offset for offset in offsets],
            splits=call.splits,
            batch=call.batch,
            first=call.first,
            most=call.most,
        )
        args = []
        for number, argument in zip(launch.args, binding.program.entry(launch).arguments, strict=True):
            if (offset := layout.offset(argument, number)) is not None:
                number = base + offset
            elif argument.space == "constant":
                number += binding.constants
            elif argument.space == "matrix":
                number = binding.matrices[number]
            args.append(number)
        params = head + np.array(args or [0], np.uint64).tobytes()  # C has no empty array
        return KernelLaunch(
            binding.function(call.function), call.grid, call.function.threads, call.function.shared, params
        )
