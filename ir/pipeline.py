"""From lifted graphs to a plan: every pass, in order."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from lanec.base.collector import collector_paused

from .batching.appends import to_batched
from .batching.graph import BatchedGraph
from .batching.inlining import inline_values
from .batching.position_axis import move_position_axes, position_axes, reordered
from .batching.readers import detach_readers
from .batching.rows import batch_rows
from .batching.state import StateUses, analyse_state
from .batching.verify import batching_faults
from .graph import StepGraph, Tensor
from .job import Job
from .kernels.branches import skip_branches
from .kernels.code import Code
from .kernels.dead_rows import skip_dead_rows
from .kernels.fusion import fuse_chains, fuse_epilogues, fuse_prologues, pack_matmuls, split_scans
from .kernels.graph import KernelGraph
from .kernels.kernel import flatten
from .kernels.layout import lay_out_state
from .kernels.memory import plan_memory
from .kernels.schedule import Scheduler
from .kernels.staging import to_kernels
from .kernels.storage import StateLayout
from .kernels.text import kernels_text
from .kernels.verify import kernel_faults
from .kernels.waves import form_waves
from .masks.attention import recognise_attention
from .masks.closing import at_own_rows, closing_writes, never_overwritten
from .masks.extents import Analysis
from .masks.sweeps import sweep_masked
from .passes.arm_writes import read_after_other_arms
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


@dataclass(frozen=True)
class Program:
    """A program's steps, and what holds for all of them."""

    steps: Mapping[str, Any]  # all in one form: `StepGraph`, then `BatchedGraph`, then `KernelGraph`
    cache_format: str = "f32"
    caches: CacheStorage = field(default_factory=lambda: CacheStorage(frozenset(), {}))
    kv_caches: Set[str] = frozenset()  # the state that the program's own `attention` reads
    written_once: Set[str] = frozenset()  # the compressed caches of which no row is overwritten
    position_axes: Mapping[str, int] = field(default_factory=dict)  # as declared, where that is not the first
    state: StateUses = field(default_factory=dict)
    layout: StateLayout | None = None

    def map(self, run: Callable[[Any], object]) -> Program:
        return replace(self, steps={name: run(step) for name, step in self.steps.items()})


class Pass(NamedTuple):
    name: str
    run: Callable[[Program, Job], Program]
    switchable: bool = False  # whether users may name it in `without`


def each(name: str, run: Callable[[Any, Job], object], switchable: bool = False) -> Pass:
    """A pass over each step that always runs. A `switchable` one reads `job.without`, and then does the least."""
    return Pass(name, lambda program, job: program.map(lambda step: run(step, job)), switchable)


def optional(name: str, run: Callable[[Any, Job], object]) -> Pass:
    """A pass over each step that is skipped if the user or the target switches it off."""
    return each(name, lambda step, job: run(step, job) if job.is_on(name) else step, switchable=True)


def with_state(name: str, run: Callable[[StepGraph, Analysis, Job], StepGraph]) -> Pass:
    """An optional pass that may ask how the program uses its state so far."""

    def run_all(program: Program, job: Job) -> Program:
        state = cache(lambda: analyse_state(program.steps.values(), program.kv_caches))
        return program.map(lambda graph: run(graph, state, job)) if job.is_on(name) else program

    return Pass(name, run_all, switchable=True)


def _find_closing_writes(program: Program, job: Job) -> Program:
    closing = {op: n for graph in program.steps.values() for op, n in closing_writes(graph).items()}
    program = replace(program, written_once=never_overwritten(program.steps.values(), closing))
    return program.map(lambda graph: at_own_rows(graph, closing))


def _narrow_caches(program: Program, job: Job) -> Program:
    caches = choose_cache_storage(program.steps.values(), program.cache_format, job)
    # No pass reads the names of values, and each would have to carry them along.
    narrowed = program.map(lambda graph: narrow_caches(replace(graph, bindings={}), caches))
    attended = (name for graph in program.steps.values() for name in graph.caches())
    kv_caches, once = (
        {part for x in names for part in caches.parts.get(x, (x,))} for names in (attended, program.written_once)
    )
    return replace(narrowed, caches=caches, kv_caches=kv_caches, written_once=once)


def _move_position_axes(program: Program, job: Job) -> Program:
    if not (axes := position_axes(program.steps.values())):
        return program
    stored = {x: reordered(x, axis) for x, axis in axes.items()}
    caches = program.caches.replacing(stored)
    program = replace(program, caches=caches, position_axes={x.name: axis for x, axis in axes.items()})
    return program.map(lambda graph: move_position_axes(graph, axes, stored))


def _check_target(graph: StepGraph, job: Job) -> StepGraph:
    job.target.check(graph)
    return graph


def _analyse_state(program: Program, job: Job) -> Program:
    state = analyse_state(program.steps.values(), program.kv_caches, program.written_once)
    return replace(program, state=state).map(lambda graph: to_batched(graph, state))


def _skip_dead_rows(program: Program, job: Job) -> Program:
    return program.map(lambda step: skip_dead_rows(step, program.state, job))


