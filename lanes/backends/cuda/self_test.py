"""Runs each kernel of a build on the device, and holds what it gives against the interpreter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from lanec.base.errors import CacheOverflow
from lanec.codegen.abi import NO_ERROR
from lanec.codegen.arguments import Argument, launches_in
from lanec.codegen.cuda.matmul import Matmul
from lanec.codegen.cuda.program import Program
from lanec.ir.batching.positions import is_positioned
from lanec.ir.graph import NUMPY_TYPES, fixed_sizes
from lanec.ir.pipeline import Compiled

from ...model.model import Model
from ..base import Segment, State
from ..build import Build
from ..layout import Layout, put
from ..optional import RowSampling, Sampled
from .branches import SELECT, selection_fault
from .driver import Module
from .excerpt import POSITIONS, Excerpt, Site, Step
from .memory import StreamMemory
from .reference import FAILED, Recording, Reference, typical_size
from .runner import PlanRunner
from .sampler_trial import sampler_fault
from .stand_ins import Weights, argument, row_counts_near
from .streams import Stream
from .workspace import Workspace

# Rows for tensor cores and a second page; then for the kernels that take a few rows, and for those that take one.
TOKENS = (40, 2, 1, 1)
ROWS = (1, 2, 8, 40)  # the last call leaves the state that `decode` reads
FEW_ROWS, FEW_PROCESSORS = 16, 4
ROUNDED, PRECISE = 2.0**-9, 2.0**-12  # the error of a sum: where tensor cores round its operands, and elsewhere
TOLERANCE = 4  # times that
MOST_JITTERED = 32  # each run tips a close call with a chance of about 0.4


def find_fault(model: Model, build: Build, compiled: Compiled, module: Module) -> str:
    """What is wrong with the kernels in `module`; empty if nothing is."""
    return next(filter(None, _Trial(model, build, Excerpt(compiled, build.generated), module).faults()), "")


class _Trial(PlanRunner):
    def __init__(self, model: Model, build: Build, excerpt: Excerpt, module: Module) -> None:
        memory = StreamMemory(module.device, Stream(module.device))
        self._excerpt, precision = excerpt, model.options.precision
        all_f32 = {model.cache_format, *(matrix.format for matrix in build.matrices)} == {"f32"}
        self._precise = precision == "full" or (precision == "auto" and all_f32)
        self._weights = weights = Weights(memory, excerpt.matrices, [matrix.format for matrix in build.matrices])
        image = np.zeros(excerpt.plan.constant_bytes, np.uint8)
        for x, offset in excerpt.constants.items():
            put(image, offset, weights.constants[x])
        self._whole: Program = build.generated  # the sites' launches are its own
        self._guarded = any(launch.guard for launch in launches_in(build.plan.steps.values()))
        build = build._replace(plan=excerpt.plan, generated=excerpt.program)
        super().__init__(model, build, module, memory, weights.addresses, memory.holding(image, "the constants"))
        self._room, self._random = min(model.options.context, POSITIONS - 1), np.random.default_rng(0)
        # A short context takes from the prefill, so that the decodes remain.
        sizes = (min(size, self._room - sum(TOKENS[at + 1 :])) for at, size in enumerate(TOKENS))
        self._tokens = [size for size in sizes if size > 0]
        self._launched: set[str] = set()

    def faults(self) -> Iterator[str]:
        """Each batch's fault, or an empty string. Steps that take tokens come last: others prepare their state."""
        if self._guarded:
            yield selection_fault(self._module.kernel(SELECT), self._memory, self._binding.aborted)
        shared = self.new_state()
        for name, x in self._excerpt.state.items():
            if x.initial or x.sources:
                with suppress(CacheOverflow):  # these are not the values that the lane will have
                    shared.write(name, self._weights.constants[x])
        for step in sorted(self.plan.steps, key=self._is_positioned):
            state = shared.fork() if self._is_positioned(step) else shared
            calls = []  # each with the state before it
            for segment, counts in self._decodes(state) if step == "decode" else self._calls(step, state):
                calls.append((segment._replace(state=state.fork()), counts))
                recording = self._record(step, segment, counts)
                yield _disagreement(self._excerpt.steps[step], self._weights, recording)
            if step == "decode":
                yield self._sampling_fault(calls[-1][0], recording)
            if calls:
                yield from self._variant_faults(step, *max(calls, key=lambda call: _rows(step, *call)))

    def _is_positioned(self, step: str) -> bool:
        return is_positioned(self._excerpt.steps[step].graph)

    def _variant_faults(self, step: str, segment: Segment, counts: dict[str, int]) -> Iterator[str]:
        """The same call through each tensor-core kernel that has not run, since other sizes of batch take those."""
        for program in self._excerpt.program.variants():
            kernels = (program.entry(launch).kernel for launch in launches_in([self.plan.steps[step]]))
            if any(isinstance(x, Matmul) and x.tiled.multiplies[0].name not in self._launched for x in kernels):
                recording = self._record(step, segment._replace(state=segment.state.fork()), counts, program)
                yield _disagreement(self._excerpt.steps[step], self._weights, recording)

    def _decodes(self, state: State) -> Iterator[tuple[Segment, dict[str, int]]]:
        graph, port, pos = self._excerpt.steps["decode"].graph, self.signatures["decode"].params[0], 0
        for count in self._tokens:
            tokens = argument(graph, port._replace(shape=(count,)), {}, self._random)
            yield Segment(state, (tokens,), pos, count), {}
            pos += count

    def _calls(self, step: str, state: State) -> Iterator[tuple[Segment, dict[str, int]]]:
        graph, plan, pos = self._excerpt.steps[step].graph, self.plan.steps[step], 0
        positioned = self._is_positioned(step)
        for near in self._tokens if positioned else ROWS if plan.counts else (1, 1):
            if (counts := row_counts_near(plan, near)) is None:
                return
            args = tuple(argument(graph, port, counts, self._random) for port in plan.signature.params)
            if not positioned:
                yield Segment(state, args), counts
            elif pos + args[0].size <= self._room:
                yield Segment(state, (args[0], np.array(pos, np.int32), *args[2:]), pos), counts
                pos += args[0].size

    def _record(self, step: str, segment: Segment, counts: dict[str, int], variant: Program | None = None) -> Recording:
        state, args, pos, _ = segment
        excerpt, calls = self._excerpt.steps[step], [args]
        if step == "decode":
            calls = [(np.asarray(token), np.array(at, np.int32)) for at, token in enumerate(args[0], pos or 0)]
        touched = {x for site in excerpt.sites for x in site.tensors("state", "page")}
        before = {x.name: state.read(x.name) for x in touched}
        # Attention has a kernel for more queries than the device has room for, so the device is made to seem small.
        many = _rows(step, segment, counts) > FEW_ROWS and not variant
        processors = min(self.device.multiprocessors, FEW_PROCESSORS) if many else self.device.multiprocessors
        self._workspace = Workspace(
            self._memory, self._binding._replace(processors=processors, program=variant or self._excerpt.program)
        )
        ready, batch = self._upload(step, [segment])
        ready.launch(self.stream)

        data, values = self._memory.read(ready.work.part(0, ready.layout.size)), {}
        for x, (buffer, number) in excerpt.places.items():
            count, dtype = batch.rows[buffer.domain], np.dtype(NUMPY_TYPES[x.dtype])
            start = ready.layout.offset(Argument(buffer.space, buffer.domain), number)
            lines = data[start:][: count * buffer.stride * dtype.itemsize].view(dtype).reshape(count, buffer.stride)
            rows = lines[:, : x.row_size].reshape(count, *fixed_sizes(x.shape))
            values[x] = rows[None] if buffer.domain else rows
        values |= {x: state.read(x.name) for site in excerpt.sites for x in site.kernel.writes if x in touched}
        values[FAILED] = np.array(data[ready.layout.errors :][:8].view(np.uint64)[0] != NO_ERROR)
        names = {launch.kernel.name for wave in ready.waves for launch in wave}
        self._launched |= names
        tiled = any("tiled" in name for name in names)
        precision = ROUNDED if tiled and not self._precise else PRECISE
        streaming = () if variant else excerpt.sites
        by_levels = {op for x in streaming if self._takes_levels(x, ready.layout, processors) for op in x.ops()}
        return Recording(step, calls, counts, before, values, precision, by_levels)

    def _takes_levels(self, site: Site, layout: Layout, processors: int) -> bool:
        kernel = self._whole.entry(site.launch).kernel
        if not isinstance(kernel, Matmul) or not kernel.streamed.levels:
            return False
        _, rows = layout.rows(site.launch.domain, 0)
        return kernel.launches(rows, processors, False)[-1][-1].function in kernel.streamed.functions

    def _sampling_fault(self, segment: Segment, recording: Recording) -> str:
        """The sampler alone. Then behind the same step again, where it must find that step's logits."""
        if not self.burst:
            return ""
        if fault := sampler_fault(self._sampler, self._memory):
            return fault
        logits = recording.values.get(self._excerpt.steps["decode"].graph.outputs[0])
        if logits is None or recording.values[FAILED] or not np.isfinite(logits).all():
            return ""
        (first,) = self.sample("decode", [segment._replace(state=segment.state.fork())], [RowSampling()])
        assert isinstance(first, Sampled)
        least = logits.max() - PRECISE * typical_size(logits)
        if not 0 <= first.token < logits.size or logits.flat[first.token] < least:
            return f"the sampler chose token {first.token}, which is not the likeliest"
        return ""


