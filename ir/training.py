"""From lifted graphs to the batched graphs that a PyTorch module is made from."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from .batching.graph import BatchedGraph, Region
from .batching.positions import BATCHED_STEP, POSITIONED_STEPS
from .batching.state import analyse_state
from .graph import StepGraph, Tensor
from .job import Job
from .pipeline import PIPELINE, Pass, Program
from .recurrences.loops import with_wide_readers
from .recurrences.ops import OverTime
from .recurrences.pieces import split_state
from .recurrences.rewriting import Recurrences
from .target import Target

# These arrange weights and sums for lanec's own kernels. A weight that is trained must stay whole, and unfolded.
SKIPPED = ("split_products", "long_sums", "stored_values", "fold", "target")
IN_ORDER = "it is a cache whose rows must be written in order"


class Training(NamedTuple):
    steps: Mapping[str, BatchedGraph]
    as_written: Collection[StepGraph]  # the steps while they still write all of their state
    derived: Mapping[Tensor, str]  # the recurrent state that needs no loop, with the form that it takes
    loops: Mapping[Tensor, str]  # the state that loops carry, with the reason


def for_training(graphs: Mapping[str, StepGraph], chunked: bool = True) -> Training:
    """Without `chunked`, all recurrent state stays in loops."""
    job, names = Job(Target("torch", backend="")), [each.name for each in PIPELINE]
    copies, rows = names.index("copies"), names.index("rows")

    def run(passes: Iterable[Pass], program: Program) -> Program:
        for each in passes:
            program = program if each.name in SKIPPED else each.run(program, job)
        return program

    def batched(program: Program) -> Mapping[str, BatchedGraph]:
        program = run(PIPELINE[copies:rows], program).map(with_wide_readers)
        return run([PIPELINE[rows]], program).steps

    program = run(PIPELINE[:copies], Program(graphs))
    if BATCHED_STEP not in graphs or not chunked:
        return Training(batched(program), program.steps.values(), {}, {})
    others = (graph for name, graph in graphs.items() if name not in POSITIONED_STEPS)
    started = {op.output.storage for graph in others for op in graph.ops if op.writes}
    started.update(x for x in graphs[BATCHED_STEP].declared if x.initial or x.sources)
    decode = split_state(program.steps[BATCHED_STEP], started)
    uses = analyse_state({**program.steps, BATCHED_STEP: decode}.values(), program.kv_caches, program.written_once)
    recurrences = Recurrences(decode, [x for x in uses if uses[x].kind == "recurrent"], started)
    while True:
        steps = batched(replace(program, steps={**program.steps, BATCHED_STEP: recurrences.rewritten()}))
        regions = [node for node in steps[BATCHED_STEP].nodes if isinstance(node, Region)]
        looped = (op for region in regions for op in region.body if isinstance(op, OverTime))
        if not (entangled := set(map(recurrences.owner, looped))):
            forms = {x: each.form for x, each in recurrences.derived.items()}
            loops = {x: recurrences.loops.get(x, IN_ORDER) for region in regions for x in region.carried}
            return Training(steps, program.steps.values(), forms, loops)
        recurrences.give_up(entangled)
