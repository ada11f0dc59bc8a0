"""How a program uses each state tensor. Batching, paging and the KV cache's layout all follow from this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from ..affine import Dim, Term, atoms, nominal
from ..drafts import draft_only, is_draft
from ..formats import KEY_BLOCK
from ..graph import Op, StepGraph, Tensor, reachable
from ..ops import Attention, Gather, Sweep, Write
from .accesses import Access, find_accesses
from .positions import (
    BATCHED_STEP,
    POSITIONED_STEPS,
    always_equal,
    at_most,
    extremes,
    is_positioned,
    position,
    row_index,
)

Accesses = Sequence[tuple[StepGraph, Access]]
Kind: TypeAlias = Literal["unchanged", "append-only", "compressed", "ring", "recurrent"]
GROWING = ("append-only", "compressed")  # the kinds of which each call writes row `pos // every`


class StateUse(NamedTuple):
    kind: Kind  # what one call of `decode` leaves to the next
    read_only: bool  # neither `decode` nor `prefill` writes it
    paged: bool  # it has a row for each `every` positions, starts as zeros, and each call writes only its own rows
    window: int | None  # if paged: no call at `pos` reads a row before `pos - window + 1`
    attended: Literal["keys", "values"] | None  # what attention or a sweep takes its rows for
    every: int = 1
    guarded: bool = False  # `decode` may read past its own row
    overwritten: bool = False  # a call may change a row that an earlier one wrote
    draft_only: bool = False  # it changes no result but those of `draft`
    fleeting: bool = False  # draft-only, paged, and read only within a page of `pos`: older rows can go for good
    last_row: bool = False  # fleeting, and only `draft` reads it, from row `pos - 1` on: only logits rows need write it

    def __str__(self) -> str:
        traits = {
            "read-only" if self.read_only else self.kind: True,
            f"a row every {self.every}": self.every > 1,
            "paged": self.paged,
            f"window {self.window}": self.window,
            f"attended as {self.attended}": self.attended,
            "only for drafts": self.draft_only,
        }
        return ", ".join(trait for trait, holds in traits.items() if holds)


StateUses = Mapping[Tensor, StateUse]


def analyse_state(
    graphs: Collection[StepGraph], caches: Collection[str], written_once: Collection[str] = ()
) -> StateUses:
    """`caches` are the KV caches, which alone may lose the rows behind a window."""
    accesses: dict[Tensor, list[tuple[StepGraph, Access]]] = defaultdict(list)
    for graph in graphs:
        for access in find_accesses(graph):
            accesses[access.state].append((graph, access))
    state = ((x, graph.context) for graph in graphs for x in graph.declared if x.role == "state")
    drafted = draft_only(graphs)
    return {
        x: _for_drafts(_use(x, context, accesses[x], False, x.name in written_once), context, accesses[x])
        if x in drafted
        else _use(x, context, accesses[x], x.name in caches, x.name in written_once)
        for x, context in dict.fromkeys(state)
    }


def _for_drafts(use: StateUse, context: int, accesses: Accesses) -> StateUse:
    reads = [(graph, access) for graph, access in accesses if not access.writes]
    rows = _rows_read([access for _, access in reads], context)
    fleeting = use.paged and use.every == 1 and rows <= min(KEY_BLOCK, context - 1)
    last_row = fleeting and rows <= 2 and all(is_draft(graph.name, graph.params) for graph, _ in reads)
    return use._replace(draft_only=True, fleeting=fleeting, last_row=last_row)


def _use(x: Tensor, context: int, accesses: Accesses, is_cache: bool, written_once: bool) -> StateUse:
    writes = [(graph, access) for graph, access in accesses if access.writes]
    reads = [access for _, access in accesses if not access.writes]
    # A draft may miss rows that have been freed, so it does not widen a window.
    needed = [access for graph, access in accesses if not access.writes and not is_draft(graph.name, graph.params)]
    decoding = [access for graph, access in accesses if graph.name == BATCHED_STEP]
    rows = [access.first for access in decoding if access.writes]
    pos, every = position(context), _every(rows, context)
    long_enough = bool(x.shape) and x.shape[0] >= context // (every or 1)  # type: ignore[operator]
    blank = long_enough and x.row_size > 0 and not x.sources and not x.initial and (writes or x.shape[0] == context)
    paged = bool(blank) and all(_writes_own_rows(graph, access, every or 1) for graph, access in writes)
    guarded = bool(every) and not all(ends_by(access, pos // (every or 1)) for access in decoding)
    kind: Kind
    if not rows:
        kind = "unchanged"
    elif every and (paged or not guarded):
        kind = "append-only" if every == 1 else "compressed"
    else:
        kind = (
            "ring"
            if _is_ring(x, decoding, pos, next(graph for graph, _ in writes if graph.name == BATCHED_STEP))
            else "recurrent"
        )
    return StateUse(
        kind,
        read_only=not any(graph.name in POSITIONED_STEPS for graph, _ in writes),
        paged=paged,
        window=_window(needed, context) if paged and is_cache and (every or 1) == 1 else None,
        attended=_attended(reads, paged),
        every=every or 1,
        guarded=guarded and kind in GROWING,
        overwritten=kind == "compressed" and not written_once,
    )


def ends_by(access: Access, row: Dim) -> bool:
    return access.last is not None and at_most(access.last, row)


def _every(rows: Sequence[Dim | None], context: int) -> int | None:
    """The `n` such that each of the rows is `pos // n`."""
    if not rows or rows[0] is None:
        return None
    for every in (1, *(atom.by for atom in atoms(rows[0]) if isinstance(atom, Term) and atom.by)):
        if all(row is not None and always_equal(row, position(context) // every) for row in rows):
            return every
    return None


def _is_ring(x: Tensor, accesses: Sequence[Access], pos: Dim, graph: StepGraph) -> bool:
    """One write of a whole row at `pos % len(x)`. A scan does better unless attention reads it."""
    write, *others = (access for access in accesses if access.writes)
    op, size = write.op, nominal(x.shape[0]) if x.shape else 0
    if others or write.first is None or not isinstance(op, Write) or not always_equal(write.first, pos % size):
        return False
    whole_row = op.value.shape == x.shape[1:] and op.index[1:] == tuple((0, 1, n) for n in x.shape[1:])
    attended = any(isinstance(access.op, Attention) for access in accesses)
    return whole_row and attended and op.target is x and needed_early(op, graph) is not None


def needed_early(write: Write, graph: StepGraph) -> set[Op] | None:
    """The ops that must move up, for a write's value to come before all that reads its target. None if they cannot."""
    later = set(graph.ops[graph.ops.index(graph.users[write.target][0]) :])
    behind = reachable([write.value], lambda x: x.op.inputs if x.op and x.op in later else ())
    ops = {x.op for x in behind if x.op and x.op in later}
    return None if any(op.writes or write.target in op.inputs for op in ops) else ops


