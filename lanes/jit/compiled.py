"""A finished trace, built for a target. Equal traces share one."""

from __future__ import annotations

import threading
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lanec.ir.errors import Notice
from lanec.ir.graph import StepGraph
from lanec.ir.job import Job
from lanec.ir.passes.long_sums import split_long_sums
from lanec.ir.pipeline import compile_steps
from lanec.ir.target import Target
from lanec.lang.lifter import Lifted
from lanec.lang.recording import STEP
from lanec.lang.traced import computed_as, converted, numpy_type

from ..backends.base import Segment, backend_class
from ..backends.planned import PlannedBackend
from ..model import Model
from ..options import Options
from ..weights.checkpoint import Checkpoint
from .aliasing import safe_in_place
from .results import allocator

MOST_KEPT = 256
LONGEST_SUM = 4096  # terms; a longer one would stray from NumPy's pairwise sum


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    name: str  # a key of `ARRAY_TYPES`


@dataclass(frozen=True, eq=False)
class TracedModel(Model):
    graph: StepGraph

    @cached_property
    def lifted(self) -> Lifted:
        return Lifted({STEP: self.graph}, {}, [], set())


class CompiledTrace:
    def __init__(self, model: TracedModel, inputs: Sequence[ArrayType], results: Sequence[ArrayType]) -> None:
        self.model, self.inputs, self.results = model, inputs, results
        self.backend = backend = backend_class(model.target)(model)
        self.from_disk, self.launches = False, len(model.graph.ops)
        if isinstance(backend, PlannedBackend):
            self.from_disk, self.launches = backend.build.reused, sum(map(len, backend.plan.steps[STEP].waves))
        self.direct = backend.on_buffers(STEP)
        self.allocators = [allocator(shape, numpy_type(name)) for shape, name in results]
        self._lock = threading.Lock()
        for notice in backend.notices:
            warnings.warn(notice, Notice, stacklevel=1)

    @cached_property
    def can_fail(self) -> bool:
        return any(op.kind == "check" or op.attrs.get("score") for op in self.model.graph.ops)

    @cached_property
    def in_place(self) -> set[tuple[int, int]]:
        compiled = compile_steps(self.model.graphs, "f32", self.model.job())
        return safe_in_place(compiled.plan.steps[STEP], compiled.codes)

    def run(self, args: Sequence[Any]) -> list[Any]:
        """On arrays of the inputs' types, or on the device's own."""
        if self.direct:
            results = [allocate() for allocate in self.allocators]
            self.direct((*args, *results))
            return results
        wide = tuple(_retyped(x, computed_as(name)) for x, (_, name) in zip(args, self.inputs, strict=True))
        with self._lock:
            results = self.backend.run(STEP, [Segment(self.backend.new_state(), wide)])
        return [_retyped(x[0, ...], name) for x, (_, name) in zip(results, self.results, strict=True)]


def _retyped(array: Any, name: str) -> Any:
    return converted(array, name) if isinstance(array, np.ndarray) else array


_kept: OrderedDict[object, CompiledTrace] = OrderedDict()  # the most recently used last


def compiled_trace(
    graph: StepGraph, signature: str, types: Sequence[ArrayType], target: Target, options: Options
) -> tuple[CompiledTrace, bool]:
    """It, and whether it was found in memory or on disk. `types` has the inputs', then the results'."""
    places = [op.origin.span for op in graph.ops if op.kind == "check"]  # a failed check names its own line
    identity = repr((signature, places))
    found = _kept.pop((identity, target, options), None)
    if not (compiled := found):
        halves = {place: name for place, (_, name) in enumerate(types) if name != computed_as(name)}
        graph = split_long_sums(graph, Job(target), LONGEST_SUM)
        graph = replace(graph, stored_as=halves if target.half_arrays else {})
        model = TracedModel(Path("/trace"), {}, Checkpoint("a trace", None, identity=identity), target, options, graph)
        compiled = CompiledTrace(model, types[: len(graph.params)], types[len(graph.params) :])
    _kept[identity, target, options] = compiled
    while len(_kept) > MOST_KEPT:
        _kept.popitem(last=False)
    return compiled, bool(found) or compiled.from_disk
