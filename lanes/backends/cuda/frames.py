"""A frame is a step's launches for batches up to some size, with every address worked out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from lanec.codegen.abi import CUDA_LAUNCH, TIME_STEP, Areas
from lanec.codegen.cuda import kernels
from lanec.codegen.cuda.program import Program
from lanec.codegen.cuda.stages import Fourier
from lanec.ir.plan import Launch, StepPlan

from ..layout import Carver, Layout
from .driver import Kernel, KernelLaunch
from .fourier import Transforms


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
        self.bytes = self.layout.size
        self._waves: list[list[_Placed]] = []
        for wave, time_step in self.layout.waves():
            carver = Carver(self.layout.size)  # a wave's areas are free again in the next
            phases = [self._place(launch, time_step, slot, carver) for slot, launch in enumerate(wave)]
            self._waves += [[x for some in phase for x in some] for phase in zip_longest(*phases, fillvalue=[])]
            self.bytes = max(self.bytes, carver.used)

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
        head = CUDA_LAUNCH.pack(
            rows=base + rows,
            count=base + layout.counts + 4 * count,
            aborted=binding.aborted,
            counters=binding.counters + 4 * kernels.COUNTERS * slot,
            areas=[base + offset for offset in offsets],
            splits=call.splits,
            batch=call.batch,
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
