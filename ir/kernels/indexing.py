"""Turns inlined ops into scalar expressions. Views become index arithmetic."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import prod

from ..affine import MAX_ROWS, Dim, Symbol, at_least_zero, bounds, nominal, of
from ..batching.ops import Bounded, Guarded, Latest, Ring
from ..batching.positions import CALL_COUNT, START
from ..graph import Op, Shape, Tensor, along
from ..ops import Broadcast, Concat, Copy, Count, Gather, Iota, Literal, Map, Reshape, Slice, Transpose, Windows
from .expr import Expr, Load, Position, apply, as_index, choose, constant, remember
from .storage import flat_index, strides

Index = tuple[Dim, ...]

CALLS = of(Symbol(CALL_COUNT, 1, MAX_ROWS))
ALONE = at_least_zero(2 - CALLS)  # 1 if a call is its sequence's only one in the batch


class Reader:
    """Builds the expressions of one stage, and gives a slot to each tensor that they load."""

    def __init__(self, out: Tensor, inlined: Collection[Tensor], known: Mapping[Tensor, Expr | Tensor]) -> None:
        self.slots = {out.storage: 0}
        self._inlined = inlined
        self._known = known  # scalars that are positions, and stand-ins for other tensors
        self.looks_back = False  # whether it reads what other rows of the batch write
        self.key: Dim | None = None  # where attention takes a ring in the order of its positions: a key's position

    def slot(self, x: Tensor) -> int:
        return self.slots.setdefault(x.storage, len(self.slots))

    def read(self, x: Tensor, at: Index) -> Expr:
        """The element of `x` at an index, which may have more axes than `x`, as in broadcasting."""
        if not x.row_size:
            return constant(0, x.dtype)
        known = self._known.get(x)
        if known is not None:
            return self.read(known, at) if isinstance(known, Tensor) else known
        at = tuple(0 if size == 1 else i for size, i in zip(x.shape, at[len(at) - len(x.shape) :], strict=True))
        if x in self._inlined:
            assert x.op is not None
            return self.compute(x.op, at)
        return Load(self.slot(x), at, x.dtype)

    def compute(self, op: Op, at: Index) -> Expr:
        """The element of an op's output at an index."""
        match op:
            case Literal():
                return constant(op.value.item(), op.dtype)
            case Iota():
                return Position(at[0])
            case Count(value):
                return Position(value)
            case Map(args, fn):
                return apply(fn, args[-1].dtype, tuple(self.read(x, at) for x in args))
            case Guarded(x, pos, every):
                self.looks_back = True
                beyond = at[0] - self._position(pos) // every - 1 - ALONE * nominal(x.shape[0])
                return choose(beyond, lambda: self.read(x, at), lambda: constant(0, x.dtype))
            case Bounded(x):
                self.looks_back |= op.looks_back
                return self.read(x, at)
            case Latest(x, own, pos, every):
                ahead, other = at[0] - self._position(pos) // every, lambda: self.read(x, at)
                if isinstance(x.op, Guarded):
                    return choose(ahead, other, lambda: choose(ahead - 1, lambda: self.read(own, at[1:]), other))
                return choose(ahead, other, lambda: self.read(own, at[1:]))
            case Ring():
                return self._ring(op, at)
            case Broadcast(x) | Copy(x):
                return self.read(x, at)
            case Reshape(x, shape):
                return self.read(x, _regroup(at, shape, x.shape))
            case Transpose(x, axes):
                return self.read(x, tuple(at[axes.index(axis)] for axis in range(len(at))))
            case Slice(x, axis, part):
                return self.read(x, along(at, axis, part.start + at[axis] * part.step))
            case Windows(x, axis):
                return self.read(x, (*at[:axis], at[axis] * op.stride + at[axis + 1] * op.dilation, *at[axis + 2 :]))
            case Concat(parts, axis):
                return self._piece([x for x in parts if x.shape[axis] != 0], axis, at)
            case Gather(table, ids, axis):
                end = axis + len(at) - len(table.shape) + len(ids)
                sizes = table.shape[axis : axis + len(ids)]
                chosen = (as_index(self.read(x, at[axis:end]), size) for x, size in zip(ids, sizes, strict=True))
                return self.read(table, (*at[:axis], *chosen, *at[end:]))
        raise AssertionError(f"`{op.kind}` has no scalar form")

    def _position(self, pos: Tensor) -> Dim:
        known = self.read(pos, ())
        assert isinstance(known, Position)
        return known.value

    def _ring(self, op: Ring, at: Index) -> Expr:
        """A row comes from the call that wrote it last: from the ring, unless that call is in this batch."""
        self.looks_back = True
        pos, size = self._position(op.pos), nominal(op.x.shape[0])
        last = pos - op.lag
        written = self.key if self.key is not None and self.key % size == at[0] else last - (last - at[0]) % size
        call = written - of(Symbol(START, 0, bounds(pos)[1]))
        own = tuple(0 if size == 1 else i for size, i in zip(op.value.shape, at[1:], strict=True))
        fresh, nothing = Load(self.slot(op.value), (call, *own), op.x.dtype), constant(0, op.x.dtype)
        return choose(call, lambda: self.read(op.x, at), lambda: choose(call - CALLS, lambda: fresh, lambda: nothing))

    def _piece(self, parts: Sequence[Tensor], axis: int, at: Index) -> Expr:
        if len(parts) == 1:
            return self.read(parts[0], at)
        half = len(parts) // 2
        beyond = at[axis] - sum(x.shape[axis] for x in parts[:half])
        return choose(
            beyond,
            lambda: self._piece(parts[:half], axis, at),
            lambda: self._piece(parts[half:], axis, along(at, axis, beyond)),
        )


@remember
def _regroup(at: Index, shape: Shape, base: Shape) -> Index:
    """The index in `base` of the element at `at` in its reshape to `shape`."""
    if shape and base and shape[0] == base[0] and prod(shape[1:]) == prod(base[1:]):
        return (at[0], *_regroup(at[1:], shape[1:], base[1:]))
    flat = flat_index(at, shape)
    parts = [flat // stride for stride in strides(base)]
    return tuple(
        i % size if axis and isinstance(size, int) else i
        for axis, (i, size) in enumerate(zip(parts, base, strict=True))
    )
