"""Axes whose length is a function of the position, as in `keys[:pos + 1]`.

In the graph such an axis has the most elements that it ever can, and whatever mixes them is masked. The optimizer then
finds the length again from the mask, as it does for one that a program writes itself.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import inf

import numpy as np

from lanec.base.errors import Error
from lanec.ir.affine import Dim, Opaque, Symbol, nominal, of
from lanec.ir.axes import axis_after
from lanec.ir.batching.positions import POS, always_equal, extremes, greater, lesser, position, position_of
from lanec.ir.builder import Builder
from lanec.ir.graph import NUMPY_TYPES, Op, Range, Tensor, along
from lanec.ir.indices import index_tensor
from lanec.ir.ops import Attention, Check, Concat, Count, Gather, Iota, Map, Matvec, Reduce, Slice, TopK
from lanec.ir.passes.rewrite import under_views

from .values import Value, describe, size_of

MASK_INSTEAD = "keep the whole axis, and mask it: `where(arange(context) <= pos, x, 0)`"


class _Plain(Builder):
    """Adds ops as they are, whatever their operands' lengths."""

    def __init__(self, add: Callable[[Op], Tensor]) -> None:
        super().__init__()
        self._add = add

    def add(self, op: Op) -> Tensor:
        return self._add(op)


class Lengths:
    """Of one step's tensors. Only a step that has a position can have any."""

    def __init__(self, add: Callable[[Op], Tensor], pos: Tensor | None = None, context: int = 0) -> None:
        self._plain = _Plain(add)
        self._known: dict[Tensor, Dim] = {pos: position(context)} if pos else {}
        self.of: dict[Tensor, Mapping[int, Dim]] = {}  # by axis

    def formula(self, value: Value, what: str, hint: str = MASK_INSTEAD) -> Dim:
        """An integer, a row count, or a scalar that is a function of those and of the position."""
        if not isinstance(value, Tensor):
            return size_of(value, what)
        if value.shape or not self._known or (found := position_of(value, self._known)) is None:
            message = f"{what} must be known at compile time or follow from `pos`, but is {describe(value)}"
            raise Error(message, hint)
        return found

    def room(self, size: Value, what: str) -> Dim:
        """The size that an axis of this length has in the graph."""
        length = self.formula(size, what)
        return max(0, extremes(length)[1]) if isinstance(size, Tensor) else length

    def value(self, length: Dim) -> Tensor:
        return index_tensor(self._plain, length, self._leaf)

    def _leaf(self, leaf: Symbol | Opaque) -> Tensor:
        is_pos = isinstance(leaf, Symbol) and leaf.name == POS
        return next(iter(self._known)) if is_pos else self._plain.add(Count(of(leaf)))

    def size(self, x: Tensor, axis: int) -> Dim | Tensor:
        return self.value(self.of[x][axis]) if axis in self.of.get(x, ()) else x.shape[axis]

    def shape(self, x: Tensor) -> tuple[Dim | Tensor, ...]:
        return tuple(self.size(x, axis) for axis in range(len(x.shape))) if x in self.of else x.shape

    def sliced(self, x: Tensor, axis: int, start: Dim | None, stop: Dim | None, step: int) -> Tensor:
        """Bounds are clipped to the axis. Only those known at compile time count from its end."""
        if not isinstance(x.shape[axis], int):
            raise Error("a row count's axis cannot be sliced by the position", "index it with ids, or mask it")
        size = self.of.get(x, {}).get(axis, x.shape[axis])
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def clipped(end: Dim | None, default: Dim) -> Dim:
            if end is None:
                return default
            return lesser(greater(end + size if isinstance(end, int) and end < 0 else end, low), high)

        first, end = (
            (clipped(start, low), clipped(stop, high)) if step > 0 else (clipped(start, high), clipped(stop, low))
        )
        length = greater((end - first if step > 0 else first - end) + abs(step) - 1, 0) // abs(step)
        b, (fewest, room) = self._plain, extremes(length)
        room = min(room, -(-nominal(x.shape[axis]) // abs(step)))
        if isinstance(first, int) and 0 <= first + (room - 1) * step < nominal(x.shape[axis]):
            part = b.add(Slice(x, axis, Range(first, step, room)))
        else:  # the spare ids repeat the last, so that nothing past it is read
            places = b.map("minimum", b.add(Iota(room)), self.value(greater(length - 1, 0)))
            ids = b.map("add", self.value(first), places if step == 1 else b.map("mul", places, b.literal(step, "i32")))
            part = b.add(Gather(x, (ids,), axis))
        others = {other: n for other, n in self.of.get(x, {}).items() if other != axis}
        if lengths := others if fewest == room else {**others, axis: length}:
            self.of[part] = lengths
        return part

    def padded(self, x: Tensor, axis: int, fill: float) -> Tensor:
        """With `fill` past its length along an axis, which it then has no more."""
        if axis not in self.of.get(x, ()):
            return x
        b, lengths = self._plain, dict(self.of[x])
        places = b.reshape(b.add(Iota(x.shape[axis])), (x.shape[axis], *(1 for _ in x.shape[axis + 1 :])))
        if x.dtype != "f32" and abs(fill) == inf:
            fill = np.iinfo(NUMPY_TYPES[x.dtype]).max if fill > 0 else np.iinfo(NUMPY_TYPES[x.dtype]).min
        x = b.map("where", b.map("lt", places, self.value(lengths.pop(axis))), x, b.literal(fill, x.dtype))
        if lengths:
            self.of[x] = lengths
        return x

    def add(self, op: Op) -> Tensor:
        """An op of which some operand has such an axis."""
        if isinstance(op, Concat) and any(op.axis in self.of.get(x, ()) for x in op.parts):
            return self._joined(op)
        met: dict[int, Dim] = {}  # two lengths that meet may have other sizes, which would make a poor message
        for x in op.inputs if isinstance(op, Map) else ():
            for axis, length in self.of.get(x, {}).items():
                _agree(met.setdefault(axis - len(x.shape), length), length, op)
        op, lengths = op.with_inputs(self._masked(op)), dict[int, Dim]()
        output = self._plain.add(op)
        for operand, x in enumerate(op.inputs):
            for axis, length in self.of.get(x, {}).items():
                moved = axis_after(op, operand, axis)
                if moved is None and _may_end(op, operand, axis):
                    continue
                if moved is None or output.shape[moved] != x.shape[axis]:
                    raise Error(f"`{op.label}` cannot take an axis of length `{text(length)}`", MASK_INSTEAD)
                _agree(lengths.setdefault(moved, length), length, op)
        if lengths:
            self.of[output] = lengths
        return output

    def _masked(self, op: Op) -> Sequence[Tensor]:
        b = self._plain
        match op:
            case Reduce() | TopK():
                return [self.padded(op.x, op.axis, {"sum": 0, "min": inf}.get(op.label, -inf))]
            case Check(x):
                for axis in list(self.of[x]):
                    x = self.padded(x, axis, op.low)
                return [x]
            case Matvec():
                last = [(x, len(x.shape) - 1) for x in op.inputs]
                ends = [self.of[x][axis] for x, axis in last if axis in self.of.get(x, ())]
                if ends:
                    _agree(ends[0], ends[-1], op)
                # A view of memory stays as it is, so that it can be read in place. Its spare rows are multiplied by 0.
                computed = [x for x, axis in last if axis in self.of.get(x, ()) and under_views(x).storage.op]
                return [self.padded(x, axis, 0) if x in computed or not computed else x for x, axis in last]
            case Gather(x, ids, first):
                for axis, index in enumerate(ids, first):
                    if axis in self.of.get(x, ()) and not isinstance(under_views(index).op, Iota):
                        inside = self._added(Map((index, self.value(self.of[x][axis])), "lt"))
                        message = f"an index is outside an axis of length `{text(self.of[x][axis])}`"
                        self._added(Check(self._added(Map((inside,), "i32")), 1, 1, message, "keep it below that"))
            case Attention() if ends := [self.of[x][0] for x in op.attended if 0 in self.of.get(x, ())]:
                _agree(ends[0], ends[-1], op)
                return along(op.inputs, 4, b.map("minimum", op.length, self.value(ends[0])))  # type: ignore
        return op.inputs

    def _added(self, op: Op) -> Tensor:
        return self._plain.add(op) if self.of.keys().isdisjoint(op.inputs) else self.add(op)

    def _joined(self, op: Concat) -> Tensor:
        """A part that follows one of these moves up to where that ends."""
        b, axis, joined = self._plain, op.axis, op.parts[0]
        for part in op.parts[1:]:
            before, own = (self.of.get(x, {}).get(axis, x.shape[axis]) for x in (joined, part))
            others = {**self.of.get(joined, {}), **self.of.get(part, {})}
            whole = b.add(Concat((joined, part), axis))
            if (spare := joined.shape[axis] - before) != 0:
                places = b.add(Iota(whole.shape[axis]))
                moved = b.map(
                    "where", b.map("lt", places, self.value(before)), places, b.map("add", places, self.value(spare))
                )
                whole = b.add(Gather(whole, (moved,), axis))
            joined = whole
            self.of[joined] = {**others, axis: before + own}
        return joined


def _may_end(op: Op, operand: int, axis: int) -> bool:
    """Whether the op keeps within the axis's length by itself."""
    if isinstance(op, Attention):
        return (operand in (1, 2) and axis == 0) or operand > 5
    return isinstance(op, Matvec) or (isinstance(op, Gather) and not operand)


def _agree(one: Dim, other: Dim, op: Op) -> None:
    if not always_equal(one, other):
        message = f"`{op.label}` cannot match axes of lengths `{text(one)}` and `{text(other)}`"
        raise Error(message, "slice both with the same bounds")


def text(length: Dim) -> str:
    return str(length).replace("#", "")
