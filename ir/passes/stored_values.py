"""Values that are both written to state and read again."""

from __future__ import annotations

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..job import Job
from ..ops import Map, Matvec, Reduce, View, Write
from .rewrite import rewrite

SMALLEST = 512  # elements; a smaller value costs little to hold twice


def read_from_state(graph: StepGraph, job: Job) -> StepGraph:
    """`new = …; y = new @ c; memory := new` becomes `memory := …; y = memory @ c`, so `new` needs no memory."""
    position = {op: at for at, op in enumerate(graph.ops)}
    early: dict[Tensor, Write] = {}  # the writes that move up, by their value
    for write in (op for op in graph.ops if isinstance(op, Write) and op.whole):
        old, value = write.target, write.value
        made, others = value.op, [op for op in graph.users[value] if op is not write]
        if not isinstance(made, Map) or value.role == "constant" or value.row_size < SMALLEST or not others:
            continue
        if len(others) > 1 or value in graph.outputs or not _is_reduced(others[0], graph):
            job.missed(write.origin, "this value is kept beside the state: more than one sum or matmul reads it")
        elif old.op or any(position[op] > position[made] for op in graph.users[old] if op is not write):
            job.missed(write.origin, "this value is kept beside the state, whose old contents are still needed")
        elif not any(op.writes for op in graph.users[write.output]):
            job.matched(write.origin, "this value is read back from the state")
            early[value] = write
    written: dict[Op, Tensor] = {}

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if write := early.get(old.output):
            written[write] = builder.keep(write, (write.target, builder.keep(op)))
            return written[write]
        return written.get(old)

    return rewrite(graph, rule) if early else graph


def _is_reduced(op: Op, graph: StepGraph) -> bool:
    """Whether `op` is a reduction, or leads only to one. A matmul with weights would drag a scan out to a loop."""
    while (isinstance(op, View) or op.label == "mul") and len(graph.users[op.output]) == 1:
        (op,) = graph.users[op.output]
    return isinstance(op, Matvec | Reduce)
