"""From lifted graphs to a plan: every pass, in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lanec.base.collector import collector_paused

from .constants import stored_behind
from .graph import StepGraph, Tensor
from .job import Job
from .kernels.code import Code
from .kernels.fusion import fuse_chains, fuse_epilogues, fuse_prologues, pack_products, split_scans
from .kernels.kernel import Kernel
from .kernels.rows import derive_rows, skip_dead_rows
from .kernels.staging import to_kernels
from .kernels.storage import lay_out_state
from .passes.caches import CacheStorage, choose_cache_storage, narrow_caches
from .passes.common import merge_common
from .passes.dead import drop_dead_code
from .passes.fold import fold_constants
from .passes.identities import remove_identities
from .passes.long_sums import split_long_sums
from .passes.lower import lower_fused_ops
from .passes.products import select_products
from .passes.scaled_products import move_scales
from .passes.snapshots import insert_copies
from .passes.spelt_products import recognise_spelt_products
from .passes.split_products import split_products
from .passes.stored_values import read_from_state
from .plan import Plan
from .planner import Matrix, Planner, Scheduled
from .target import FUSIONS

GraphPass = Callable[[StepGraph, Job], StepGraph]
KernelPass = Callable[[Sequence[Kernel], StepGraph, Job], list[Kernel]]

GRAPH_PASSES: tuple[tuple[str, GraphPass], ...] = (
    # Clean up first: the later passes go by use counts.
    ("dead_code", drop_dead_code),
    ("identities", remove_identities),
    ("common", merge_common),
    # Bring every spelling of a product with stored weights to one form.
    ("spelt_products", recognise_spelt_products),
    ("scaled_products", move_scales),
    ("products", select_products),
    ("split_products", split_products),
    ("lower", lower_fused_ops),
    # Products are chosen first, since those with packed matrices sum in blocks already.
    ("long_sums", split_long_sums),
    ("stored_values", read_from_state),
    # Folding comes after the passes that make views of constants, and copies after all that could remove them.
    ("fold", fold_constants),
    ("copies", insert_copies),
)

KERNEL_PASSES: tuple[tuple[str, KernelPass], ...] = (
    # Rows first: fusion must keep to the rows that each kernel runs over.
    ("rows", derive_rows),
    ("dead_rows", skip_dead_rows),
    ("strips", split_scans),
    # An epilogue is never repeated and a prologue is, so epilogues have the first claim on a stage.
    ("epilogues", fuse_epilogues),
    ("prologues", fuse_prologues),
    ("pack", pack_products),
    ("chains", fuse_chains),
)

# With the steps that `compile_steps` and the planner take themselves.
ORDER = ("caches", *dict(GRAPH_PASSES), "elementwise", *dict(KERNEL_PASSES), "waves", "memory")

# These run even when they are switched off, and then do only what a correct plan needs.
ALWAYS_RUN = frozenset({"fold", "dead_rows"})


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

    def stored(self) -> list[Tensor]:
        """The declared tensors that must be read from the weights."""
        return list(stored_behind([*(m.tensor for m in self.matrices), *(x for x, _ in self.constants), *self.state]))


def optimise(graph: StepGraph, job: Job) -> StepGraph:
    for job.running, run in GRAPH_PASSES:
        if job.running not in job.without - ALWAYS_RUN:
            graph = run(graph, job)
    return graph


def fuse(graph: StepGraph, job: Job) -> list[Kernel]:
    job.running = "elementwise"
    kernels = to_kernels(graph, job)
    skipped = (job.without - ALWAYS_RUN) | (FUSIONS - job.target.fusions)
    for job.running, run in KERNEL_PASSES:
        if job.running not in skipped:
            kernels = run(kernels, graph, job)
    return kernels


@collector_paused()
def compile_steps(
    graphs: Mapping[str, StepGraph], cache: str, job: Job, captured: Mapping[str, tuple[str, ...]] | None = None
) -> Compiled:
    """`captured` names, for some steps, the intermediates that end their outputs."""
    job.running = "caches"
    caches = choose_cache_storage(graphs.values(), cache, job)
    steps = []
    for lifted in graphs.values():
        graph = optimise(narrow_caches(lifted, caches), job)
        job.target.check(graph)
        steps.append((graph, fuse(graph, job)))
    planner = Planner(lay_out_state(steps, caches, job.target), job)
    plans = {
        graph.name: planner.plan_step(graph, kernels, (captured or {}).get(graph.name, ())) for graph, kernels in steps
    }
    state = list(dict.fromkeys(x for graph, _ in steps for x in graph.declared if x.role == "state"))
    plan = Plan(plans, planner.layout, planner.constant_bytes)
    return Compiled(plan, list(planner.codes), planner.matrices, planner.constants, state, caches, planner.scheduled)
