"""A program's `draft` step, and the tensors that only it needs. Those can change no result of another step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from .constants import ingredients
from .graph import Port, StepGraph, Tensor, reachable

DRAFT_STEP = "draft"
DRAFT_FORM = "draft(token, pos, ahead)"


def is_draft(step: str, params: Sequence[Tensor | Port]) -> bool:
    """Without `ahead`, a step of that name is an ordinary one."""
    return step == DRAFT_STEP and len(params) == 3 and params[2].name.removeprefix("%") == "ahead"


def draft_only(graphs: Collection[StepGraph]) -> set[Tensor]:
    """The weights and state that `draft` needs, and that reach no other step's results or other state."""
    draft = next((graph for graph in graphs if is_draft(graph.name, graph.params)), None)
    if draft is None:
        return set()
    others = [graph for graph in graphs if graph is not draft]
    writes: dict[Tensor, list[Tensor]] = defaultdict(list)
    for op in (op for graph in others for op in graph.ops if op.writes):
        writes[op.output.storage].append(op.output)

    def declared_behind(roots: Iterable[Tensor]) -> set[Tensor]:
        behind = reachable(roots, lambda x: (*ingredients(x), *writes.get(x, ())))
        return {x for x in behind if x.op is None and x.role != "parameter"}

    drafted = declared_behind([*draft.outputs, *(op.output for op in draft.ops)])
    return drafted - declared_behind([*(x for graph in others for x in graph.outputs), *writes.keys() - drafted])
