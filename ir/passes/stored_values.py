"""Values that are both written to state and read again."""

from __future__ import annotations

from ..builder import Builder
from ..graph import VIEWS, Op, StepGraph, Tensor, is_whole_write
from ..job import Job
from .rewrite import rewrite

SMALLEST = 512  # elements; a smaller value costs little to hold twice


def read_from_state(graph: StepGraph, job: Job) -> StepGraph:
    """`new = …; y = new @ c; memory := new` becomes `memory := …; y = memory @ c`, so `new` needs no memory."""
    position = {op: at for at, op in enumerate(graph.ops)}
    early: dict[Tensor, Op] = {}  # the writes that move up, by their value
    for write in filter(is_whole_write, graph.ops):
        old, value = write.inputs
        made, others = value.op, [op for op in graph.users[value] if op is not write]
        if made is None or made.kind != "map" or value.role == "constant" or value.row_size < SMALLEST or not others:
            continue
        if len(others) > 1 or value in graph.outputs or not _is_folded(others[0], graph):
            job.missed(write.origin, "this value is kept beside the state: more than one sum or product reads it")
        elif old.op or any(position[op] > position[made] for op in graph.users[old] if op is not write):
            job.missed(write.origin, "this value is kept beside the state, whose old contents are still needed")
        elif all(op.kind != "write" for op in graph.users[write.output]):
            job.matched(write.origin, "this value is read back from the state")
            early[value] = write
    written: dict[Op, Tensor] = {}

    def rule(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if write := early.get(op.output):
            written[write] = builder.keep(write, (write.inputs[0], builder.keep(op, inputs)))
            return written[write]
        return written.get(op)

    return rewrite(graph, rule) if early else graph


def _is_folded(op: Op, graph: StepGraph) -> bool:
    """Whether `op` is a sum, or leads only to one. A product with weights would drag a scan out to a loop."""
    while (op.kind in VIEWS or op.label == "mul") and len(graph.users[op.output]) == 1:
        (op,) = graph.users[op.output]
    return op.kind in ("matvec", "reduce")
