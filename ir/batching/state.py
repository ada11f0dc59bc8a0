"""How a program uses each state tensor. Batching, paging and the KV cache's layout all follow from this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from ..affine import bounds
from ..graph import StepGraph, Tensor
from ..ops import Attention, Write
from .accesses import Access, find_accesses
from .positions import BATCHED_STEP, POSITIONED_STEPS, position, row_index

Accesses = Sequence[tuple[StepGraph, Access]]


class StateUse(NamedTuple):
    # What one call of `decode` leaves to the next.
    kind: Literal["unchanged", "append-only", "recurrent"]
    read_only: bool  # neither `decode` nor `prefill` writes it
    paged: bool  # it has a row for each position, starts as zeros, and each call writes only its own rows
    window: int | None  # if paged: no call at `pos` reads a row before `pos - window + 1`
    attended: Literal["keys", "values"] | None  # what attention takes its rows for

    def __str__(self) -> str:
        traits = {
            "read-only" if self.read_only else self.kind: True,
            "paged": self.paged,
            f"window {self.window}": self.window,
            f"attended as {self.attended}": self.attended,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)


StateUses = Mapping[Tensor, StateUse]


def analyse_state(graphs: Collection[StepGraph]) -> StateUses:
    accesses: dict[Tensor, list[tuple[StepGraph, Access]]] = defaultdict(list)
    for graph in graphs:
        for access in find_accesses(graph):
            accesses[access.state].append((graph, access))
    return {x: _use(x, graph.context, accesses[x]) for graph in graphs for x in graph.declared if x.role == "state"}


def _use(x: Tensor, context: int, accesses: Accesses) -> StateUse:
    writes = [(graph, access) for graph, access in accesses if access.writes]
    reads = [(graph, access) for graph, access in accesses if not access.writes]
    blank = x.shape[:1] == (context,) and not x.sources and not x.initial
    paged = blank and x.row_size > 0 and all(_writes_own_rows(graph, access) for graph, access in writes)
    return StateUse(
        kind=_kind([access for graph, access in accesses if graph.name == BATCHED_STEP], context),
        read_only=not any(graph.name in POSITIONED_STEPS for graph, _ in writes),
        paged=paged,
        window=_window(reads, context) if paged else None,
        attended=_attended(reads),
    )


def _kind(accesses: Sequence[Access], context: int) -> Literal["unchanged", "append-only", "recurrent"]:
    """Append-only: each call touches only row `pos`, but for reads that end at `pos` after the last write."""
    pos, writes = position(context), [at for at, access in enumerate(accesses) if access.writes]
    if not writes:
        return "unchanged"
    own = (access.last == pos and (access.first == pos or at > writes[-1]) for at, access in enumerate(accesses))
    return "append-only" if all(own) else "recurrent"


def _writes_own_rows(graph: StepGraph, access: Access) -> bool:
    assert isinstance(access.op, Write)
    if graph.name not in POSITIONED_STEPS:
        return False
    pos, tokens = position(graph.context), graph.params[0].rows
    own = pos + row_index(tokens) if tokens and access.op.value.rows == tokens else pos
    return access.first in (pos, own)


def _window(reads: Accesses, context: int) -> int | None:
    """Only windowed attention frees rows, and only if every other read in every step keeps as near to `pos`."""
    if not any(isinstance(access.op, Attention) for _, access in reads):
        return None
    pos = position(context)
    rows = max(context if access.first is None else bounds(pos - access.first)[1] + 1 for _, access in reads)
    return max(1, rows) if rows < context else None


def _attended(reads: Accesses) -> Literal["keys", "values"] | None:
    for _, access in reads:
        if isinstance(access.op, Attention) and access.axis == 0 and access.operand in access.op.attended:
            return "keys" if access.operand is access.op.keys else "values"
    return None
