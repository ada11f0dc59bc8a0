"""The `cpu` target: hands a plan's tables, and each batch's segments, to the C runtime."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lanec.base.cache import cache_folder
from lanec.base.errors import Error
from lanec.codegen.abi import PAUSED, WAVE_WIDTH
from lanec.codegen.cpu import panels
from lanec.codegen.cpu.toolchain import Toolchain, native_files
from lanec.ir.formats import FORMATS
from lanec.ir.plan import StepPlan
from lanec.weights.packing import Panels

from ...model.model import Model
from ...model.options import Prefetch
from ..base import Segment, write_emitted
from ..build import build_or_load, contents
from ..optional import DirectCalls, DrawsTokens, PrefetchesExperts, Rescans, ScanRecord, TakesTurns, TimesLaunches
from ..pages import PagedState
from ..planned import PlannedBackend, raise_failed_check
from ..pool import Block, Memory, Span
from .direct import DirectStep
from .native import Pool, interface, load, refused
from .rescans import COPIES, Record, variants_of, with_calls
from .sampling import Drawer
from .streaming import Readers, Route, automatic_readers, routes_of
from .tables import BatchTables
from .twelve_bits import TwelveBits

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled


class CpuBuilder:
    def __init__(self) -> None:
        self.toolchain = Toolchain.for_host()
        self.identity = self.toolchain.identity
        self.panels: Panels = panels

    def generate(self, compiled: Compiled, formats: Sequence[str]) -> tuple[str, Mapping[str, Callable[[], Path]]]:
        from lanec.codegen.cpu.emit import emit
        from lanec.ir.kernels.code import StagesCode

        self._check_precision(compiled, ["bf16" if name == TwelveBits.name else name for name in formats])
        source = emit(compiled.codes, compiled.precision)
        runtime = partial(self.toolchain.runtime, all(isinstance(code, StagesCode) for code in compiled.codes))
        jobs = {"kernels": partial(self.toolchain.kernels, source), "runtime": runtime}
        if decode := compiled.plan.steps.get("decode"):
            for name in ["sampling"] + ["rescan"] * bool(decode.rescan):
                jobs[name] = partial(self.toolchain.kernels, f'#include "{name}.c"\n')
        return source, jobs | {name: partial(self.toolchain.format, name) for name in set(formats)}

    def _check_precision(self, compiled: Compiled, formats: Sequence[str]) -> None:
        asked = f'`precision="{compiled.precision}"`'
        for name in (name for name, matrix in zip(formats, compiled.matrices, strict=True) if matrix.multiplied):
            if compiled.precision != "auto" and FORMATS[name].rounds_inputs:
                hint = 'leave `precision` out, or convert the weights with `quant="f16"` or `quant="f32"`'
                raise Error(f"the CPU rounds the inputs of {name} matmuls to 8 bits, so {asked} cannot hold", hint)
            if compiled.precision == "full" and name == "bf16" and self.toolchain.isa.name == "avx512bf16":
                raise Error(
                    f"`avx512bf16` rounds the inputs of bf16 matmuls, so {asked} cannot hold", "unset LANEC_ISA"
                )


class CpuBackend(PlannedBackend, DirectCalls, DrawsTokens, PrefetchesExperts, Rescans, TakesTurns, TimesLaunches):
    def __init__(self, model: Model) -> None:
        if model.target.wave_width > WAVE_WIDTH:
            raise Error(f"the CPU runs at most {WAVE_WIDTH} kernels in a wave", "lower the target's `wave_width`")
        builder = CpuBuilder()
        self.toolchain, build = builder.toolchain, build_or_load(model, builder, TwelveBits.unless_off(model))
        self.weights, self._constants = contents(build.weights), contents(build.constants)
        constants = Span(self._constants, self._constants.ctypes.data, len(self._constants))
        self.bind(build, Memory(), constants)
        if self.toolchain.isa.name == "plain":
            self.notices = [*self.notices, "the kernels are plain C, without vector instructions, and so are slow"]

        folder, self._ffi = cache_folder(), interface()
        self._runtime, self._threads = folder / build.libraries["runtime"], model.options.threads
        self._libraries = {name: load(folder / file) for name, file in build.libraries.items()}
        start = self._ffi.from_buffer("uint8_t[]", self.weights)
        formats = {name: self._libraries[name].lc_the_format() for name in {m.layout for m in build.matrices}}
        matrices = [
            {"data": start + m.offset, "format": formats[m.layout]}
            | {"panel_bytes": m.panel_bytes, "stack_bytes": m.stack_bytes}
            for m in build.matrices
        ]
        self._matrices = self._ffi.new("lc_matrix[]", matrices)
        self._kept: list[Any] = []  # the runtime holds pointers into these
        routes = {name: routes_of(step) for name, step in self.plan.steps.items()}
        self._steps = {name: self._step(step, *routes[name]) for name, step in self.plan.steps.items()}
        self._tables = {name: BatchTables(step) for name, step in self.plan.steps.items()}
        self._routed_steps = [self._steps[name] for name, (own, _) in routes.items() if own]
        self.rescans = "rescan" in build.libraries
        stacks = {number for own, _ in routes.values() for number in own}
        self.readers = None
        if stacks and isinstance(build.weights, str):
            self.readers = Readers(self._pool.library, self.weights, self._matrices, build.matrices, stacks)
        self.prefetch(model.options.prefetch)

    @cached_property
    def _pool(self) -> Pool:
        return Pool(self._runtime, self._threads)

    def drawer(
        self, random: np.random.Generator, temperature: float, top_k: int, top_p: float, min_p: float
    ) -> Callable[[np.ndarray], int]:
        return Drawer(self._libraries["sampling"], random, temperature, top_k, top_p, min_p)

    @cached_property
    def _rescan_steps(self) -> tuple[Any, Any, int]:
        """The steps that record and rescan, and the bytes of a record's row."""
        plan, own = self.plan.steps["decode"], self._steps["decode"].kernels
        count = 1 + max(launch.code for wave in plan.waves for launch in wave)
        kernels = self._ffi.new(
            "lc_kernel[]", [*own[0:count], *self._libraries["rescan"].lc_kernels()[0 : len(COPIES)]]
        )
        *plans, row_bytes = variants_of(plan, count)
        recording, rescanning = (self._step(variant, *routes_of(variant)) for variant in plans)
        recording.kernels = rescanning.kernels = kernels
        self._kept.append(kernels)
        return recording, rescanning, row_bytes

    def new_record(self, rows: int) -> Record:
        block = Block(self.pages.dense, self.pages.zeros.part(0, 0))  # not cleared: the forward pass fills it
        return Record(block, np.empty((rows, self._rescan_steps[2]), np.uint8))

    def run_recorded(self, segments: Sequence[Segment], records: Sequence[ScanRecord | None]) -> list[np.ndarray]:
        pairs = list(zip(segments, cast(Sequence[Record | None], records), strict=True))
        for segment, record in pairs:
            if record:
                record.begin(cast(PagedState, segment.state))
        recording = self._rescan_steps[0]
        recording.readers = self._steps["decode"].readers
        return self.run("decode", [with_calls(*pair) for pair in pairs], recording)

    def rescan(self, segment: Segment, record: ScanRecord) -> None:
        assert isinstance(record, Record)
        record.restore(cast(PagedState, segment.state))
        if rows := len(segment.args[0]):  # a scan may write a result
            self.run("decode", [with_calls(segment._replace(logits_rows=rows), record)], self._rescan_steps[1])

    def on_buffers(self, step: str) -> Callable[[tuple[np.ndarray, ...]], None]:
        return DirectStep(self.plan.steps[step], self._steps[step], self._runtime, self._threads).run

    def prefetch(self, threads: Prefetch) -> None:
        if self.readers:
            count = automatic_readers(self.weights.nbytes) if threads == "auto" else threads
            self.readers.resize(count)
            for step in self._routed_steps:
                step.readers = self._ffi.NULL if count is None else self.readers.handle

    @classmethod
    def describe(cls) -> str:
        from lanec.codegen.cpu.emit import emit

        toolchain = Toolchain.for_host()
        load(toolchain.kernels(emit([])))
        return f"{toolchain.isa.name} kernels, built by {' '.join(toolchain.compiler)}"

    @classmethod
    def emit(cls, compiled: Compiled, formats: Sequence[str], folder: Path | None, arch: str | None) -> dict[str, Any]:
        from lanec.codegen.cpu.emit import emit

        if arch is not None:
            raise Error("`--arch` is for GPU targets", "LANEC_ISA chooses the CPU's instruction set")
        files = {}
        if folder is not None:
            files = {
                f"{name}.so": job().read_bytes() for name, job in CpuBuilder().generate(compiled, formats)[1].items()
            }
            files |= native_files()
        return write_emitted(folder, "kernels.c", emit(compiled.codes, compiled.precision), files)

    def _step(self, plan: StepPlan, stacks: list[int], routes: Sequence[Route]) -> Any:
        loops = {index: (loop.start, loop.stop) for loop in plan.loops for index in loop}
        waves, launches, args = [], list[dict[str, int]](), list[int]()
        for index, wave in enumerate(plan.waves):
            first, (start, end) = len(launches), loops.get(index, (-1, -1))
            waves.append({"first": first, "end": first + len(wave), "loop_start": start, "loop_end": end})
            for launch in wave:
                route = routes[len(launches)]._asdict()
                launches.append({"kernel": launch.code, "domain": launch.domain, "args": len(args), **route})
                if launch.guard:
                    launches[-1] |= {"guard": launch.guard.offset, "guard_stride": launch.guard.stride}
                args += launch.args
        new = self._ffi.new
        fields = {
            "kernels": self._libraries["kernels"].lc_kernels(),
            "matrices": self._matrices,
            "constants": self._ffi.from_buffer(self._constants),
            "waves": new("lc_wave[]", waves),
            "launches": new("lc_launch[]", launches),
            "args": new("int64_t[]", args),
            "row_bytes": new("int64_t[]", plan.row_bytes),
            "routed": new("int32_t[]", stacks),
        }
        self._kept.append(fields)
        guarded = any("guard" in launch for launch in launches)
        return new("lc_step *", fields | {"wave_count": len(waves), "domains": len(plan.row_bytes), "guarded": guarded})

    def time_launches(self, step: str) -> np.ndarray:
        seconds = np.zeros(sum(map(len, self.plan.steps[step].waves)))
        self._kept.append(self._ffi.from_buffer("double[]", seconds))
        self._steps[step].seconds = self._kept[-1]
        return seconds

    def run(self, step: str, segments: Sequence[Segment], variant: Any = None) -> list[np.ndarray]:
        tables, prepared, positions = self._tables[step], [], []
        for segment in segments:
            prepared.append(self.prepare(step, segment))
            positions.append(segment.pos or 0)
        args: Sequence[np.ndarray] = segments[0].args
        if len(segments) > 1:
            args = [np.concatenate(parts, axis=None) for parts in zip(*(x.args for x in segments), strict=True)]
        results = tables.fill(prepared, positions, args)

        runtime, pool, began = self._pool.library, self._pool.handle, time.perf_counter()
        with self.turn:
            status = runtime.lc_run(pool, variant or self._steps[step], tables.segments, len(segments), tables.io)
        while status == PAUSED and not self.aborting:
            with self.turn:
                status = runtime.lc_resume(pool)
        self.running_seconds += time.perf_counter() - began
        if status or self.aborting:
            self.check_abort()
            raise refused(tables.activation_bytes)
        raise_failed_check(self.plan.steps[step], [segment.error for segment in tables.each])
        return results
