"""The `numpy` target: the interpreter, on the graphs as they were lifted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np

from lanec.ir.builder import Builder
from lanec.ir.constants import stored_behind
from lanec.ir.drafts import draft_only
from lanec.ir.formats import PartNames
from lanec.ir.graph import NUMPY_TYPES, Op, StepGraph, Tensor, fixed_sizes
from lanec.ir.interpreter import Constants, interpret
from lanec.ir.kernels.storage import element_size
from lanec.ir.ops import Matmul
from lanec.ir.passes.caches import choose_cache_storage, narrow_caches
from lanec.ir.passes.matmuls import select_matmuls
from lanec.ir.passes.rewrite import rewrite
from lanec.ir.plan import Signature
from lanec.weights.recipes import recipe_for

from ..model.model import Model
from .base import Backend, Segment, State
from .quantised_state import declared_names, read_maybe_quantised, write_maybe_quantised


class InterpretedState(State):
    """Arrays that are replaced, never changed."""

    def __init__(self, arrays: dict[str, np.ndarray], quantised: PartNames) -> None:
        self.arrays, self._quantised = arrays, quantised

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def fork(self) -> Self:
        other = type(self)(dict(self.arrays), self._quantised)
        other.floor = self.floor
        return other

    def read(self, name: str) -> np.ndarray:
        return read_maybe_quantised(name, self._quantised, lambda part: np.array(self.arrays[part]))

    def write(self, name: str, values: np.ndarray) -> None:
        def fill(part: str, rows: np.ndarray) -> None:
            self.arrays[part] = np.array(self.arrays[part])
            self.arrays[part][tuple(map(slice, rows.shape))] = rows

        write_maybe_quantised(name, values, self._quantised, fill)

    def truncate(self, pos: int) -> None:
        """Nothing is paged."""


class InterpretedBackend(Backend):
    """the NumPy interpreter"""

    def __init__(self, model: Model) -> None:
        job = model.job()
        caches = choose_cache_storage(model.graphs.values(), model.cache_format, job)
        self._graphs = {step: narrow_caches(graph, caches) for step, graph in model.graphs.items()}
        self._quantised = caches.parts
        self.constants = Constants(lambda x: model.sources[x].values())
        notices = [source.notice for source in model.sources.values() if source.notice and not source.transposed]
        if model.options.quant:
            for step, graph in self._graphs.items():
                self._graphs[step] = self._quantise(select_matmuls(graph, job), model, notices)
        for graph in self._graphs.values():
            model.target.check(graph)
            for x in stored_behind(x for op in graph.ops for x in op.inputs if x.op is None):
                self.constants[x]  # read now, since the weights may move or change while the lane lives
        state = {x.name: x for graph in self._graphs.values() for x in graph.of_role("state")}
        self._start = {name: self.constants[x] for name, x in state.items()}
        self.signatures = {
            step: Signature.of(graph, model.captured.get(step, ())) for step, graph in self._graphs.items()
        }
        self.files, self.variables = model.lifted.sources, model.lifted.variables
        self.state_names = declared_names(state, caches.parts)
        drafted = {x.name for x in draft_only(model.graphs.values())}
        self.draft_state = [name for name in self.state_names if name in drafted]
        self.half_caches = sorted(x.name for x in caches.halves if x.name in state)
        self.notices = list(dict.fromkeys([*model.notices(job), *notices]))
        self.written = {step: "any" if any(op.writes for op in g.ops) else "none" for step, g in self._graphs.items()}
        self.snapshot_bytes = sum(element_size(x.dtype) * x.row_size for x in state.values())

    def _quantise(self, graph: StepGraph, model: Model, notices: list[str]) -> StepGraph:
        """Matmuls see their weights as rounded to the format. Their inputs stay f32."""

        def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
            if not isinstance(op, Matmul):
                return None
            recipe = recipe_for(op.matrix, model.sources, model.options.quant, model.target.formats)
            notices.extend(recipe.notices)
            return builder.keep(op, (self.constants.stand_in(op.matrix, recipe.values()), op.vector, *op.ids))

        return rewrite(graph, rule)

    def new_state(self) -> InterpretedState:
        return InterpretedState(dict(self._start), self._quantised)

    def evaluate(self, graph: StepGraph, args: Sequence[np.ndarray], state: dict[str, np.ndarray]) -> list[np.ndarray]:
        """One call of a step. A target that runs whole graphs in its own way overrides only this."""
        return interpret(graph, args, self.constants, state)

    def run(self, step: str, segments: Sequence[Segment]) -> list[np.ndarray]:
        graph, calls = self._graphs[step], []
        for state, args, pos, logits_rows in segments:
            assert isinstance(state, InterpretedState)
            self.check_abort()
            if step != "decode":
                calls.append(self.evaluate(graph, args, state.arrays))
                continue
            assert pos is not None
            for index, token in enumerate(args[0]):
                self.check_abort()
                results = self.evaluate(graph, (token, np.asarray(pos + index)), state.arrays)
                calls += [results] * (index >= len(args[0]) - logits_rows)
        if not calls:
            return [np.empty((0, *fixed_sizes(x.shape)), NUMPY_TYPES[x.dtype]) for x in graph.outputs]
        joins = (np.stack if x.rows is None else np.concatenate for x in graph.outputs)
        return [join(parts) for join, parts in zip(joins, zip(*calls, strict=True), strict=True)]
