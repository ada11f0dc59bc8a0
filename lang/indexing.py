"""Subscripts, read and written, as in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lanec.base.errors import Error
from lanec.base.units import counted
from lanec.ir.affine import Affine, Dim, at_least_zero, leaves
from lanec.ir.batching.positions import POS
from lanec.ir.builder import check_shape
from lanec.ir.graph import Range, Shape, Tensor, shape_text
from lanec.ir.ops import Iota, broadcast_shapes

from .emitter import I32_MAX, Emitter
from .values import Value, describe, integer, size_of

EVERYTHING = slice(None)
BY_IDS = "for a run-time start, index with ids: `x[start + arange(n)]`"


@dataclass
class Selection:
    """What a subscript picks from a tensor."""

    parts: list[Range | Tensor]  # for each axis
    kept: list[int]  # the axes that slices keep
    ids_shape: Shape  # of the index tensors, broadcast together
    ids_at: int  # how many of the kept axes come before `ids_shape` in the result
    shape: Shape  # of the result

    @property
    def chosen(self) -> list[int]:
        return [axis for axis, part in enumerate(self.parts) if isinstance(part, Tensor)]

    def sizes(self, axes: Sequence[int]) -> Shape:
        return tuple(part.size for part in (self.parts[axis] for axis in axes) if isinstance(part, Range))


def read(b: Emitter, x: Tensor, items: Sequence[Value], name: str) -> Tensor:
    """`x[*items]`. Messages call `x` by `name`."""
    if x in b.lengths.of or any(map(_has_run_time_bound, items)):
        x, items = _by_position(b, x, _expanded(items, x.shape, name), name)
    selection = _select(b, x.shape, items, name)
    for axis, part in enumerate(selection.parts):
        if isinstance(part, Range):
            x = b.slice(x, axis, part)
    if chosen := selection.chosen:
        left = sorted(selection.kept + chosen)
        x = b.reshape(x, tuple(x.shape[axis] for axis in left))
        at = selection.ids_at if selection.ids_shape else left.index(chosen[0])
        order = selection.kept[:at] + chosen + selection.kept[at:]
        x = b.transpose(x, [left.index(axis) for axis in order])
        x = b.gather(x, [part for part in selection.parts if isinstance(part, Tensor)], at, name)
    return b.reshape(x, selection.shape)


def _has_run_time_bound(item: Value) -> bool:
    return isinstance(item, slice) and (isinstance(item.start, Tensor) or isinstance(item.stop, Tensor))


def _by_position(b: Emitter, x: Tensor, items: list[Value], name: str) -> tuple[Tensor, list[Value]]:
    """Takes the slices that depend on the position. Gives the rest of the subscript."""
    places = (place for place, item in enumerate(items) if item is not None and item is not ...)
    for axis, place in enumerate(places):
        item, length = items[place], b.lengths.of.get(x, {}).get(axis)
        if _has_run_time_bound(item) or (length is not None and isinstance(item, slice) and item != EVERYTHING):
            ends = (item.start, item.stop)
            start, stop = (end if end is None else b.lengths.formula(end, "a slice bound", BY_IDS) for end in ends)
            count = 0 if start is None or stop is None or item.step is not None else stop - start
            if isinstance(count, Affine) and all(leaf[0] != POS for leaf in leaves(count)):  # as in `pos:pos + T`
                x = b.gather(x, [b.map("add", b.tensor(item.start), b.add(Iota(at_least_zero(count))))], axis, name)
            else:
                x = b.lengths.sliced(x, axis, start, stop, _step(item))
            items[place] = EVERYTHING
        elif length is not None and type(item) is int:
            items[place] = b.lengths.value(length + item if item < 0 else item)
    return x, items


def write(b: Emitter, target: Tensor, items: Sequence[Value], value: Value) -> Tensor:
    """The next version of `target`, after `target[*items] := value`."""
    name = target.storage.name
    selection = _select(b, target.shape, items, name)
    x = stored(b, value, target, selection.shape)
    if b.taken:
        x = b.map("where", b.taken.flag, x, read(b, target, items, name))
    kept, at, rank = selection.sizes(selection.kept), selection.ids_at, len(selection.ids_shape)
    if at and rank:
        x = b.reshape(x, (*kept[:at], *selection.ids_shape, *kept[at:]))
        x = b.transpose(x, [*range(at, at + rank), *range(at), *range(at + rank, len(x.shape))])
    parts, lead = selection.parts, selection.ids_shape
    if not rank and kept and isinstance(kept[0], Affine) and selection.kept[0] > 0:
        # As a range, the rows would follow the axes of size 1 before them. As ids, they lead.
        rows = parts[selection.kept[0]]
        assert isinstance(rows, Range)
        parts[selection.kept[0]], lead = b.range_ids(rows), (rows.size,)
    return b.write(target, b.reshape(x, (*lead, *selection.sizes(range(len(parts))))), parts)


def stored(b: Emitter, value: Value, target: Tensor, shape: Shape) -> Tensor:
    """`value` with the type of `target`, broadcast to `shape`."""
    name = target.storage.name
    if b.dtype_of(value, target) != target.dtype:
        given, dtype = b.dtype_of(value), target.dtype
        hint = f"convert with `{dtype}(…)`, which {'truncates' if given == 'f32' else 'wraps'}"
        raise Error(f"cannot write `{given}` into `{name}`, which is `{dtype}`", hint)
    return b.spread(b.tensor(value, target.dtype), shape, f"the value for `{name}`")


def pick(b: Emitter, sequence: tuple[Value, ...] | str, items: Sequence[Value], name: str) -> Value:
    """An item or a slice of a list or a string."""
    if len(items) != 1:
        raise Error(
            f"`{name}` is {describe(sequence)}, and takes one index", "index it one level at a time, as in `xs[i][j]`"
        )
    if isinstance(items[0], slice):
        ends = items[0].start, items[0].stop
        start, stop = (None if end is None else integer(end, "a slice bound") for end in ends)
        part = sequence[start : stop : _step(items[0])]
        b.spend(len(part) // 8)
        return part
    index = integer(items[0], "an index into a list")
    if not -len(sequence) <= index < len(sequence):
        raise _outside(index, len(sequence), name)
    return sequence[index]


def _select(b: Emitter, shape: Shape, items: Sequence[Value], name: str) -> Selection:
    parts: list[Range | Tensor] = []
    kept: list[int] = []
    result: list[Dim] = []
    # Where each index that is not a slice stands: among the items, in the result, and among the kept axes.
    places: list[tuple[int, int, int]] = []
    for position, item in enumerate(_expanded(items, shape, name)):
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            part = _range(b, item, shape[len(parts)], name)
            kept.append(len(parts))
            parts.append(part)
            result.append(part.size)
        elif item is not ...:
            places.append((position, len(result), len(kept)))
            parts.append(_index(b, item, shape[len(parts)], name))
    ids_shape = broadcast_shapes(*(part.shape for part in parts if isinstance(part, Tensor)))
    # NumPy's rule: the ids' axes stand where the indices did if those are side by side, and otherwise first.
    together = places and places[-1][0] - places[0][0] == len(places) - 1
    _, in_result, ids_at = places[0] if together else (0, 0, 0)
    result[in_result:in_result] = ids_shape
    check_shape(tuple(result))
    return Selection(parts, kept, ids_shape, ids_at, tuple(result))


def _expanded(items: Sequence[Value], shape: Shape, name: str) -> list[Value]:
    """The items with a slice for each axis left out. `...` stays, since it separates indices even when it is empty."""
    gaps = [position for position, item in enumerate(items) if item is ...]
    if len(gaps) > 1:
        raise Error("a subscript can have only one `...`", "write `:` for each axis that is kept whole")
    used = sum(item is not None and item is not ... for item in items)
    if used > len(shape):
        message = f"`{name}` has shape {shape_text(shape)}, and cannot take {counted(used, 'index', 'indices')}"
        raise Error(message, "give at most one index for each axis")
    at = gaps[0] if gaps else len(items)
    return [*items[:at], *[EVERYTHING] * (len(shape) - used), *items[at:]]


def _index(b: Emitter, item: Value, size: Dim, name: str) -> Range | Tensor:
    if isinstance(item, Affine) or type(item) is int:
        return Range(_position(b, item, size, name), 1, 1)
    return b.ids(from_the_start(b, item, size, name))


def from_the_start(b: Emitter, ids: Value, size: Dim, name: str) -> Value:
    """Checks compile-time indices, in lists too, and converts those that count from the end."""
    if isinstance(ids, tuple):
        b.spend(len(ids))
        return tuple(from_the_start(b, item, size, name) for item in ids)
    return _position(b, ids, size, name) if type(ids) is int else ids


def _position(b: Emitter, index: Dim, size: Dim, name: str) -> Dim:
    if isinstance(index, int) and isinstance(size, int):
        if not -size <= index < size:
            raise _outside(index, size, name)
        return index % size
    position = size + index if isinstance(index, int) and index < 0 else index
    for room in (position, size - 1 - position):
        message = f"index {index} is outside `{name}`, whose axis has size {size}"
        b.require(room, message, "pass a number of rows that keeps it inside")
    return position


def _outside(index: int, size: int, name: str) -> Error:
    hint = f"a compile-time index lies in {-size}..{size - 1}" if size else "it is empty"
    return Error(f"index {index} is outside `{name}`, whose axis has size {size}", hint)


def _step(item: slice) -> int:
    return 1 if item.step is None else nonzero_step(item.step, "a slice's step")


def nonzero_step(step: Value, what: str = "the step") -> int:
    if integer(step, what) == 0:
        raise Error(f"{what} cannot be zero", "leave it out to take every element")
    return step


def _range(b: Emitter, item: slice, size: Dim, name: str) -> Range:
    if item == EVERYTHING:
        return Range(0, 1, size)
    step = _step(item)
    start, stop = (_bound(b, end, size, name) for end in (item.start, item.stop))
    if isinstance(size, int) and not isinstance(start, Affine) and not isinstance(stop, Affine):
        taken = range(size)[start:stop:step]
        return Range(taken.start if taken else 0, step if len(taken) > 1 else 1, len(taken))
    step = max(-I32_MAX, min(step, I32_MAX))
    if step > 0:
        return _forward(start, stop, step, size)
    first, _, count = _forward(_mirrored(start, size), _mirrored(stop, size), -step, size)
    return Range(size - 1 - first, step, count)


def _bound(b: Emitter, end: Value, size: Dim, name: str) -> Dim | None:
    if end is None:
        return None
    if isinstance(end, Tensor):
        raise Error(f"a slice that is written must have compile-time bounds, but one is {describe(end)}", BY_IDS)
    bound = size_of(end, "a slice bound")
    if isinstance(bound, int):
        return bound if isinstance(size, int) else max(-I32_MAX, min(bound, I32_MAX))
    for room in (bound, size - bound):
        message = f"the slice bound `{bound}` is outside `{name}`, whose axis has size {size}"
        b.require(room, message, "pass a number of rows that keeps it inside")
    return bound


def _mirrored(end: Dim | None, size: Dim) -> Dim | None:
    """The same place in the reversed axis."""
    if end is None:
        return None
    return -1 - end if isinstance(end, int) else at_least_zero(size - 1 - end)


def _forward(start: Dim | None, stop: Dim | None, step: int, size: Dim) -> Range:
    """A slice where row counts take part. The formulas are chosen to have tight bounds."""
    first: Dim = start or 0
    if isinstance(first, int) and first < 0:
        length = _least(-first, size)
        first = at_least_zero(size + first)
    else:
        length = size - first
    if isinstance(stop, Affine):
        length = stop - first
    elif stop is not None:
        length = length + stop if stop < 0 else _least(stop, size) - first
    return Range(first, step, (at_least_zero(length) + step - 1) // step)


def _least(number: int, size: Dim) -> Dim:
    low = at_least_zero(number - size)
    return size if low == number - size else number - low
