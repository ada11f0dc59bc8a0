"""The `wgpu` target: runs a plan's launches as compute dispatches, on Vulkan or Metal."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.base.errors import Error
from lanec.base.keys import digest
from lanec.base.progress import progress
from lanec.codegen import rows
from lanec.codegen.abi import FAULT_CUT, FAULT_FIRST, FAULT_VALUES
from lanec.codegen.wgpu.program import Limits, Program, generate
from lanec.ir.plan import StepPlan
from lanec.weights.packing import Panels

from ...model.model import Model
from ..base import Segment, write_emitted
from ..build import Build, build_or_load, contents
from ..layout import Batch
from ..planned import PlannedBackend, check_error
from ..pool import Span
from .device import Device, open_device
from .frames import Frame, Loaded, Size
from .memory import Heap

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled

MOST_FRAMES = 16
SUBMITTED = 16  # dispatches at a time
FEW_ROWS = 8  # a batch with more is waited for as it goes, so that it can be interrupted


class WgpuBuilder:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.identity = digest("wgpu", limits)
        self.panels: Panels = rows

    def generate(self, compiled: Compiled, formats: Sequence[str]) -> tuple[Program, Mapping[str, Callable[[], Path]]]:
        if (size := compiled.plan.constant_bytes) > (limit := self.limits.binding_bytes):
            largest = max((x for x, _ in compiled.constants), key=lambda x: x.row_size)
            message = f"the weights that are not matrices take {size:,} bytes, and the adapter binds {limit:,}"
            raise Error(f"{message}; the largest is `{largest.name}`", "use another target", largest.origin)
        return generate(compiled, formats, self.limits), {}


class WgpuBackend(PlannedBackend):
    def __init__(self, model: Model) -> None:
        self.device = device = open_device()
        build = build_or_load(model, WgpuBuilder(device.limits))
        self._heap, constants = Heap(device), contents(build.constants)
        on_host = Span(constants, constants.ctypes.data, len(constants))
        self.bind(build._replace(weights=""), self._heap, on_host)
        if device.software:
            notice = f"{device.name} is a software adapter, which is far slower than `--target cpu`"
            self.notices = [*self.notices, notice]
        self._constants = device.holding(constants[: self.plan.constant_bytes], "the constants")
        kernels, plans, limit = _load(device, build), self.plan.steps, device.limits.binding_bytes
        self._frame = lru_cache(MOST_FRAMES)(lambda size: Frame(plans[size.step], size, kernels, limit))
        self._buffers: dict[str, Any] = {}

    @classmethod
    def describe(cls) -> str:
        device = open_device()
        kind = ", a software adapter" * device.software
        return f"{device.name}{kind}, with bindings of {device.limits.binding_bytes >> 20:,} MiB"

    @classmethod
    def emit(cls, compiled: Compiled, formats: Sequence[str], folder: Path | None, arch: str | None) -> dict[str, Any]:
        if arch is not None:
            raise Error("`--arch` is for the `cuda` target", "leave it out: WGSL is the same for every GPU")
        try:
            limits = open_device().limits
        except Error:
            limits = Limits()
        kernels = dict.fromkeys(entry.kernel for entry in generate(compiled, formats, limits).entries.values())
        written = [write_emitted(folder, f"kernel{n}_{x.driver}.wgsl", x.source(), {}) for n, x in enumerate(kernels)]
        files = [name for facts in written for name in facts["files"]]
        return {"source_bytes": sum(len(kernel.generated) for kernel in kernels), "files": files}

    def run(self, step: str, segments: Sequence[Segment]) -> list[np.ndarray]:
        plan, device = self.plan.steps[step], self.device
        batch = Batch(self, step, segments)
        size = Size(step, batch.rows, batch.time_steps)
        frame = self._frame(size)
        if frame.binding_bytes > device.limits.binding_bytes:
            return self._run_in_halves(step, segments, frame.binding_bytes)

        image, _ = frame.layout.image(0, batch, size.time_steps)
        common = self._upload(frame, image)
        for start in range(0, len(frame.dispatches), SUBMITTED):
            if start and max(size.rows) > FEW_ROWS:
                self.synchronize()
            self.check_abort()
            device.submit(common, frame.dispatches[start : start + SUBMITTED])
        self._raise_faults(plan)
        self.check_abort()
        start, end = frame.layout.uploaded, frame.layout.downloaded
        data = device.read(self._buffers["work"], start, end - start)
        return [result.within(data, start) for result in frame.layout.results(batch)]

    def synchronize(self) -> None:
        self.device.read(self._constants, 0, 4)

    def close(self) -> None:
        with suppress(Error):  # a forked child cannot use the device
            self.synchronize()  # the queue holds the buffers of work in flight
        super().close()

    def _run_in_halves(self, step: str, segments: Sequence[Segment], needed: int) -> list[np.ndarray]:
        first = segments[0]
        if len(segments) > 1:
            halves = [segments[: len(segments) // 2], segments[len(segments) // 2 :]]
        elif step == "decode" and (calls := len(first.args[0])) > 1:
            tokens, cut = first.args[0], calls // 2
            late = min(first.logits_rows, calls - cut)
            halves = [
                [first._replace(args=(tokens[:cut],), logits_rows=first.logits_rows - late)],
                [first._replace(args=(tokens[cut:],), pos=(first.pos or 0) + cut, logits_rows=late)],
            ]
        else:
            message = f"this call of `{step}` needs {needed:,} bytes for its tensors"
            hint = "pass fewer rows, or use another target"
            raise Error(f"{message}, and the adapter binds {self.device.limits.binding_bytes:,}", hint)
        return [np.concatenate(parts) for parts in zip(*[self.run(step, half) for half in halves], strict=True)]

    def _buffer(self, name: str, size: int, usage: str = "STORAGE") -> Any:
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers.pop(name, None)
            self._buffers[name] = self.device.buffer(size, f"a batch's {name}", usage)
        return self._buffers[name]

    def _upload(self, frame: Frame, image: np.ndarray) -> Any:
        """Gives the bind group that the batch's kernels share."""
        device, split = self.device, frame.args_at
        launches = self._buffer("launches", frame.launches.nbytes, "UNIFORM")
        tables = self._buffer("tables", split + frame.args.nbytes)
        work, faults = self._buffer("work", frame.work_bytes), self._buffer("faults", frame.fault_bytes)
        device.write(launches, 0, frame.launches)
        device.write(tables, 0, np.concatenate([image[:split], frame.args.view(np.uint8)]))
        device.write(work, split, image[split:])
        device.write(faults, 0, np.zeros(frame.fault_bytes, np.uint8))
        return device.bind_common(
            launch=launches, tables=tables, constants=self._constants, work=work, state=self._heap.buffer, faults=faults
        )

    def _raise_faults(self, plan: StepPlan) -> None:
        """Reads what `main` and `lc_fail` in kernel.wgsl wrote."""
        faults = self._buffers["faults"]
        cut, failed = self.device.read(faults, 0, 4 * FAULT_VALUES).view(np.uint32)[[FAULT_CUT, FAULT_FIRST]]
        if cut:
            message = f"{self.device.name} stopped a kernel's loops early, as it does after 65,535 iterations"
            raise Error(message, "shorten the context or the tensors, or use a GPU or `--target cpu`")
        if failed:
            place = int(~failed)
            (value,) = self.device.read(faults, 4 * (FAULT_VALUES + place), 4).view(np.int32)
            raise check_error(plan, place % len(plan.checks), int(~value))


def _load(device: Device, build: Build) -> dict[object, Loaded]:
    """Uploads each matrix in pieces, and builds each launch's pipeline."""
    program: Program = build.generated
    weights, uploaded = contents(build.weights), {}
    with progress("Uploading weights"):
        for place, matrix in dict(zip(build.matrices, program.matrices, strict=True)).items():
            data, step = weights[place.offset : place.offset + place.size], matrix.piece_rows * matrix.row_bytes
            uploaded[place] = [device.holding(data[at : at + step], "the weights") for at in range(0, len(data), step)]
    kernels: dict[object, Loaded] = {}
    with progress("Building kernels"):
        for key, entry in program.entries.items():
            pieces = [piece for number in entry.matrices for piece in uploaded[build.matrices[number]]]
            pipeline = device.pipeline(entry.kernel.source(), len(pieces))
            kernels[key] = Loaded(entry, pipeline, device.bind_matrices(pieces))
    return kernels
