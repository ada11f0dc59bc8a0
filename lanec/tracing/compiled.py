"""A finished trace, built for a target. Equal traces share one."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lanec.base.errors import Error, Notice
from lanec.base.keys import digest
from lanec.ir.graph import NUMPY_TYPES, StepGraph, fixed_sizes
from lanec.ir.job import Job
from lanec.ir.ops import Check
from lanec.ir.passes.long_sums import split_long_sums
from lanec.ir.pipeline import compile_steps
from lanec.ir.target import Target, find_target
from lanec.lanes.backends.base import Segment
from lanec.lanes.backends.optional import DirectCalls
from lanec.lanes.backends.planned import PlannedBackend
from lanec.lanes.loading import open_backend
from lanec.lanes.model.model import Model
from lanec.lanes.model.options import Options
from lanec.lang.lifter import Lifted
from lanec.lang.trace.array_types import converted, is_half, short_name
from lanec.lang.trace.recording import STEP, WIDE
from lanec.weights.checkpoint import Checkpoint

from .aliasing import safe_in_place
from .results import allocator

MOST_KEPT = 256  # builds in all, and signatures for each function
T = TypeVar("T")
LONGEST_SUM = 4096  # terms; a longer one would stray from NumPy's pairwise sum


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{short_name(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class TracedModel(Model):
    graph: StepGraph

    @cached_property
    def lifted(self) -> Lifted:
        return Lifted({STEP: self.graph}, {}, [], set(), {}, [])


class CompiledTrace:
    """`dtypes` are NumPy's for the graph's parameters and then its results. `held` are those that its kernels use."""

    def __init__(self, model: TracedModel, dtypes: Sequence[np.dtype]) -> None:
        self.model, self.backend = model, backend = open_backend(model)
        graph = model.graph
        self.from_disk, self.launches = False, len(graph.ops)
        if isinstance(backend, PlannedBackend):
            self.from_disk, self.launches = backend.build.reused, sum(map(len, backend.plan.steps[STEP].waves))
        self.direct = backend.on_buffers(STEP) if isinstance(backend, DirectCalls) else None
        ports, first = (*graph.params, *graph.outputs), len(graph.params)
        self.held = [
            dtypes[at] if at in graph.stored_as else np.dtype(NUMPY_TYPES[x.dtype]) for at, x in enumerate(ports)
        ]
        self.results = [ArrayType(fixed_sizes(x.shape), dtypes[at]) for at, x in enumerate(graph.outputs, first)]
        self.allocators = [allocator(x.shape, self.held[at]) for at, x in enumerate(self.results, first)]
        self.converts = self.held != list(dtypes)
        self._lock = threading.Lock()
        for notice in backend.notices:
            warnings.warn(notice, Notice, stacklevel=1)

    @cached_property
    def can_fail(self) -> bool:
        return any(isinstance(op, Check) for op in self.model.graph.all_ops())

    @cached_property
    def in_place(self) -> set[tuple[int, int]]:
        compiled = compile_steps(self.model.graphs, "f32", self.model.job())
        return safe_in_place(compiled.plan.steps[STEP], compiled.codes)

    def prepared(self, parameters: Sequence[Any]) -> list[Any]:
        """A device's arrays stay there if they have the kernels' types."""
        return [
            x if not isinstance(x, np.ndarray) and x.dtype == dtype else converted(np.asarray(x), dtype)
            for x, dtype in zip(parameters, self.held, strict=False)
        ]

    def run(self, args: Sequence[Any]) -> list[Any]:
        """Runs the trace on what `prepared` gave."""
        if self.direct:
            results = [allocate() for allocate in self.allocators]
            self.direct((*args, *results))
        else:
            with self._lock:
                results = [x[0, ...] for x in self.backend.run(STEP, [Segment(self.backend.new_state(), tuple(args))])]
        return self.finished(results)

    def finished(self, results: Sequence[Any]) -> list[Any]:
        pairs = zip(results, self.results, strict=False)
        return [x.astype(dtype, copy=False) if isinstance(x, np.ndarray) else x for x, (_, dtype) in pairs]


def capable_target(graph: StepGraph, target: Target, options: Options) -> Target:
    """The CPU takes a trace that needs 64 bits where the target has none."""
    used = (x for op in graph.all_ops() if op.output.role != "constant" for x in (*op.inputs, op.output))
    lacking = [x for x in (*used, *graph.outputs, *graph.params) if x.dtype in WIDE and x.dtype not in target.dtypes]
    if not lacking:
        return target
    message = f"NumPy computes this in 64 bits, which the `{target.name}` target lacks"
    hint = "keep to 32 bits, with `astype(np.float32)` or `astype(np.int32)`"
    if options.stream is not None or options.device_results:
        raise Error(message, hint, lacking[0].origin)
    warnings.warn(f"{lacking[0].origin}: {message}, so it all runs on the CPU; {hint}", Notice, stacklevel=1)
    return find_target("cpu")


def keep(entries: dict[object, T], key: object, entry: T) -> T:
    """Adds an entry, and forgets the oldest if there are too many."""
    entries[key] = entry
    for oldest in list(entries)[:-MOST_KEPT]:
        entries.pop(oldest, None)
    return entry


_kept: dict[object, CompiledTrace] = {}  # the most recently used last


def compiled_trace(
    graph: StepGraph, signature: str, dtypes: Sequence[np.dtype], target: Target, options: Options
) -> tuple[CompiledTrace, bool]:
    """The build, and whether it was cached in memory or on disk."""
    places = [op.origin.span for op in graph.all_ops() if isinstance(op, Check)]  # a failed check names its line
    identity = digest(signature, places)
    found = _kept.pop((identity, target, options), None)
    if not (compiled := found):
        halves = {at: short_name(dtype) for at, dtype in enumerate(dtypes) if is_half(dtype) and target.half_arrays}
        graph = replace(split_long_sums(graph, Job(target), LONGEST_SUM), stored_as=halves)
        model = TracedModel(Path("/trace"), {}, Checkpoint("a trace", None, identity=identity), target, options, graph)
        compiled = CompiledTrace(model, dtypes)
    return keep(_kept, (identity, target, options), compiled), bool(found) or compiled.from_disk