def _rows(step: str, segment: Segment, counts: dict[str, int]) -> int:
    return max([len(segment.args[0]) if step == "decode" else 1, *counts.values()])


def _disagreement(step: Step, weights: Weights, recording: Recording) -> str:
    """A value is right if it is near the interpreter's, or near what that gives when its sums are jittered.

    The second covers what rounding can change by much: a close call in `top_k`, or the logarithm of nearly zero.
    """
    writers = {x: site.launch for site in step.sites for x in site.kernel.writes if x in recording.values}
    expected, noise = Reference(step, weights, recording, [*writers, FAILED]).run(), np.random.default_rng(0)
    for x in filter(expected.__contains__, [*writers, FAILED]):
        bounds = _Bounds(recording.values[x], expected[x], recording.precision, x.part == "levels")
        if not bounds.outside.size:
            continue
        reference = Reference(step, weights, recording, [x])
        if any(bounds.widened_by(reference.run(noise)[x]) for _ in range(MOST_JITTERED)):
            continue
        if x is FAILED:
            return f"a check in `{recording.step}` {'passed' if expected[x] else 'failed'}, but not in the interpreter"
        ours, theirs = (np.ravel(values[x])[bounds.outside[0]] for values in (recording.values, expected))
        launch, count = writers[x], f"{len(bounds.outside):,} of {expected[x].size:,} values"
        return f"the kernel for {launch.origin} ({launch.label}) got {count} wrong: {ours:.4g}, not {theirs:.4g}"
    return ""


