"""Edits of intermediates, and the arguments of the step that loads them. `ir/edits.py` has their layout."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error, suggest
from lanec.ir.edits import ADD, EDIT_STEP, GIVEN, KEEP, REPLACE
from lanec.ir.graph import fixed_sizes

from .arguments import as_array
from .executor import Executor

Span = tuple[int, int]  # a first position, and the one after the last


@dataclass(frozen=True, eq=False)
class Edit:
    """Replaces the intermediates that `name` matches, or adds to them. `docs/api.md` describes the fields."""

    name: str
    _: KW_ONLY
    replace: Any = None
    add: Any = None
    positions: int | slice | Iterable[int] | None = None
    index: Any = ...


Edits = Edit | Iterable[Edit]


class Piece(NamedTuple):
    """What one edit does to one value, over one span or else everywhere."""

    span: Span | None
    index: Any
    replaces: bool
    operand: np.ndarray

    def apply(self, edit: np.ndarray) -> None:
        modes, operands = edit[0, ...], edit[1, ...]
        if self.replaces:
            modes[self.index], operands[self.index] = REPLACE, self.operand
        else:
            modes[self.index] = np.where(modes[self.index] == KEEP, ADD, modes[self.index])
            operands[self.index] += self.operand


def edit_call(lane: Executor, edits: Edits, pos: int) -> tuple[str, tuple[np.ndarray, ...]]:
    """The step and the arguments that give these edits, and no others, to a sequence at `pos`."""
    if not lane.model.options.edit:
        raise Error("this lane has no intermediate that can be edited", "compile it with `edit=`, and their names")
    spans_port, rows_port, *ports = lane.signature(EDIT_STEP).params
    shapes = {port.name.removesuffix(GIVEN): fixed_sizes(port.shape[1:]) for port in ports}
    pieces = _pieces_by_name(edits, shapes, pos, lane.context)
    cuts = {name: _cut(some) for name, some in pieces.items()}
    spans = np.zeros(fixed_sizes(spans_port.shape), np.int32)
    if (used := sum(map(len, cuts.values()))) > spans.shape[1]:
        message = f"these edits are for {used:,} positions or slices in all, and the lane holds {spans.shape[1]:,}"
        raise Error(message, "compile it with a larger `edit_positions`")
    rows, everywhere, first = np.zeros((max(used, 1), *fixed_sizes(rows_port.shape)), np.float32), [], 0
    for number, (name, shape) in enumerate(shapes.items(), 1):
        own, last = cuts[name], first + len(cuts[name])
        edit = np.zeros((len(own) + 1, 2, *shape), np.float32)  # the last is for all other positions
        for piece in pieces[name]:
            covered = slice(*(bisect_left(own, (end,)) for end in piece.span)) if piece.span else slice(None)
            for each in edit[covered]:
                piece.apply(each)
        spans[0, first:last], spans[1:, first:last] = number, np.reshape(own, (-1, 2)).T
        rows[first:last, :, : prod(shape)] = edit[:-1].reshape(len(own), 2, prod(shape))
        everywhere.append(edit[-1].copy())
        first = last
    return EDIT_STEP, (spans, rows, *everywhere)


def _pieces_by_name(
    edits: Edits, shapes: Mapping[str, tuple[int, ...]], pos: int, context: int
) -> dict[str, list[Piece]]:
    pieces: dict[str, list[Piece]] = {name: [] for name in shapes}
    for edit in edits if isinstance(edits, Iterable) else [edits]:
        if not isinstance(edit, Edit) or not isinstance(edit.name, str):
            raise Error(f"an edit cannot be {edit!r:.80}", 'give `lanec.Edit("name", add=vector)`, or a list of those')
        if (edit.replace is None) == (edit.add is None):
            raise Error(f"the edit of `{edit.name}` needs either `replace` or `add`", "give one of them")
        if not (names := [name for name in shapes if fnmatchcase(name, edit.name)]):
            hint = suggest(edit.name, shapes, "") or f"the first of its {len(shapes)} is `{next(iter(shapes))}`"
            raise Error(f"`{edit.name}` is not among the names that this lane was compiled to `edit`", hint)
        spans = _spans(edit.positions, pos, context)
        for name in names:
            pieces[name] += _pieces(edit, spans, name, shapes[name])
    return pieces


def _spans(positions: object, pos: int, context: int) -> list[Span] | None:
    if positions is None:
        return None
    if isinstance(positions, slice):
        if positions.step not in (None, 1):
            raise Error("a slice of `positions` cannot have a step", "list the positions, as `range` does")
        start = whole("positions", 0 if positions.start is None else positions.start, 0, context - 1)
        spans = [(start, context if positions.stop is None else whole("positions", positions.stop, start + 1, context))]
    else:
        positions = positions.tolist() if hasattr(positions, "tolist") else positions  # from NumPy or torch
        listed = positions if isinstance(positions, Iterable) else [positions]
        spans = [(at := whole("positions", each, 0, context - 1), at + 1) for each in listed]
    for _, stop in spans:
        if stop <= pos:
            raise Error(f"position {stop - 1} has already run", f"roll the sequence back to {stop - 1}, and then edit")
    return spans


def _pieces(edit: Edit, spans: list[Span] | None, name: str, shape: tuple[int, ...]) -> list[Piece]:
    try:
        part = np.broadcast_to(False, shape)[edit.index].shape
    except (IndexError, TypeError, ValueError) as error:
        raise Error(f"`index` does not fit `{name}`, whose shape is {list(shape)}", str(error)) from None
    field = "add" if edit.replace is None else "replace"
    given = as_array(field, _numbers(getattr(edit, field)), "f32")
    listed = spans is not None and not isinstance(edit.positions, slice)
    count = 1 if spans is None else len(spans)
    try:
        operands = np.broadcast_to(given, (count, *part)) if listed else np.broadcast_to(given, part)[None]
    except ValueError:
        each = f"{[count, *part]} for one at each position" if listed else "list `positions`, and give a row for each"
        message = f"`{field}` has the shape {list(given.shape)}, which does not fit `{name}`"
        raise Error(message, f"give {list(part)}, or {each}") from None
    places = [None] if spans is None else spans
    return [Piece(span, edit.index, field == "replace", x) for span, x in zip(places, operands, strict=True)]


def _numbers(value: Any) -> Any:
    """A steering vector often comes from torch: on a device, in bf16, or with a gradient."""
    return value.detach().cpu().float() if hasattr(value, "detach") else value


def _cut(pieces: list[Piece]) -> list[Span]:
    """The pieces' spans in order, cut where they overlap."""
    spans = [piece.span for piece in pieces if piece.span]
    starts, stops = sorted(start for start, _ in spans), sorted(stop for _, stop in spans)
    ends = sorted({*starts, *stops})
    return [(start, stop) for start, stop in pairwise(ends) if bisect_left(starts, stop) > bisect_left(stops, stop)]
