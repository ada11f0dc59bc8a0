"""Runs a plan's launches on a stream, and a decode step as one CUDA graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from lanec.codegen.cuda import kernels

from ...model.model import Model
from ..base import Segment
from ..build import Build
from ..layout import Batch
from ..optional import DeviceArrays, RowSampling, Sampled, Samples, TimesLaunches
from ..planned import PlannedBackend, raise_failed_check
from ..pool import Span
from .arrays import DeviceArray, copy_of, is_device_array
from .driver import Module
from .fourier import find_transforms
from .frames import Binding
from .memory import StreamMemory
from .sampling import BURST, DeviceSampler, gives_logits
from .streams import Stream
from .timing import StepTimer
from .workspace import Ready, Workspace, size_of


class PlanRunner(PlannedBackend, Samples, DeviceArrays, TimesLaunches):
    """Runs a build whose kernels, matrices and constants are on the device."""

    def __init__(
        self, model: Model, build: Build, module: Module, memory: StreamMemory, matrices: Sequence[int], constants: Span
    ) -> None:
        self.device, self.stream, self._memory, self._module = memory.device, memory.stream, memory, module
        self._device_results = model.options.device_results
        self._flags = memory.zeros(4 * (kernels.COUNTERS * model.target.wave_width + 1), "counters")  # then `aborted`
        self.stream.synchronize()  # or these zeros could land on an abort
        self.bind(build._replace(weights="", constants=""), memory, constants)
        transforming = any(map(build.generated.transforms, self.plan.steps.values()))
        transforms, notices = find_transforms(self.stream.handle) if transforming else (None, [])
        self.notices = [*self.notices, *notices]
        self.burst = BURST if gives_logits(self.signatures) else 0
        self._binding = Binding(
            build.generated,
            cache(lambda function: module.kernel(function.name, function.shared)),
            self.device.multiprocessors,
            matrices,
            constants.address,
            aborted=self._flags.address + self._flags.size - 4,
            counters=self._flags.address,
            transforms=transforms,
        )
        self._aside = Stream(self.device)  # an abort must not wait behind the work that it stops
        self._workspace = Workspace(memory, self._binding)
        self._timers: dict[str, StepTimer] = {}
        self.rated_bandwidth = self.device.bandwidth

    def run(self, step: str, segments: Sequence[Segment]) -> list[np.ndarray]:
        with self._on_device():
            ready, batch = self._upload(step, segments)
            if step in self._timers:
                self.running_seconds += self._timers[step].run(ready, self.stream)
            else:
                ready.launch(self.stream)
            results, errors = self._download(ready, batch)
        self.check_abort()
        raise_failed_check(self.plan.steps[step], errors)
        return results

    def sample(
        self, step: str, segments: Sequence[Segment], rows: Sequence[RowSampling | None], steps: int = 1
    ) -> list[Sampled | np.ndarray]:
        with self._on_device():
            results, errors = self._sampler.follow(*self._upload(step, segments), rows, steps)
        self.check_abort()
        raise_failed_check(self.plan.steps[step], errors)
        return results

    def time_launches(self, step: str) -> np.ndarray:
        if step not in self._timers:
            self._timers[step] = StepTimer(self.plan.steps[step])
        return self._timers[step].restart()

    @cached_property
    def _sampler(self) -> DeviceSampler:
        return DeviceSampler(self._memory, self._module.kernel("lc_sample"), self._binding.aborted)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with self.device:
                yield
        except KeyboardInterrupt:
            self.abort()
            raise

    def _upload(self, step: str, segments: Sequence[Segment]) -> tuple[Ready, Batch]:
        """Sends a batch's tables and arguments."""
        plan, batch = self.plan.steps[step], Batch(self, step, segments)
        time_steps = batch.time_steps if plan.loops else ()
        ready = self._workspace.ready(plan, size_of(step, batch, time_steps))
        image, on_device = ready.layout.image(ready.work.address, batch, time_steps)
        self.stream.send(ready.work.address, image)
        for offset, array in on_device:
            self._memory.copy(ready.work.part(offset, array.nbytes), array.span)
        return ready, batch

    def _download(self, ready: Ready, batch: Batch) -> tuple[list[Any], list[int]]:
        """The results, and each segment's error. Those for the host lie behind the errors, and come in one copy."""
        start, error_bytes, places = ready.layout.errors, 8 * len(batch.counts), ready.layout.results(batch)
        if self._device_results or not places:
            results: list[Any] = [
                DeviceArray.copied(self.stream, [ready.work.part(x.offset, x.size)], x.shape, x.dtype) for x in places
            ]
            data = self._memory.read(ready.work.part(start, error_bytes))
        else:
            data = self._memory.read(ready.work.part(start, places[-1].offset + places[-1].size - start))
            results = [place.within(data, start) for place in places]
        return results, data[:error_bytes].view(np.uint64).tolist()

    def adopt(self, value: Any) -> Any:
        return copy_of(value, self.stream) if is_device_array(value) else value

    def concatenate(self, parts: Sequence[Any]) -> Any:
        if not self._device_results:
            return np.concatenate(parts)
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        return DeviceArray.copied(self.stream, [part.span for part in parts], shape, parts[0].dtype)

    def abort(self) -> None:
        super().abort()
        self._aside.set_flag(self._binding.aborted)
        self._aside.synchronize()

    def recover(self) -> None:
        self._memory.clear(self._flags)  # behind the aborted batch, which may have left counters half way
        self.stream.synchronize()
        super().recover()

    def synchronize(self) -> None:
        self.stream.synchronize()