class _Bounds:
    """The elements of a tensor that lie outside what the interpreter has given so far. Its NaN allows anything."""

    def __init__(self, actual: np.ndarray, expected: np.ndarray, precision: float, levels: bool) -> None:
        self.outside = np.flatnonzero(actual != expected)
        self._actual = np.ravel(actual)[self.outside].astype(np.float64)
        self._low = self._high = np.ravel(expected)[self.outside].astype(np.float64)
        self._slack = np.full(len(self.outside), float(levels))  # those of a quantised cache may round either way
        if expected.dtype.kind == "f":
            sizes = np.abs(np.nan_to_num(self._low, posinf=0, neginf=0)) + typical_size(expected)
            self._slack = TOLERANCE * precision * sizes
        self.widened_by(expected)

    def widened_by(self, expected: np.ndarray) -> bool:
        """Whether all are inside now."""
        values = np.ravel(expected)[self.outside]
        low, high = np.minimum(self._low, values), np.maximum(self._high, values)
        with np.errstate(all="ignore"):
            slack = self._slack + np.nan_to_num(high - low)  # a few runs do not reach the ends of what can happen
            left = ~(np.isnan(low) | ((low - slack <= self._actual) & (self._actual <= high + slack)))
        self.outside, self._actual, self._slack = self.outside[left], self._actual[left], self._slack[left]
        self._low, self._high = low[left], high[left]
        return not left.any()
