"""Which integer tensors are known functions of the position."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from math import prod

import numpy as np

from ..affine import Dim, Symbol, Term, atoms, bounds, combine, least, leaves, most, of, rebuild
from ..drafts import is_draft
from ..graph import Op, StepGraph, Tensor, fixed_sizes
from ..ops import Broadcast, Count, Iota, Literal, Map, Reshape, Slice

BATCHED_STEP = "decode"  # the step of which one batch can hold several calls for one sequence
POSITIONED_STEPS = (BATCHED_STEP, "prefill")  # those that advance a sequence

# `#` keeps these apart from a program's row counts.
POS = "#pos"
ROW = "#row"  # the index along a tensor's first axis
START = "#start"  # the position of a sequence's first call in this batch
CALL_COUNT = "#calls"  # how many calls it has there

AT_ONCE = 1 << 16  # positions that `extremes` tries
LONGEST_FORMULA = 24  # atoms; a longer one is not followed


def is_positioned(graph: StepGraph) -> bool:
    """Whether the step's second parameter is a position, which lanes keep inside the context."""
    return graph.name in POSITIONED_STEPS or is_draft(graph.name, graph.params)


def takes_one_token(graph: StepGraph) -> bool:
    return graph.name == BATCHED_STEP or is_draft(graph.name, graph.params)


def position(context: int) -> Dim:
    return of(Symbol(POS, 0, context - 1))


def row_index(size: Dim) -> Dim:
    return of(Symbol(ROW, 0, max(0, bounds(size)[1] - 1)))


@lru_cache(maxsize=1024)
def extremes(value: Dim) -> tuple[int, int]:
    """As `bounds`, but exact for a function of the position alone."""
    symbol, *others = {*leaves(value)} or [None]
    if others or not isinstance(symbol, Symbol) or symbol.name != POS or all(x == symbol for x in atoms(value)):
        return bounds(value)
    ends = []
    for start in range(0, symbol.high + 1, AT_ONCE):
        values = at_positions(value, np.arange(start, min(start + AT_ONCE, symbol.high + 1)))
        ends += [int(values.min()), int(values.max())]
    return min(ends), max(ends)


def at_positions(value: Dim, pos: np.ndarray) -> np.ndarray:
    if isinstance(value, int):
        return np.full_like(pos, value)
    total = np.full_like(pos, value.offset)
    for atom, factor in value.terms:
        if isinstance(atom, Term):
            fn = {"max": np.maximum, "//": np.floor_divide, "%": np.mod}[atom.kind]
            total += fn(at_positions(atom.operand, pos), atom.by) * factor
        else:
            total += pos * factor
    return total


def at_most(a: Dim, b: Dim) -> bool:
    return bounds(b - a)[0] >= 0 or extremes(b - a)[0] >= 0


def always_equal(a: Dim, b: Dim) -> bool:
    return extremes(a - b) == (0, 0)


def lesser(a: Dim, b: Dim) -> Dim:
    """As `least`, but one of the two where that is always the lesser."""
    return a if at_most(a, b) else b if at_most(b, a) else least(a, b)


def greater(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else most(a, b)


def over_rows(value: Dim) -> tuple[Dim | None, Dim | None]:
    """The least and the greatest element of a tensor, if they lie at the ends of its first axis."""
    rows = [leaf for leaf in leaves(value) if isinstance(leaf, Symbol) and leaf.name == ROW]
    if not rows:
        return value, value
    if rows[1:] or any(isinstance(x, Term) and x.kind == "%" and _varies(x.operand) for x in atoms(value)):
        return None, None
    ends = _at_row(value, 0), _at_row(value, rows[0].high)
    return least(*ends), most(*ends)


def find_positions(graph: StepGraph) -> dict[Tensor, Dim]:
    """Each tensor's elements as an expression in `POS`, `ROW` and row counts, where there is one."""
    known = {graph.params[1]: position(graph.context)} if is_positioned(graph) else {}
    for op in graph.ops if known else ():
        _learn(op, known)
    return known


def position_of(x: Tensor, known: dict[Tensor, Dim]) -> Dim | None:
    """The same for one tensor, of a graph that is not yet whole. `known` grows."""
    seen, pending = set(), [x]
    while pending:
        op = pending[-1].op if pending[-1].dtype == "i32" and pending[-1] not in known else None
        if op and op not in seen:
            seen.add(op)
            pending += op.inputs
        elif pending.pop() and op:
            _learn(op, known)
    return known.get(x)


def _learn(op: Op, known: dict[Tensor, Dim]) -> None:
    if op.output.dtype == "i32" and op.output.row_size and all(x in known for x in op.inputs):
        value = _value(op, known)
        if value is not None and len(list(atoms(value))) <= LONGEST_FORMULA:
            known[op.output] = value


def _value(op: Op, known: Mapping[Tensor, Dim]) -> Dim | None:
    shape = op.output.shape
    match op:
        case Literal() if op.output.row_size == 1:
            return int(op.value.item())
        case Count():
            return op.value
        case Iota():
            return row_index(op.size)
        case Slice(axis=0):
            return _at_row(known[op.x], op.range.start + row_index(shape[0]) * op.range.step)
        case Slice():
            return known[op.x]
        case Reshape() if not _varies(known[op.x]):
            return known[op.x]
        case Reshape():
            parts, rest = divmod(prod(fixed_sizes(op.x.shape[1:])), prod(fixed_sizes(shape[1:])))
            return None if rest else _at_row(known[op.x], row_index(shape[0]) // parts)
        case Broadcast() | Map() if all(len(x.shape) == len(shape) for x in op.inputs if _varies(known[x])):
            return combine(op.fn, [known[x] for x in op.args]) if isinstance(op, Map) else known[op.x]
    return None


def _varies(value: Dim) -> bool:
    return any(isinstance(leaf, Symbol) and leaf.name == ROW for leaf in leaves(value))


def _at_row(value: Dim, row: Dim) -> Dim:
    return rebuild(value, lambda leaf: row if isinstance(leaf, Symbol) and leaf.name == ROW else of(leaf))
