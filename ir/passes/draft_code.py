"""`decode` may call a draft's whole layer just to fill its KV cache. This drops the rest of that layer."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import replace

from ..drafts import DRAFT_STEP, draft_only
from ..graph import Op, StepGraph, Tensor, reachable
from ..ops import Check
from .dead import drop_unread


def without_idle_draft_code(graphs: Mapping[str, StepGraph]) -> dict[str, StepGraph]:
    drafted = draft_only(graphs.values())
    return {name: x if name == DRAFT_STEP or not drafted else _trimmed(x, drafted) for name, x in graphs.items()}


def _trimmed(graph: StepGraph, drafted: Set[Tensor]) -> StepGraph:
    """Dead code elimination alone would keep a router and the attention before it, to check the experts' ids."""
    derived = set(drafted)
    for op in graph.ops:
        if not derived.isdisjoint(op.inputs):
            derived.add(op.output)
    roots = [*graph.outputs, *(op.output for op in graph.ops if op.writes)]
    live = set(reachable(roots, lambda x: x.op.inputs if x.op else ()))

    def checks_dead_index(op: Op) -> bool:
        return isinstance(op, Check) and op.x in derived and op.x not in live and len(graph.users[op.x]) > 1

    checked = replace(graph, ops=tuple(op for op in graph.ops if not checks_dead_index(op)))
    return drop_unread(checked, lambda op: op.output in derived)
