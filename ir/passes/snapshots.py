"""Copies that let writes to state happen in place."""

from __future__ import annotations

from dataclasses import replace

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor, viewed
from ..job import Job
from .rewrite import builder_after, rewrite


def insert_copies(graph: StepGraph, job: Job) -> StepGraph:
    """Copies each output to the caller's buffer, and each version of state that is read after it is overwritten.

    A product that reads changing state reads a copy too, so that it can stay outside the state's scan.
    """
    graph = _copy_outputs(graph)
    position = {op: at for at, op in enumerate(graph.ops)}
    written = {op.output.storage for op in graph.ops if op.kind == "write"}
    snapshots: dict[Tensor, Tensor] = {}

    def changes(x: Tensor) -> bool:
        return any(base.storage in written for base in viewed(x))

    def rule(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor:
        inputs = tuple(snapshots.get(old, new) for old, new in zip(op.inputs, inputs, strict=True))
        if op.kind == "write" and position[graph.users[op.inputs[0]][-1]] > position[op]:
            job.matched(op.origin, f"`{op.output.storage.name}` is copied first: its old value is read later")
            snapshots[op.inputs[0]] = builder.add("copy", inputs[0])
        if op.kind == "product":
            inputs = tuple(builder.add("copy", x) if changes(x) else x for x in inputs)
        return builder.keep(op, inputs)

    return rewrite(graph, rule)


def _copy_outputs(graph: StepGraph) -> StepGraph:
    builder = builder_after(graph)
    outputs = []
    for x in graph.outputs:
        builder.origin = x.origin or builder.origin
        outputs.append(builder.add("copy", x))
    return replace(graph, ops=(*graph.ops, *builder.ops), outputs=tuple(outputs))