def _schedule(program: Program, job: Job) -> Program:
    kernels = [kernel for step in program.steps.values() for kernel in step.kernels]
    context = next(iter(program.steps.values())).graph.context
    layout = lay_out_state(program.state, context, kernels, program.caches, job.target)
    layout = layout._replace(position_axes=program.position_axes)

    def with_code(step: KernelGraph) -> KernelGraph:
        scheduler = Scheduler(step.graph, step.kernels, layout, job.target)
        return replace(step, domains=scheduler.domains, codes={k: scheduler.schedule(k) for k in flatten(step.kernels)})

    return replace(program, layout=layout).map(with_code)


PIPELINE = (
    # While each cache is still one tensor, and attention reads it directly.
    optional("arm_writes", read_after_other_arms),
    Pass("closing_writes", _find_closing_writes),
    # A cache's format is chosen once for all steps. Its conversions are ordinary ops, which the later passes improve.
    Pass("caches", _narrow_caches),
    # A cache's blocks of `q8_0` go by its declared axes. From here on, positions come first.
    Pass("position_axis", _move_position_axes),
    # Clean up first: the later passes go by use counts.
    optional("dead_code", drop_dead_code),
    optional("identities", remove_identities),
    optional("common", merge_common),
    # Bring every way to write a matmul with stored weights to one form, then choose the packed kernels for it.
    optional("spelt_products", recognise_matmul_idioms),
    optional("scaled_products", move_scales),
    each("products", select_matmuls),
    optional("split_products", split_matmuls),
    each("lower", lower_fused_ops),
    # A mask's range is found from the `arange` in it, which constant folding would hide. Attention has the first claim.
    with_state("spelt_attention", recognise_attention),
    with_state("sweeps", sweep_masked),
    # After the matmuls are chosen, since those with packed matrices sum in blocks already.
    each("long_sums", split_long_sums),
    optional("stored_values", read_from_state),
    # Constant folding follows the passes that make views of constants, and copies follow all that could remove them.
    each("fold", fold_constants, switchable=True),
    each("copies", insert_copies),
    # No later pass makes an op that a target could lack.
    each("target", _check_target),
    # From one token to many rows. State is analysed once, over all steps, and `decode` starts as one loop over time.
    Pass("state", _analyse_state),
    # A scan takes in each op that reads its state, and each op that a reader is inlined into: settle both first.
    each("readers", detach_readers),
    each("elementwise", inline_values, switchable=True),
    each("rows", batch_rows),
    # From ops to loop nests: a kernel for each stored value, and for each scan.
    each("stages", to_kernels),
    # Before fusion, which must keep to the rows that each kernel runs over. A branch's rows need its flag, dead or not.
    each("branches", skip_branches, switchable=True),
    Pass("dead_rows", _skip_dead_rows, switchable=True),
    optional("strips", split_scans),
    # An epilogue is never repeated and a prologue is, so epilogues have the first claim on a stage.
    optional("epilogues", fuse_epilogues),
    optional("prologues", fuse_prologues),
    # Packing needs each matmul's final input, and chains take the stages that no matmul took.
    optional("pack", pack_matmuls),
    optional("chains", fuse_chains),
    # The kernels are final. Addresses need the layout of state, which all steps have in common.
    each("waves", form_waves, switchable=True),
    Pass("schedule", _schedule),
    # Lifetimes are counted in waves, and only the schedule tells which values never leave their kernel.
    each("memory", plan_memory, switchable=True),
    # Only a switch, which packing reads: the plan does not depend on the weights' values.
    Pass("twelve_bits", lambda program, job: program, switchable=True),
)

PASSES = tuple(name for name, _, switchable in PIPELINE if switchable)


def step_text(step: object) -> str:
    return kernels_text(step) if isinstance(step, KernelGraph) else str(step)


def step_faults(step: object) -> list[str]:
    if isinstance(step, KernelGraph):
        return list(kernel_faults(step))
    if isinstance(step, BatchedGraph):
        return [*graph_faults(step.step), *batching_faults(step)]
    assert isinstance(step, StepGraph)
    return list(graph_faults(step))


def run_passes(program: Program, job: Job) -> Iterator[tuple[str, Program]]:
    """Each pass's name and result. If LANEC_VERIFY is set, each step is checked whenever it has changed."""
    checked: dict[str, object] = {}
    for job.running, run, _ in PIPELINE:
        program = run(program, job)
        for name, step in program.steps.items() if os.environ.get("LANEC_VERIFY") else ():
            if checked.get(name) != step and (faults := "; ".join(step_faults(step)[:5])):
                raise AssertionError(f"step `{name}` is invalid after the pass `{job.running}`: {faults}")
            checked[name] = step
        yield job.running, program


def program_after(last: str, program: Program, job: Job) -> Program:
    return next(result for name, result in run_passes(program, job) if name == last)


@collector_paused()
def compile_steps(
    graphs: Mapping[str, StepGraph], cache: str, job: Job, captured: Mapping[str, tuple[str, ...]] | None = None
) -> Compiled:
    """`captured` names, for some steps, the intermediates that end their outputs."""
    program = program_after(PIPELINE[-1].name, Program(graphs, cache), job)
    assert program.layout is not None
    planner = Planner(program.layout)
    plans = {name: planner.plan_step(step, (captured or {}).get(name, ())) for name, step in program.steps.items()}
    plan, codes = Plan(plans, program.layout, planner.constant_bytes), list(planner.codes)
    matrices, constants, state = planner.matrices, planner.constants, list(program.state)
    return Compiled(plan, codes, matrices, constants, state, program.caches, planner.scheduled, job.precision)
