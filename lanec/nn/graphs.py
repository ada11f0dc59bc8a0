"""From lifted graphs to the batched graphs that a module is made from."""

from __future__ import annotations

from collections.abc import Mapping

from lanec.ir.batching.graph import BatchedGraph
from lanec.ir.graph import StepGraph
from lanec.ir.job import Job
from lanec.ir.pipeline import PIPELINE, Program
from lanec.ir.target import Target

# These arrange weights and sums for lanec's own kernels. A weight that is trained must stay whole, and unfolded.
SKIPPED = ("split_products", "long_sums", "stored_values", "fold", "target")
LAST = "rows"


def batched_steps(graphs: Mapping[str, StepGraph]) -> Mapping[str, BatchedGraph]:
    program, job = Program(graphs), Job(Target("torch", backend=""))
    for name, run, _ in PIPELINE:
        if name not in SKIPPED:
            program = run(program, job)
        if name == LAST:
            break
    return program.steps
