"""The built-ins that work along an axis."""

from __future__ import annotations

from functools import partial, reduce
from math import inf

import numpy as np

from lanec.base.errors import Error
from lanec.ir.affine import Dim
from lanec.ir.graph import Range, Tensor, shape_text
from lanec.ir.ops import Cumsum, Gather, Iota, Reduce, Rfft, TopK

from .elementwise import extreme
from .emitter import Emitter
from .indexing import from_the_start
from .operators import binary
from .shapes import transpose
from .values import NUMBERS, Value, axis_of, describe, integer, truth

REDUCTIONS = ("sum", "mean", "max", "min", "argmax")
LAST = object()  # not -1, so that `max(n, -1)` is seen to have a second argument


def reduction(fn: str, b: Emitter, x: Value, axis: Value = LAST, keepdims: Value = False) -> Value:
    """`axis` may be a list of axes, or `none` for all."""
    keep = truth(keepdims, "`keepdims`")
    if axis is LAST:
        axis = -1
    elif fn in ("max", "min") and axis is not None and (isinstance(axis, Tensor | float) or _is_scalar(x)):
        message = f"`{fn}` cannot reduce {describe(x)} with {describe(axis)} as the axis"
        raise Error(message, f"`{fn}imum(a, b)` compares two values")
    numbers = x if isinstance(x, tuple) else (x,)
    if numbers and all(isinstance(item, NUMBERS) for item in numbers) and axis in (-1, 0, None):
        result = _of_numbers(fn, b, numbers)
        return b.tensor((result,)) if keep and isinstance(x, tuple) else result
    x = b.tensor(x, "f32" if fn == "mean" else b.number_type(x))
    if not x.shape:
        return reduction(fn, b, b.reshape(x, (1,)), axis)
    axes = _axes(axis, len(x.shape))
    if fn == "argmax" and len(axes) != 1:
        raise Error("`argmax` takes one axis", "reshape the axes into one first")
    shape, sizes = x.shape, b.lengths.shape(x)
    for along in axes:
        if fn not in ("sum", "mean") and not isinstance(shape[along], int):
            b.require(shape[along] - 1, f"`{fn}` of no rows has no value", "pass more rows")
        x = b.add(Reduce(x, "sum" if fn == "mean" else fn, along))
    if fn == "mean":
        x = b.map("div", x, b.tensor(reduce(partial(binary, b, "*"), (sizes[along] for along in axes), 1), "f32"))
    return x if keep else b.reshape(x, tuple(size for along, size in enumerate(shape) if along not in axes))


def _is_scalar(x: Value) -> bool:
    return not x.shape if isinstance(x, Tensor) else not isinstance(x, tuple)


def _of_numbers(fn: str, b: Emitter, numbers: tuple[float, ...]) -> Value:
    b.spend(2 * len(numbers))
    if fn == "argmax":
        return int(np.argmax([float(number) for number in numbers]))
    if fn in ("max", "min"):
        return reduce(lambda x, y: extreme(f"{fn}imum", b, x, y), numbers)
    total = binary(b, "+", sum(numbers), 0)
    return total / len(numbers) if fn == "mean" else total


def _axes(axis: Value, rank: int) -> list[int]:
    if axis is None:
        return list(range(rank))[::-1]
    axes = [axis_of(item, rank) for item in (axis if isinstance(axis, tuple) else (axis,))]
    if len(set(axes)) != len(axes):
        raise Error("an axis is given twice", "name each axis once")
    return sorted(axes, reverse=True)


def cumsum(b: Emitter, x: Value, axis: Value = -1) -> Tensor:
    x = b.tensor(x, b.number_type(x))
    return b.add(Cumsum(x, axis_of(axis, len(x.shape))))


def top_k(b: Emitter, x: Value, k: Value, axis: Value = -1) -> tuple[Tensor, Tensor]:
    x = b.tensor(x, b.number_type(x))
    axis, k = axis_of(axis, len(x.shape)), integer(k, "`k`")
    if not isinstance(x.shape[axis], int):
        b.require(x.shape[axis] - k, f"cannot take the top {k} of fewer rows", "pass more rows")
    x = b.lengths.padded(x, axis, -inf)
    ids = b.add(TopK(x, k, axis))
    return _along(b, x, ids, axis), ids


def take_along(b: Emitter, x: Value, ids: Value, axis: Value = -1) -> Tensor:
    x = b.tensor(x)
    axis = axis_of(axis, len(x.shape))
    name = x.storage.name if x.storage.op is None else "take_along(x, …)"
    ids = b.ids(from_the_start(b, ids, x.shape[axis], name))
    if axis and len(ids.shape) == len(x.shape):
        ids = b.with_rows(ids, x.shape[0])
    # The shapes are matched from the last axis, as in broadcasting.
    for back in range(1, min(len(x.shape), len(ids.shape)) + 1):
        sizes = x.shape[-back], ids.shape[-back]
        if back != len(x.shape) - axis and 1 not in sizes and sizes[0] != sizes[1]:
            message = f"cannot take ids {shape_text(ids.shape)} along axis {axis} of {shape_text(x.shape)}"
            raise Error(message, "their other axes must be equal or 1")
    b.check_index(ids, x.shape[axis], name)
    return _along(b, x, ids, axis)


def _along(b: Emitter, x: Tensor, ids: Tensor, axis: int) -> Tensor:
    def counting(along: int, size: Dim) -> Tensor:
        return b.reshape(b.add(Iota(size)), (size, *(1 for _ in x.shape[along + 1 :])))

    every = [ids if along == axis else counting(along, size) for along, size in enumerate(x.shape)]
    return b.add(Gather(x, tuple(every), 0))


def rfft(b: Emitter, x: Value, axis: Value = -1) -> tuple[Tensor, ...]:
    """The real parts, and the imaginary ones."""
    both = b.add(Rfft(transpose(b, b.tensor(x, "f32"), axis, -1)))
    shape = (*both.shape[:-2], both.shape[-1])
    parts = (b.reshape(b.slice(both, len(shape) - 1, Range(at, 1, 1)), shape) for at in (0, 1))
    return tuple(transpose(b, part, axis, -1) for part in parts)