def _writes_own_rows(graph: StepGraph, access: Access, every: int) -> bool:
    assert isinstance(access.op, Write)
    if not is_positioned(graph) or access.first is None:
        return False
    pos, tokens = position(graph.context), graph.params[0].rows
    own = pos + row_index(tokens) if tokens and access.op.value.rows == tokens else pos
    return any(always_equal(access.first, at // every) for at in (pos, own))


def _window(reads: Sequence[Access], context: int) -> int | None:
    """Only windowed attention frees rows, and only if every other read in every step keeps as near to `pos`."""
    if not any(isinstance(access.op, Attention) for access in reads):
        return None
    rows = _rows_read(reads, context)
    return max(1, rows) if rows < context else None


def _rows_read(reads: Sequence[Access], context: int) -> int:
    """How many rows up to `pos` the reads can reach."""
    pos = position(context)
    return max((context if x.first is None else extremes(pos - x.first)[1] + 1 for x in reads), default=0)


def _attended(reads: Sequence[Access], paged: bool) -> Literal["keys", "values"] | None:
    """Attention's order comes first. Rows that are gathered lie as values do, each head's in one piece."""
    in_order = [x for x in reads if (x.path.start, x.path.step) == (0, 1)]
    for access in in_order:
        if isinstance(access.op, Attention) and access.path.axis == 0 and access.operand in access.op.attended:
            return "keys" if access.operand is access.op.keys else "values"
    gathers = (x for x in reads if x.state.row_size and x.state.shape and not x.path.reduced)
    if paged and any(
        isinstance(x.op, Gather) and x.op.output.row_size > x.state.row_size // nominal(x.state.shape[0])
        for x in gathers
    ):
        return "values"
    swept = [x.path.reduced for x in in_order if isinstance(x.op, Sweep)]
    return "keys" if any(swept) else "values" if swept else None
