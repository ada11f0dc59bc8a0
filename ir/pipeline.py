"""From lifted graphs to a plan: every pass, in order."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from lanec.base.collector import collector_paused

from .batching.appends import to_batched
from .batching.graph import BatchedGraph
from .batching.inlining import inline_values
from .batching.readers import detach_readers
from .batching.rows import batch_rows
from .batching.state import analyse_state
from .batching.verify import batching_faults
from .graph import StepGraph, Tensor
from .job import Job
from .kernels.code import Code
from .kernels.dead_rows import skip_dead_rows
from .kernels.forms import InWaves, KernelGraph, WithCode, WithMemory, in_waves, with_code, with_memory
from .kernels.fusion import fuse_chains, fuse_epilogues, fuse_prologues, pack_matmuls, split_scans
from .kernels.kernel import Kernel
from .kernels.staging import to_kernels
from .kernels.storage import lay_out_state
from .kernels.text import kernels_text
from .kernels.verify import kernel_faults
from .pass_manager import Pipeline, Program
from .passes.caches import CacheStorage, choose_cache_storage, narrow_caches
from .passes.common import merge_common
from .passes.copies import insert_copies
from .passes.dead import drop_dead_code
from .passes.fold import fold_constants
from .passes.identities import remove_identities
from .passes.long_sums import split_long_sums
from .passes.lower import lower_fused_ops
from .passes.matmul_idioms import recognise_matmul_idioms
from .passes.matmul_scales import move_scales
from .passes.matmuls import select_matmuls
from .passes.split_matmuls import split_matmuls
from .passes.stored_values import read_from_state
from .plan import Plan
from .planner import Matrix, Planner, Scheduled
from .verify import graph_faults


@dataclass(frozen=True)
class Compiled:
    """A plan, and what a back end must build for it."""

    plan: Plan
    codes: list[Code]
    matrices: list[Matrix]
    constants: list[tuple[Tensor, int]]  # with their offsets
    state: list[Tensor]
    caches: CacheStorage
    scheduled: Mapping[str, Scheduled]
    precision: str


def _narrow_caches(program: Program[StepGraph], job: Job) -> Program[StepGraph]:
    caches = choose_cache_storage(program.steps.values(), program.cache_format, job)
    return replace(program, caches=caches).map(lambda graph: narrow_caches(graph, caches))


def _check_target(graph: StepGraph, job: Job) -> StepGraph:
    job.target.check(graph)
    return graph


def _analyse_state(program: Program[StepGraph], job: Job) -> Program[BatchedGraph]:
    state = analyse_state(program.steps.values())
    return replace(program, state=state).map(lambda graph: to_batched(graph, state))


def _to_kernels(graph: BatchedGraph, job: Job) -> KernelGraph:
    return KernelGraph(graph.step, to_kernels(graph, job))


def _on_kernels(
    run: Callable[[Sequence[Kernel], StepGraph, Job], list[Kernel]],
) -> Callable[[KernelGraph, Job], KernelGraph]:
    return lambda step, job: replace(step, kernels=run(step.kernels, step.graph, job))


def _schedule(program: Program[InWaves], job: Job) -> Program[WithCode]:
    kernels = [kernel for step in program.steps.values() for kernel in step.kernels]
    context = next(iter(program.steps.values())).graph.context
    layout = lay_out_state(program.state, context, kernels, program.caches, job.target)
    return program.map(lambda step: with_code(step, layout, job))


def _plan(program: Program[WithMemory], job: Job) -> Compiled:
    steps = program.steps
    planner = Planner(next(iter(steps.values())).layout)
    plans = {name: planner.plan_step(step, program.captured.get(name, ())) for name, step in steps.items()}
    plan, codes = Plan(plans, planner.layout, planner.constant_bytes), list(planner.codes)
    state = list(program.state)
    matrices, constants = planner.matrices, planner.constants
    return Compiled(plan, codes, matrices, constants, state, program.caches, planner.scheduled, job.precision)


PIPELINE = (
    Pipeline[Program[StepGraph]]()
    # A cache's format is chosen once for all steps. Its conversions are ordinary ops, which the later passes improve.
    .whole("caches", _narrow_caches)
    # Clean up first: the later passes go by use counts.
    .optional("dead_code", drop_dead_code)
    .optional("identities", remove_identities)
    .optional("common", merge_common)
    # Bring every way to write a matmul with stored weights to one form, then choose the packed kernels for it.
    .optional("spelt_products", recognise_matmul_idioms)
    .optional("scaled_products", move_scales)
    .each("products", select_matmuls)
    .optional("split_products", split_matmuls)
    .each("lower", lower_fused_ops)
    # After the matmuls are chosen, since those with packed matrices sum in blocks already.
    .each("long_sums", split_long_sums)
    .optional("stored_values", read_from_state)
    # Constant folding follows the passes that make views of constants, and copies follow all that could remove them.
    .each("fold", fold_constants, switchable=True)
    .each("copies", insert_copies)
    # No later pass makes an op that a target could lack.
    .each("target", _check_target)
    # From one token to many rows. State is analysed once, over all steps, and `decode` starts as one loop over time.
    .whole("state", _analyse_state)
    # A scan takes in each op that reads its state, and each op that a reader is inlined into: settle both first.
    .each("readers", detach_readers)
    .each("elementwise", inline_values, switchable=True)
    .each("rows", batch_rows)
    # From ops to loop nests: a kernel for each stored value, and for each scan.
    .each("stages", _to_kernels)
    # Before fusion, which must keep to the rows that each kernel runs over.
    .each("dead_rows", _on_kernels(skip_dead_rows), switchable=True)
    .optional("strips", _on_kernels(split_scans))
    # An epilogue is never repeated and a prologue is, so epilogues have the first claim on a stage.
    .optional("epilogues", _on_kernels(fuse_epilogues))
    .optional("prologues", _on_kernels(fuse_prologues))
    # Packing needs each matmul's final input, and chains take the stages that no matmul took.
    .optional("pack", _on_kernels(pack_matmuls))
    .optional("chains", _on_kernels(fuse_chains))
    # The kernels are final. Addresses need the layout of state, which all steps have in common.
    .each("waves", in_waves, switchable=True)
    .whole("schedule", _schedule)
    # Lifetimes are counted in waves, and only the schedule tells which values never leave their kernel.
    .each("memory", with_memory, switchable=True)
    .whole("plan", _plan)
)

PASSES = tuple(name for name, _, switchable in PIPELINE.passes if switchable)


def step_text(step: object) -> str:
    return kernels_text(step) if isinstance(step, KernelGraph) else str(step)


def step_faults(step: object) -> list[str]:
    if isinstance(step, KernelGraph):
        return list(kernel_faults(step))
    if isinstance(step, BatchedGraph):
        return [*graph_faults(step.step), *batching_faults(step)]
    assert isinstance(step, StepGraph)
    return list(graph_faults(step))


class _Verifier:
    """Checks each step that a pass has changed, if LANEC_VERIFY is set."""

    def __init__(self) -> None:
        self._on = bool(os.environ.get("LANEC_VERIFY"))
        self._checked: dict[str, object] = {}

    def __call__(self, after: str, result: object) -> None:
        for name, step in result.steps.items() if self._on and isinstance(result, Program) else ():
            if self._checked.get(name) != step and (faults := step_faults(step)):
                raise AssertionError(f"step `{name}` is invalid after the pass `{after}`: {'; '.join(faults[:5])}")
            self._checked[name] = step


@collector_paused()
def compile_steps(
    graphs: Mapping[str, StepGraph], cache: str, job: Job, captured: Mapping[str, tuple[str, ...]] | None = None
) -> Compiled:
    """`captured` names, for some steps, the intermediates that end their outputs."""
    return PIPELINE.run(Program(graphs, cache, captured or {}), job, _Verifier())


def program_after(last: str, program: Program[StepGraph], job: Job) -> Program[object]:
    """The program as one of the passes before `plan` leaves it."""
    passes = PIPELINE.passes[: [each.name for each in PIPELINE.passes].index(last) + 1]
    return Pipeline[Program[object]](passes).run(program, job, _Verifier())
