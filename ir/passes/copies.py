"""Copies that let writes to state happen in place."""

from __future__ import annotations

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..job import Job
from ..ops import Copy, Write
from .rewrite import rewrite, with_outputs_copied


def insert_copies(graph: StepGraph, job: Job) -> StepGraph:
    """Copies each output to the caller's buffer, and each version of state that is read after it is overwritten."""
    graph = with_outputs_copied(graph, graph.outputs)
    position = {op: at for at, op in enumerate(graph.ops)}
    snapshots: dict[Tensor, Tensor] = {}

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if not snapshots and not old.writes:
            return None
        inputs = tuple(snapshots.get(x, new) for x, new in zip(old.inputs, op.inputs, strict=True))
        if isinstance(old, Write) and position[graph.users[old.target][-1]] > position[old]:
            job.matched(op.origin, f"`{op.output.storage.name}` is copied first: its old value is read later")
            snapshots[old.target] = builder.add(Copy(inputs[0]))
        return builder.keep(op, inputs)

    return rewrite(graph, rule)
