"""A scan holds every reader of its state, so a reader that is better left outside is given a copy."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from ..builder import Builder
from ..graph import Op, Tensor, viewed
from ..job import Job
from ..ops import Attention, Copy, Gather, Map, Matmul, Matvec, Write
from ..passes.rewrite import rewrite, under_views
from .graph import BatchedGraph, row_by_row
from .positions import BATCHED_STEP
from .state import StateUses

LARGEST_COPY = 1 << 16  # elements for each row; a loop over time is better than a copy of a whole cache
SMALL_STATE = 8192  # elements


class _Sources(NamedTuple):
    """Sets of recurrent state, with a bit for each tensor."""

    shown: int = 0  # what a value reads with nothing stored in between
    behind: int = 0  # what it depends on
    multiplied: int = 0  # what it depends on through a matmul


NO_SOURCES = _Sources()


def detach_readers(batched: BatchedGraph, job: Job) -> BatchedGraph:
    graph, state = batched.step, batched.state
    recurrent = dict.fromkeys(x for x, use in state.items() if use.kind == "recurrent")
    sources = {x: _Sources(1 << bit, 1 << bit) for bit, x in enumerate(recurrent)}
    copies: dict[Tensor, Tensor] = {}  # one serves all the readers of a value

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        inputs = [sources.get(x, NO_SOURCES) for x in old.inputs]
        shown = behind = multiplied = 0
        for each in inputs:
            shown, behind, multiplied = shown | each.shown, behind | each.behind, multiplied | each.multiplied
        passed_on = inputs[0].shown if op.writes else shown if op.shown or isinstance(op, Map) else 0
        sources[old.output] = _Sources(passed_on, behind, behind if isinstance(op, Matmul) else multiplied)
        if old.output in graph.outputs:  # only the logits rows have one, and a scan runs on all
            copied = [bool(shown)]
        elif isinstance(op, Map) and shown & multiplied and op.output.row_size <= LARGEST_COPY:
            copied = [bool(x.shown & multiplied & ~x.multiplied) for x in inputs]  # or else the matmul joins the scan
        else:
            copied = [_is_better_outside(op, x, state) and _shows(x, recurrent) for x in op.inputs]
        if not any(copied):
            return None
        operands = zip(op.inputs, copied, strict=True)
        for x, copy in zip(op.inputs, copied, strict=True):
            if copy and x not in copies:
                copies[x] = builder.add(Copy(x))
        return builder.keep(op, tuple(copies[x] if copy else x for x, copy in operands))

    return row_by_row(rewrite(graph, rule), state) if recurrent and graph.name == BATCHED_STEP else batched


def _shows(x: Tensor, state: Container[Tensor]) -> bool:
    return any(base.storage in state for base in viewed(x))


def _is_better_outside(op: Op, x: Tensor, state: StateUses) -> bool:
    """A counter in the same scan as a matrix would leave that scan no axis to split along."""
    if isinstance(op, Matmul):
        return True
    if isinstance(op, Attention):
        return x in (op.pos, op.length)
    if not isinstance(op, Map | Matvec | Gather | Write) or x.row_size > min(SMALL_STATE, op.output.row_size // 4):
        return False
    use = state.get(under_views(x).storage)
    return not (use and (use.paged or use.attended))
