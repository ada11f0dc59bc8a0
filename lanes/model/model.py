"""A program, its weights and its options: all that a back end is built from. Each part is made on first use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.base.checks import one_of
from lanec.base.errors import Error
from lanec.ir.constants import stored_behind
from lanec.ir.drafts import draft_only
from lanec.ir.graph import StepGraph, Tensor
from lanec.ir.job import Job
from lanec.ir.target import Target
from lanec.lang.sources import ProgramSource
from lanec.weights.checkpoint import Checkpoint, Source
from lanec.weights.coded import by_groups
from lanec.weights.draft_weights import DRAFT_PREFIX
from lanec.weights.quantisation_config import settings_in
from lanec.weights.text_files import bundled

from .accounting import BundledModel, bundled_model, some_of
from .draft import Draft, drafts_unasked, lift_with_draft
from .intermediates import editable, matching
from .options import Options
from .pooled_decoder import HEADLESS, with_pooling

if TYPE_CHECKING:
    from lanec.lang.lifter import Lifted, NewRunner


@dataclass(frozen=True, eq=False)
class Model:
    program: ProgramSource
    config: Mapping[str, Any]
    checkpoint: Checkpoint
    target: Target
    options: Options
    draft: Draft = field(default=False, kw_only=True)

    @cached_property
    def bundled(self) -> BundledModel | None:
        return bundled_model(self.program, self.config)

    @cached_property
    def lifted(self) -> Lifted:
        if self.bundled:
            self.bundled.check_config(self.options.context)
            for reason in self.checkpoint.unsupported:
                raise self.bundled.refuse(reason)
        unasked = self._unasked_draft
        return self._lift() if unasked is None or isinstance(unasked, str) else unasked

    def _lift(self, *new_runner: NewRunner) -> Lifted:
        from lanec.lang.lifter import lift

        if self.draft is True or isinstance(self.draft, Mapping):
            return lift_with_draft(self.program, self.config, self.options.context, self.draft, *new_runner)
        lifted = lift(self.program, self.config, self.options.context, *new_runner)
        return with_pooling(lifted, self.config, self.options.context, self.bundled is not None)

    @cached_property
    def _unasked_draft(self) -> Lifted | str | None:
        """The program with its draft, or why that does not fit. A user's own `block` may not bear one more call."""
        if self.draft is not None or not self.bundled or not self.bundled.has_draft(self.checkpoint.tensors):
            return None
        if not drafts_unasked(self.target, self.options, self.config):
            return None
        try:
            lifted = lift_with_draft(self.program, self.config, self.options.context, True)
            self.checkpoint.bind(_weights_in(lifted.graphs), self.config, ties=False)
        except Error as error:
            return error.diagnostic.message
        return lifted

    def is_draft_weight(self, name: str) -> bool:
        """Whether a tensor of `checkpoint` comes from the draft's own."""
        return isinstance(self.draft, Mapping) and name.startswith(DRAFT_PREFIX)

    @cached_property
    def captured(self) -> dict[str, tuple[str, ...]]:
        """For each step, the names of the intermediates that were asked for."""
        return matching(self.lifted.graphs, self.options.capture)

    @cached_property
    def graphs(self) -> dict[str, StepGraph]:
        """The steps to compile. Where a matrix is stored in act-order, they reorder its inputs."""
        if not self._reordered:
            return self._declared_graphs
        from lanec.ir.passes.column_order import Reordered, with_column_orders

        orders = {x: Reordered(matrix, order) for x, (matrix, _, order) in self._reordered.items()}
        return {step: with_column_orders(graph, orders) for step, graph in self._declared_graphs.items()}

    @cached_property
    def _reordered(self) -> dict[Tensor, tuple[Tensor, Source, np.ndarray]]:
        sources = self.declared_sources if settings_in(self.config) else {}
        return {
            x: (replace(x, name=f"{x.name}:by_groups", sources=(f"{x.sources[0]}:by_groups",)), *found)
            for x, source in sources.items()
            if x.role == "constant" and (found := by_groups(source))
        }

    @cached_property
    def _declared_graphs(self) -> dict[str, StepGraph]:
        """The steps, each with its captured intermediates after its own outputs, and with any edits and LoRA."""
        if not self.lifted.graphs:
            raise Error(f"`{self.program}` has no step", "add one, such as `step decode(token, pos) { … }`")
        graphs = self.lifted.graphs
        if self.options.edit:
            graphs = editable(graphs, self.options.edit, self.options.edit_positions, self._lift)
        graphs = {
            step: replace(g, outputs=(*g.outputs, *(g.bindings[name] for name in self.captured.get(step, ()))))
            for step, g in graphs.items()
        }
        if not self.options.lora_rank:
            return graphs
        from lanec.ir.passes.lora import with_lora

        return with_lora(graphs, self.options.lora_rank, self.checkpoint.regroupings)

    @cached_property
    def sources(self) -> dict[Tensor, Source]:
        """The weights behind every tensor that `graphs` read."""
        if not self._reordered:
            return self.declared_sources
        known = self.declared_sources | {matrix: source for matrix, source, _ in self._reordered.values()}
        return {x: known[x] for x in _weights_in(self.graphs)}

    @cached_property
    def declared_sources(self) -> dict[Tensor, Source]:
        """The weights behind every declared tensor that the program reads."""
        declared, checkpoint = _weights_in(self._declared_graphs), self.checkpoint
        bound = checkpoint.bind(declared, self.config, ties=not self.bundled)  # a bundled program says what it ties
        if self.bundled:
            unread = (name for name in checkpoint.unused(bound.values()) if not self.is_draft_weight(name))
            self.bundled.check_unread(unread, checkpoint.label, checkpoint.config)
        return bound

    @cached_property
    def main_sources(self) -> list[Source]:
        """Without those that only a draft needs."""
        drafted = draft_only(self.graphs.values())
        return [source for x, source in self.sources.items() if x not in drafted]

    @cached_property
    def matrix_formats(self) -> set[str]:
        matrices = (source.transposed or source for source in self.main_sources if len(source.shape) > 1)
        return {self.options.quant} if self.options.quant else {source.format for source in matrices}

    @cached_property
    def cache_format(self) -> str:
        chosen = self.options.cache or ("f32" if self.matrix_formats <= {"f32", "i32", "i64"} else "f16")
        return one_of("cache", chosen, sorted(self.target.cache_formats))

    def job(self) -> Job:
        return Job(self.target, frozenset(self.options.without), self.options.precision)

    def notices(self, job: Job) -> list[str]:
        """What a user should know once `job` has run: unread weights, and slow paths."""
        from lanec.lang.usage import idle_redefinitions

        notices = [f"{note.origin}: {note.text}" for note in job.notes if note.outcome == "slow"]
        if isinstance(self._unasked_draft, str):
            notices.append(f"the checkpoint's draft is not used: {self._unasked_draft}")
        notices += idle_redefinitions(self.lifted.unused)
        names = bundled("names.json")
        spare = [*names["heads"], *names["other_heads"]] if self.lifted.variables.get(HEADLESS) else ()
        if unused := [name for name in self.checkpoint.unused(self.sources.values()) if name not in spare]:
            notices.append(f"the program never reads these weights: {some_of(unused)}")
        notices += [f"{reason}, which the program is not told" for reason in self.checkpoint.unsupported]
        return list(dict.fromkeys(notices))


def _weights_in(steps: Mapping[str, StepGraph]) -> list[Tensor]:
    graphs = steps.values()
    read = dict.fromkeys(x for graph in graphs for op in graph.ops for x in op.inputs if x.op is None)
    others = (x for graph in graphs for x in (*graph.outputs, *graph.of_role("state")))
    return list(stored_behind(dict.fromkeys([*read, *others])))
