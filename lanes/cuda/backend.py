"""The `cuda` target: runs a plan's launches on a stream, and a step of decoding as one graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.codegen.cache import digest
from lanec.codegen.cuda import kernels, rows, toolchain
from lanec.codegen.cuda.program import Program, generate
from lanec.ir.graph import NUMPY_TYPES

from ..backends.base import Segment, write_emitted
from ..backends.build import build_or_load, contents
from ..backends.pages import Span
from ..backends.planned import CALLS, NO_ERROR, WANTED, PlannedBackend, pass_shape, raise_failed_check
from ..model import Model
from ..progress import progress
from ..text.generation import StepAheadError
from ..text.sampling import Sampler
from ..weights.packing import Panels
from .arrays import DeviceRows
from .dlpack import from_dlpack, is_device_array
from .driver import KernelLaunch, Module, open_device
from .fourier import find_transforms
from .frames import Binding, Frame, Size
from .graphs import Graph
from .memory import StreamMemory
from .sampling import BURST, DeviceSampler
from .streams import Stream
from .tables import Tables

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled

DEFAULT_ARCH = "sm_90"
MOST_FRAMES = 32
ROW_STEP = 64  # above this, capacities are multiples of it; below, powers of two


class CudaBuilder:
    def __init__(self, arch: str) -> None:
        self.arch = arch
        self.identity = digest("cuda", arch)
        self.panels: Panels = rows

    def generate(self, compiled: Compiled, formats: Sequence[str]) -> tuple[Program, Mapping[str, Callable[[], Path]]]:
        return generate(compiled.plan, compiled.codes, formats, int("".join(filter(str.isdigit, self.arch)))), {}


@dataclass
class _Ready:
    tables: Tables
    waves: list[list[KernelLaunch]]
    transforms: Mapping[int, Callable[[], None]]  # a library's launches, which no graph of ours can hold
    used: bool = False
    graph: Graph | None = None
    sampling_graph: Graph | None = None


class CudaBackend(PlannedBackend):
    burst = BURST

    def __init__(self, model: Model) -> None:
        self.device = device = open_device()
        device.activate()
        self.stream = Stream(device, model.options.stream)
        self._memory = memory = StreamMemory(device, self.stream)
        self._device_results = model.options.device_results
        arch = toolchain.choose_arch(device.arch)
        build = build_or_load(model, CudaBuilder(arch))
        with progress("Building kernels"):
            self._module = module = Module(device, toolchain.build(build.generated.source, arch))
        self._flags = memory.zeros(4 * (kernels.COUNTERS * model.target.wave_width + 1), "counters")  # then `aborted`
        self.stream.synchronize()  # or these zeros could land on an abort
        with progress("Uploading weights"):
            self._weights = memory.holding(contents(build.weights), "the weights")
        constants = memory.holding(contents(build.constants), "the constants")
        self.bind(build._replace(weights="", constants=""), memory, constants, model.options.context)
        self.notices = [*self.notices, *build.generated.notices(build.plan)]
        transforming = {name for name, step in self.plan.steps.items() if build.generated.transforms(step)}
        transforms, notices = find_transforms(self.stream.handle) if transforming else (None, [])
        self.notices += notices
        if transforms and "decode" in transforming:
            self.burst = 0
        self._binding = Binding(
            build.generated,
            cache(lambda function: module.kernel(function.name, function.shared)),
            device.multiprocessors,
            [self._weights.address + matrix.offset for matrix in build.matrices],
            constants.address,
            aborted=self._flags.address + self._flags.size - 4,
            counters=self._flags.address,
            transforms=transforms,
        )
        self._aside = Stream(device)  # an abort must not wait behind the work that it stops
        self._signal(0)  # pins its buffer now: doing that later could wait for the device
        self._work: Span | None = None
        self._frames: dict[Size, _Ready] = {}

    @classmethod
    def describe(cls) -> str:
        device = open_device()
        return f"{device.name} ({device.arch}), with kernels built for {toolchain.choose_arch(device.arch)}"

    @classmethod
    def emit(cls, compiled: Compiled, formats: Sequence[str], folder: Path | None, arch: str | None) -> dict[str, Any]:
        arch = toolchain.choose_arch(arch or DEFAULT_ARCH)
        program, _ = CudaBuilder(arch).generate(compiled, formats)
        cubin = toolchain.build(program.source, arch)
        files = {"kernels.cubin": cubin.path} | {path.name: path for path in toolchain.NATIVE.glob("*.cuh")}
        dynamic = {f.name: f.shared for entry in program.entries.values() for f in entry.kernel.functions}
        usage = [
            {"name": name, "registers": x.registers, "shared": x.shared + dynamic.get(name, 0), "spills": x.spills}
            for name, x in cubin.kernels.items()
        ]
        launches = {name: program.launches(step) for name, step in compiled.plan.steps.items()}
        facts = {"arch": arch, "launches": launches, "kernels": usage[::-1]}
        return write_emitted(folder, "kernels.cu", program.source, files) | facts

    def run(self, step: str, segments: Sequence[Segment]) -> list[np.ndarray]:
        plan = self.plan.steps[step]
        with self._pass():
            ready, work, totals, one_each = self._upload(step, segments)
            if (one_each or ready.used) and not ready.transforms:  # a graph takes longer to build than one pass
                ready.graph = ready.graph or Graph(self.device, ready.waves)
                ready.graph.launch(self.stream)
            else:
                for number, launch in enumerate(chain.from_iterable(ready.waves)):
                    self.stream.launch(launch)
                    if number in ready.transforms:
                        ready.transforms[number]()
            ready.used = True
            results, errors = self._download(step, ready.tables, work, totals, len(segments))
        self.check_abort()
        raise_failed_check(plan, errors)
        return results

    def run_ahead(self, segment: Segment, sampler: Sampler) -> list[int]:
        (tokens,) = segment.args
        with self._pass():
            self.prepare("decode", segment)  # the pages of all the steps
            ready, work, _, _ = self._upload("decode", [segment._replace(args=(tokens[:1],))])
            self._sampler.start(sampler)
            if ready.sampling_graph is None:
                waves = [*ready.waves, [self._sampler.launch(ready.tables, work.address)]]
                ready.sampling_graph = Graph(self.device, waves)
            for _ in tokens:
                ready.sampling_graph.launch(self.stream)
            error = self.stream.receive(work.address + ready.tables.errors, 8)
            chosen = self._sampler.chosen(len(tokens))
        self.check_abort()
        if error.result().view(np.uint64)[0] != NO_ERROR or min(chosen) < 0:
            raise StepAheadError("a step failed")
        return chosen

    @cached_property
    def _sampler(self) -> DeviceSampler:
        return DeviceSampler(self._memory, self._module.kernel("lc_sample"), self.plan.steps["decode"])

    @contextmanager
    def _pass(self) -> Iterator[None]:
        self.device.activate()
        try:
            yield
        except KeyboardInterrupt:
            self.abort()
            raise

    def _upload(self, step: str, segments: Sequence[Segment]) -> tuple[_Ready, Span, list[int], bool]:
        plan = self.plan.steps[step]
        rows, addresses = zip(*(self.prepare(step, segment) for segment in segments), strict=True)
        counts = np.array(rows)
        totals, one_each = counts.sum(axis=0).tolist(), step == "decode" and bool((counts == 1).all())
        turns = [int((counts[:, CALLS] > turn).sum()) for turn in range(counts[:, CALLS].max() if plan.loops else 0)]
        capacity = tuple(map(_bucket, totals))
        size = Size(step, capacity, _bucket(len(segments)), tuple(map(_bucket, turns) if one_each else turns), one_each)
        ready, work = self._ready(size)
        positions = np.array([segment.pos or 0 for segment in segments])
        image = ready.tables.image(work.address, counts, np.array(addresses, np.uint64), positions, turns)
        on_device = []
        for offset, parts in zip(
            ready.tables.io, zip(*(segment.args for segment in segments), strict=True), strict=False
        ):
            for part in parts:
                if isinstance(part, DeviceRows):
                    on_device.append((work.part(offset, part.span.size), part.span))
                else:
                    image[offset : offset + part.nbytes] = part.reshape(-1).view(np.uint8)
                offset += part.nbytes
        self.stream.send(work.address, image)
        for to, source in on_device:
            self._memory.copy(to, source)
        return ready, work, totals, one_each

    def _ready(self, size: Size) -> tuple[_Ready, Span]:
        ready = self._frames.pop(size, None)
        if ready is None or self._work is None:
            frame = Frame(self.plan.steps[size.step], size, self._binding)
            if self._work is None or frame.bytes > self._work.size:
                self._frames.clear()  # their addresses were in the old memory
                self._work = None
                self._work = self._memory.allocate(
                    frame.bytes, f"a pass of {max(size.capacity):,} rows (lower `chunk`)"
                )
            ready = _Ready(frame.tables, frame.launches(self._work.address), frame.transforms(self._work.address))
            if len(self._frames) >= MOST_FRAMES:
                del self._frames[next(iter(self._frames))]
        self._frames[size] = ready
        return ready, self._work

    def _download(
        self, step: str, tables: Tables, work: Span, totals: list[int], segments: int
    ) -> tuple[list[Any], list[int]]:
        plan = self.plan.steps[step]
        places, end = [], tables.errors + 8 * segments
        for port, offset in zip(plan.signature.results, tables.io[len(plan.signature.params) :], strict=True):
            shape, dtype = pass_shape(plan, port, totals, WANTED), np.dtype(NUMPY_TYPES[port.dtype])
            places.append((work.part(offset, prod(shape) * dtype.itemsize), shape, dtype))
            end = end if self._device_results else offset + places[-1][0].size
        results: list[Any] = [
            DeviceRows.copied(self._memory, [x], *rest) for x, *rest in places if self._device_results
        ]
        first = work.address + tables.errors
        data = self._memory.read(work.part(tables.errors, end - tables.errors))
        for span, shape, dtype in () if self._device_results else places:
            results.append(data[span.address - first :][: span.size].view(dtype).reshape(shape))
        return results, data[: 8 * segments].view(np.uint64).tolist()

    def adopt(self, value: Any) -> Any:
        if not is_device_array(value):
            return value
        self.device.activate()
        theirs = from_dlpack(value, self.stream)
        span = Span(theirs, theirs.address, prod(theirs.shape) * theirs.dtype.itemsize)
        ours = DeviceRows.copied(self._memory, [span], theirs.shape, theirs.dtype)
        self.stream.synchronize()  # the caller may then reuse its array, on any stream
        return ours

    def join(self, parts: Sequence[Any]) -> Any:
        if not self._device_results:
            return super().join(parts)
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        return DeviceRows.copied(self._memory, [part.span for part in parts], shape, parts[0].dtype)

    def abort(self) -> None:
        super().abort()
        self._signal(1)

    def _signal(self, aborted: int) -> None:
        self._aside.send(self._binding.aborted, np.array([aborted], np.int32))
        self._aside.synchronize()

    def recover(self) -> None:
        self._memory.clear(self._flags)  # behind the aborted work, which may have left counters half way
        self.stream.synchronize()
        super().recover()

    def synchronize(self) -> None:
        self.device.activate()
        self.stream.synchronize()


def _bucket(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if 0 < rows < ROW_STEP else rows + -rows % ROW_STEP
