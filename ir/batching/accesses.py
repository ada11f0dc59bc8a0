"""Which rows of each state tensor a call reads and writes, as functions of the position.

A read is followed through the ops that keep a state's rows apart, such as views and elementwise functions. It ends at
the op that chooses among the rows, or mixes them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple

from ..affine import Dim, least, most
from ..axes import axis_after
from ..graph import Op, StepGraph, Tensor
from ..ops import Attention, Concat, Cumsum, Gather, Matvec, Reduce, Reshape, Slice, Sweep, Windows, Write
from .ops import Bounded
from .positions import BATCHED_STEP, find_positions, over_rows

Rows = tuple[Dim | None, Dim | None]
ANY_ROW = (None, None)


class Path(NamedTuple):
    """How a value shows a state's rows: its index `i` along `axis` needs `span` rows, from `i * step + start`."""

    version: Tensor
    user: Op | None = None  # the op that takes the version itself
    axis: int = 0
    start: int = 0
    step: int = 1
    span: int = 1
    reduced: bool = False  # whether each row has been reduced, as a key is to its score
    cumulative: bool = False  # whether an index needs all earlier rows too


class Access(NamedTuple):
    path: Path
    op: Op | None  # none where the step returns it
    operand: Tensor  # a version of the state, or a function of one
    first: Dim | None  # none where nothing bounds it
    last: Dim | None
    writes: bool = False

    @property
    def state(self) -> Tensor:
        return self.path.version.storage


def find_accesses(graph: StepGraph) -> Iterator[Access]:
    """In the order of the ops."""
    positions = find_positions(graph)
    shown: dict[Tensor, dict[Path, None]] = defaultdict(dict)
    shown |= {x: {Path(x): None} for x in graph.declared if x.role == "state"}
    for op in graph.ops:
        for operand, x in enumerate(op.inputs):
            for path in shown.get(x, ()) if operand or not op.writes else ():
                path = path._replace(user=path.user or op)
                if x.shape and not isinstance(op, Bounded) and (further := _followed(op, operand, path)):
                    shown[op.output][further] = None
                    continue
                first, last = _indices_read(op, operand, path.axis, positions)
                if graph.name == BATCHED_STEP:
                    first, last = (None if end is None else over_rows(end)[n] for n, end in enumerate((first, last)))
                first = None if first is None or path.cumulative else first * path.step + path.start
                last = None if last is None else last * path.step + path.start + path.span - 1
                yield Access(path, op, x, first, last)
        if isinstance(op, Write):
            shown[op.output] = {Path(op.output): None}
            if op.value.row_size:
                row = positions.get(op.ids[0]) if op.index[:1] == (None,) else None
                yield Access(Path(op.target, op), op, op.target, row, row, writes=True)
    for x in graph.outputs:
        yield from (Access(path, None, x, *ANY_ROW) for path in shown.get(x, ()))


def _followed(op: Op, operand: int, path: Path) -> Path | None:
    if (axis := axis_after(op, operand, path.axis)) is None:
        return None
    start, step, span = path.start, path.step, path.span
    before, after = op.inputs[operand].shape[path.axis], op.output.shape[axis]
    match op:
        case Slice(range=(first, by, _)) if op.axis == path.axis:
            if not isinstance(first, int) or by < 1:
                return None
            start, step = start + first * step, step * by
        case Windows() if op.axis == path.axis:
            step, span = step * op.stride, span + step * (op.size - 1) * op.dilation
        case Concat() if op.axis == path.axis:
            if not isinstance(skipped := sum(x.shape[axis] for x in op.parts[:operand]), int):
                return None
            start -= skipped * step
        case Reshape() if before != after:
            assert isinstance(before, int) and isinstance(after, int)
            if not after or before % after:
                return None
            step, span = step * (before // after), span + step * (before // after - 1)
    reduced = path.reduced or isinstance(op, Matvec | Reduce)
    cumulative = path.cumulative or (isinstance(op, Cumsum) and op.axis == path.axis)
    return Path(path.version, path.user, axis, start, step, span, reduced, cumulative)


def _indices_read(op: Op, operand: int, axis: int, positions: Mapping[Tensor, Dim]) -> Rows:
    match op:
        case Gather() if not operand:
            row = positions.get(op.ids[axis - op.axis])
            return row, row
        case Sweep() if not operand:
            return op.first, op.end - 1
        case Attention() if operand in (1, 2) and axis == 0:
            return keys_seen(op, positions)
        case Attention() if (captured := operand - len(op.inputs) + len(op.captured)) >= 0:
            return _read_by_score(op, captured, axis, positions)
    return ANY_ROW


def keys_seen(op: Attention, positions: Mapping[Tensor, Dim]) -> Rows:
    """The first and the last. Either may lie outside the keys."""
    query, length = positions.get(op.pos), positions.get(op.length)
    first = query - op.window + 1 if query is not None and op.window else None
    last = query if op.causal else query + op.window - 1 if query is not None and op.window else None
    if length is None or (isinstance(length, int) and isinstance(size := op.keys.shape[0], int) and length >= size):
        return first, last
    return first, length - 1 if last is None else least(last, length - 1)


def _read_by_score(op: Attention, captured: int, axis: int, positions: Mapping[Tensor, Dim]) -> Rows:
    """A `score` function may read the rows of the query and of the key."""
    assert op.score is not None
    query, key, *stand_ins = op.score.params[2:]
    rows: dict[Tensor, Rows] = {key: keys_seen(op, positions)}
    for param, x in zip((query, *stand_ins), (op.pos, *op.captured), strict=True):
        rows[param] = (positions.get(x),) * 2
    table, read = stand_ins[captured], list[Rows]()
    for user in (user for user in op.score.ops if table in user.inputs):
        if not isinstance(user, Gather) or table in user.ids or not 0 <= axis - user.axis < len(user.ids):
            return ANY_ROW
        read.append(rows.get(user.ids[axis - user.axis], ANY_ROW))
    firsts, lasts = ([end for end in ends if end is not None] for ends in zip(*read or [ANY_ROW], strict=True))
    return reduce(least, firsts) if len(firsts) == len(read) > 0 else None, reduce(most, lasts) if len(lasts) == len(
        read
    ) > 0 else None
