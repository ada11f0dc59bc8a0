"""The `cpu` target: hands a plan's tables, and each pass's segments, to the C runtime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.codegen.cache import cache_folder
from lanec.codegen.cpu.toolchain import NATIVE, Toolchain
from lanec.ir.affine import MAX_ROWS, evaluate
from lanec.ir.errors import Error
from lanec.ir.graph import NUMPY_TYPES, Shape
from lanec.ir.interpreter import row_counts
from lanec.ir.ops import failed_check
from lanec.ir.plan import StepPlan

from ..model import Model
from ..weights.packing import mapped
from .base import Backend, Segment, write_emitted
from .cpu_build import build_or_load
from .cpu_native import Pool, interface, load
from .pages import PagedState, PagePool
from .quantised_state import declared_names

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled

NO_ERROR = 2**64 - 1
PAUSED, DONE = 1, 0


class CpuBackend(Backend):
    def __init__(self, model: Model) -> None:
        self.toolchain = Toolchain.for_host()
        self.build = build = build_or_load(model, self.toolchain)
        self.plan = plan = build.plan
        self.signatures = {name: step.signature for name, step in plan.steps.items()}
        self.state_names = declared_names(plan.state.slabs)
        self.notices = list(build.notices)
        if self.toolchain.isa.name == "plain":
            self.notices.append("the kernels are plain C, without vector instructions, and so are slow")
        self.written = {
            n: "any" if s.writes_dense else "paged" if s.writes_pages else "none" for n, s in plan.steps.items()
        }
        self.snapshot_bytes = plan.state.dense_bytes
        self.row_bytes = plan.steps["decode"].row_bytes[0] if "decode" in plan.steps else 0

        folder, self._ffi = cache_folder(), interface()
        self._pool = Pool(folder / build.libraries["runtime"], model.options.threads)
        self._libraries = {name: load(folder / file) for name, file in build.libraries.items()}
        self._weights, self._constants = (
            mapped(folder / x) if isinstance(x, str) else x for x in (build.weights, build.constants)
        )
        self.pages = PagePool(
            plan.state, model.options.context, self._constants[plan.constant_bytes :][: plan.state.dense_bytes]
        )
        start = self._ffi.from_buffer("uint8_t[]", self._weights)
        matrices = [
            (start + m.offset, self._libraries[m.format].lc_the_format(), m.panel_bytes, m.stack_bytes)
            for m in build.matrices
        ]
        self._kept: list[Any] = [self._ffi.new("lc_matrix[]", matrices)]  # the runtime holds pointers into these
        self._steps = {name: self._step(step) for name, step in plan.steps.items()}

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
        source, files = emit(compiled.codes), {}
        if folder is not None:
            toolchain = Toolchain.for_host()
            files = {path.name: path for path in NATIVE.iterdir()}
            files |= {"kernels.so": toolchain.kernels(source), "runtime.so": toolchain.runtime()}
            files |= {f"{name}.so": toolchain.format(name) for name in set(formats)}
        return write_emitted(folder, "kernels.c", source, files)

    def _step(self, plan: StepPlan) -> Any:
        loops = {index: (loop.start, loop.stop) for loop in plan.loops for index in loop}
        waves, launches, args = [], [], list[int]()
        for index, wave in enumerate(plan.waves):
            waves.append((len(launches), len(launches) + len(wave), *loops.get(index, (-1, -1))))
            for launch in wave:
                launches.append((launch.code, launch.domain, len(args)))
                args += launch.args
        new = self._ffi.new
        tables = [
            new("lc_wave[]", waves),
            new("lc_launch[]", launches),
            new("int64_t[]", args),
            new("int64_t[]", plan.row_bytes),
        ]
        self._kept += tables
        kernels, constants = self._libraries["kernels"].lc_kernels(), self._ffi.from_buffer(self._constants)
        return new("lc_step *", (kernels, self._kept[0], constants, *tables, len(waves), len(plan.row_bytes)))

    def time_launches(self, step: str) -> np.ndarray:
        """From now on, each launch of a step adds its seconds to its entry of this array."""
        seconds = np.zeros(sum(map(len, self.plan.steps[step].waves)))
        self._kept.append(self._ffi.from_buffer("double[]", seconds))
        self._steps[step].seconds = self._kept[-1]
        return seconds

    def new_state(self) -> PagedState:
        return PagedState(self.pages)

    def run(self, step: str, segments: Sequence[Segment]) -> list[np.ndarray]:
        plan, ffi = self.plan.steps[step], self._ffi
        counts = [self._prepare(step, plan, segment) for segment in segments]
        totals = counts[0] if len(counts) == 1 else [sum(column) for column in zip(*counts, strict=True)]
        columns = zip(*(segment.args for segment in segments), strict=True)
        args = [np.concatenate(parts, axis=None) if len(parts) > 1 else parts[0] for parts in columns]
        results = [_result(plan, port.shape, port.dtype, totals) for port in plan.signature.results]
        unread = [ffi.NULL] * (len(plan.signature.params) - len(args))  # `decode` takes its position from the row
        io = ffi.new("char *[]", [*map(ffi.from_buffer, args), *unread, *map(ffi.from_buffer, results)])

        domains = len(totals)
        numbers = ffi.new(
            "int32_t[]", [n for row in counts for n in (*row, *row)]
        )  # each one's counts, then its starts
        table = ffi.new("lc_segment[]", len(segments))
        for index, (state, _, pos, _) in enumerate(segments):
            dense, pages = state.addresses  # type: ignore[attr-defined]
            own = numbers + 2 * domains * index
            table[index] = (
                ffi.cast("char *", dense),
                ffi.cast("char **", pages),
                own,
                own + domains,
                pos or 0,
                NO_ERROR,
            )

        runtime, pool = self._pool.library, self._pool.handle
        status = runtime.lc_run(pool, self._steps[step], table, len(segments), io)
        while status == PAUSED:
            status = runtime.lc_resume(pool)
        if status != DONE:
            needed = sum(rows * size for rows, size in zip(totals, plan.row_bytes, strict=True)) / 2**20
            message = f"the system refused the threads, or the {needed:,.0f} MiB, that this call needs"
            raise Error(message, "pass fewer rows, or lower `chunk` or `threads`")
        for segment in table:
            if segment.error != NO_ERROR:
                message, hint, origin = plan.checks[segment.error >> 32 & 0xFFFFF]
                raise failed_check(message, hint, (segment.error + 2**31) % 2**32 - 2**31).at(origin)
        return results

    def _prepare(self, step: str, plan: StepPlan, segment: Segment) -> list[int]:
        """Makes the state that a segment will write its own, and gives its rows in each domain."""
        state, args, pos, wanted = segment
        assert isinstance(state, PagedState)
        calls, rows = len(args[0]) if step == "decode" else 1, []
        if plan.counts:
            named = row_counts(plan.signature.params, args)
            for value, exact, check in plan.requirements:
                if (excess := evaluate(value, named)) < 0 or (exact and excess):
                    raise Error(*check)
            rows = [max(0, evaluate(count, named)) for count in plan.counts]
            if max(rows) > MAX_ROWS:
                raise Error(f"this call would make a tensor of {max(rows):,} rows", f"the limit is {MAX_ROWS:,}")
        if plan.writes_dense:
            state.own_dense()
        if plan.writes_pages:
            assert pos is not None
            state.own_positions(pos, len(args[0]))
        return [calls, wanted, calls, *rows]


def _result(plan: StepPlan, shape: Shape, dtype: str, totals: Sequence[int]) -> np.ndarray:
    if shape and not isinstance(shape[0], int):
        rows, shape = totals[len(totals) - len(plan.counts) + plan.counts.index(shape[0])], shape[1:]
    else:
        rows = totals[1]
    try:
        return np.empty((rows, *shape), NUMPY_TYPES[dtype])  # type: ignore[arg-type]
    except MemoryError:
        raise Error(f"there is no memory for {rows:,} rows of results", "pass fewer rows") from None
