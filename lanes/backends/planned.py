"""What the back ends that run a plan share: state, row counts, and the errors that kernels report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lanec.base.errors import Error
from lanec.codegen.abi import CALLS, NO_ERROR, ROW_COUNTS, failure_in
from lanec.ir.affine import MAX_ROWS, evaluate
from lanec.ir.graph import Port, fixed_sizes
from lanec.ir.interpreter import row_counts
from lanec.ir.ops import failed_check
from lanec.ir.plan import StepPlan

from .base import Backend, Segment, State, Usage
from .budget import Budget
from .build import Build
from .pages import PagedState, PagePool
from .pool import Memory, Span
from .quantised_state import declared_names


class PlannedBackend(Backend):
    def bind(self, build: Build, memory: Memory, constants: Span) -> None:
        self.build, plan = build, build.plan
        self.plan, self.files, self.variables = plan, build.files, build.variables
        self.signatures = {name: step.signature for name, step in plan.steps.items()}
        self.state_names = declared_names(plan.state.slabs, plan.state.quantised)
        drafted = (name for name, slab in plan.state.slabs.items() if slab.draft_only)
        self.draft_state = declared_names(drafted, plan.state.quantised)
        self.half_caches = [x for x in self.state_names if (slab := plan.state.slabs.get(x)) and slab.element == "f16"]
        self.notices = list(build.notices)
        self.written = {name: _written(step) for name, step in plan.steps.items()}
        self.snapshot_bytes = plan.state.dense_bytes
        self.row_bytes = plan.steps["decode"].row_bytes[CALLS] if "decode" in plan.steps else 0
        self.weight_bytes = max((matrix.offset + matrix.size for matrix in build.matrices), default=0)
        starts = constants.part(plan.constant_bytes, min(constants.size - plan.constant_bytes, plan.state.dense_bytes))
        self.pages = PagePool(memory, plan.state, starts)
        self.windowed, self.guarded = bool(self.pages.windows), plan.state.guarded

    def new_state(self) -> PagedState:
        return PagedState(self.pages)

    def charge_to(self, budget: Budget) -> bool:
        for pool in (self.pages.pages, self.pages.dense, self.pages.read_only):
            pool.budget = budget
        return True

    def usage(self) -> Usage:
        return Usage(self.pages.pages.in_use, self.pages.pages.budget.used)

    def reserve(self, state: State, pos: int, count: int) -> None:
        _own(self.plan.steps["decode"], state, pos, count)

    def prepare(self, step: str, segment: Segment) -> tuple[list[int], tuple[int, int]]:
        """Makes the state that a segment will write its own. Gives its rows in each domain, and its addresses."""
        plan, (state, args, pos, logits_rows) = self.plan.steps[step], segment
        assert isinstance(state, PagedState)
        calls, rows = len(args[0]) if step == "decode" else 1, []
        if plan.counts:
            named = row_counts(plan.signature.params, args)
            for value, exact, check in plan.requirements:
                if (excess := evaluate(value, named)) < 0 or (exact and excess):
                    raise Error(*check)
            rows = [max(0, evaluate(count, named)) for count in plan.counts]
            if max(rows) > MAX_ROWS:
                raise Error(f"this call would make a tensor of {max(rows):,} rows", f"the limit is {MAX_ROWS:,}")
        _own(plan, state, pos or 0, args[0].size if plan.writes_pages else 0)
        return [calls, logits_rows, calls, *rows], state.addresses()


def _own(plan: StepPlan, state: State, pos: int, count: int) -> None:
    assert isinstance(state, PagedState)
    if plan.writes_dense:
        state.own_dense()
    if plan.writes_read_only:
        state.own_read_only()
    if plan.writes_pages:
        state.own_positions(pos, count)


def _written(step: StepPlan) -> str:
    overwrites = step.writes_dense or step.writes_read_only or step.overwrites_pages
    return "any" if overwrites else "paged" if step.writes_pages else "none"


def batch_shape(plan: StepPlan, port: Port, rows: Sequence[int], domain: int) -> tuple[int, ...]:
    """The shape of a parameter or a result over a whole batch. `domain` is its own, unless a row count leads it."""
    if port.shape and not isinstance(port.shape[0], int):
        domain = ROW_COUNTS + plan.counts.index(port.shape[0])
    return (rows[domain], *fixed_sizes(port.shape))


def raise_failed_check(plan: StepPlan, errors: Iterable[int]) -> None:
    for error in errors:
        if error != NO_ERROR:
            raise check_error(plan, *failure_in(error))


def check_error(plan: StepPlan, check: int, value: int) -> Error:
    message, hint, origin = plan.checks[check]
    return failed_check(message, hint, value).at(origin)
