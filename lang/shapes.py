"""The built-ins that make tensors and lists, or change their shapes."""

from __future__ import annotations

import math

from lanec.base.errors import Error
from lanec.ir.affine import Affine, Dim, at_least_zero
from lanec.ir.batching.positions import extremes, greater
from lanec.ir.builder import check_shape
from lanec.ir.graph import Range, Shape, Tensor, shape_text
from lanec.ir.lengths import flag_name
from lanec.ir.ops import Concat, Iota

from .emitter import I32_MAX, Emitter
from .indexing import nonzero_step
from .values import NUMBERS, Config, Value, axis_of, check_list, describe, integer, size_of


def reshape(b: Emitter, x: Value, dims: Value) -> Tensor:
    x = b.tensor(x)
    return b.reshape(x, _filled(_shape(b, dims), x.shape))


def flatten(b: Emitter, x: Value) -> Tensor:
    x = b.tensor(x)
    if len(x.shape) < 2:
        raise Error(f"`flatten` joins the last two axes, but got {describe(x)}", "`reshape(x, [-1])` takes any shape")
    return b.reshape(x, (*x.shape[:-2], math.prod(x.shape[-2:])))


def unflatten(b: Emitter, x: Value, dims: Value) -> Tensor:
    x = b.tensor(x)
    axis = axis_of(-1, len(x.shape))
    sizes = _filled(_shape(b, dims), x.shape[axis:])
    if isinstance(x.shape[axis], int) and math.prod(sizes) != x.shape[axis] and axis:
        message = f"cannot split the last axis of {shape_text(x.shape)} into {shape_text(sizes)}"
        raise Error(message, f"the sizes must multiply to {x.shape[axis]}")
    return b.reshape(x, (*x.shape[:axis], *sizes))


def _shape(b: Emitter, dims: Value) -> Shape:
    sizes = (b.lengths.room(size, "a size") for size in (dims if isinstance(dims, tuple) else (dims,)))
    return tuple(size if isinstance(size, int) else _never_negative(b, size) for size in sizes)


def _never_negative(b: Emitter, size: Dim) -> Dim:
    b.require(size, f"the size `{size}` is negative", "pass more rows")
    return at_least_zero(size)


def _filled(shape: Shape, before: Shape) -> Shape:
    """`shape`, with the size that a -1 stands for."""
    known = tuple(1 if size == -1 else size for size in shape)
    check_shape(known)
    if -1 not in shape:
        return shape
    total, rest, at = math.prod(before), math.prod(known), shape.index(-1)
    size: Dim | None = None
    if isinstance(rest, int):
        size = total // rest if rest and (isinstance(total, Affine) or total % rest == 0) else None
    elif isinstance(total, Affine):
        ratio = total.terms[0][1] // rest.terms[0][1]
        size = ratio if rest * ratio == total else None
    if size is None or shape.count(-1) > 1:
        message = f"cannot work out the -1 that makes {shape_text(before)} into {shape_text(shape)}"
        raise Error(message, "one size may be -1, if the others divide the number of elements")
    return (*shape[:at], size, *shape[at + 1 :])


def transpose(emitter: Emitter, x: Value, a: Value = -2, b: Value = -1) -> Tensor:
    x = emitter.tensor(x)
    order = list(range(len(x.shape)))
    a, b = axis_of(a, len(order)), axis_of(b, len(order))
    order[a], order[b] = b, a
    return emitter.transpose(x, order)


def _parts(b: Emitter, xs: Value, what: str) -> list[Tensor]:
    if not isinstance(xs, tuple):
        raise Error(f"what `{what}` joins must be a list, but is {describe(xs)}", "write it in brackets: `[a, b]`")
    if not xs:
        raise Error(f"`{what}` has nothing to join", "give it at least one tensor")
    dtype = b.dtype_of(*xs)
    return [b.tensor(x, dtype) for x in xs]


def _added(b: Emitter, sizes: list[Dim]) -> Dim:
    """Refuses a formula as soon as it is too long, since each term makes the next one slower to add."""
    total: Dim = 0
    for size in sizes:
        total = total + size if isinstance(size, int) else b.checked_count(total + size)
    return total


def concat(b: Emitter, xs: Value, axis: Value = -1) -> Tensor:
    parts = _parts(b, xs, "concat")
    if not all(part.shape for part in parts):
        raise Error("`concat` cannot join a scalar", "give it an axis with `x[none]`, or use `stack`")
    axis = axis_of(axis, len(parts[0].shape))
    if axis == 0:
        _added(b, [part.shape[0] for part in parts])
    return parts[0] if len(parts) == 1 else b.add(Concat(tuple(b.aligned(parts) if axis else parts), axis))


def stack(b: Emitter, xs: Value, axis: Value = 0) -> Tensor:
    parts = b.aligned(_parts(b, xs, "stack"))
    shape = parts[0].shape
    for part in parts:
        if part.shape != shape:
            raise Error(f"cannot stack {shape_text(shape)} and {shape_text(part.shape)}", "their shapes must be equal")
    axis = axis_of(axis, len(shape) + 1)
    return concat(b, tuple(b.reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts), axis)


def split(b: Emitter, x: Value, n: Value, axis: Value = -1) -> tuple[Tensor, ...]:
    x = b.tensor(x)
    axis = axis_of(axis, len(x.shape))
    total = x.shape[axis]
    if isinstance(n, tuple):
        sizes = [_never_negative(b, size_of(size, "a size")) for size in n]
        message, hint = f"into {shape_text(tuple(sizes))}", f"the sizes must add up to {total}"
    else:
        if integer(n, "the number of parts") < 1:
            raise Error(f"cannot split into {n} parts", "ask for at least one")
        check_list(n)
        sizes = [total // n] * n
        message, hint = f"into {n} equal parts", "give a number that divides it, or a list of sizes"
    b.spend(len(sizes))
    b.require(total - _added(b, sizes), f"cannot split an axis of size {total} {message}", hint, exact=True)
    parts = []
    start: Dim = 0
    for size in sizes:
        parts.append(b.slice(x, axis, Range(start, 1, size)))
        start = start + size
    return tuple(parts)


def repeat(b: Emitter, x: Value, n: Value, axis: Value = -1) -> Tensor:
    x = b.tensor(x)
    x = b.reshape(x, x.shape or (1,))
    axis = axis_of(axis, len(x.shape))
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    (times,) = _shape(b, (n,))
    if size == 1:
        check_shape((*before, times, *after))
        return b.broadcast(x, (*before, times, *after))
    check_shape((*before, size, times, *after))
    copies = b.broadcast(b.reshape(x, (*before, size, 1, *after)), (*before, size, times, *after))
    return b.reshape(copies, (*before, math.prod((size, times)), *after))


def full(value: float, b: Emitter, dims: Value) -> Tensor:
    """`zeros` or `ones`."""
    x = b.broadcast(b.literal(value, "f32"), _shape(b, dims))
    for axis, size in enumerate(dims if isinstance(dims, tuple) else (dims,)):
        x = b.lengths.sliced(x, axis, None, b.lengths.formula(size, "a size"), 1) if isinstance(size, Tensor) else x
    return x


def arange(b: Emitter, start: Value, stop: Value = None, step: Value = 1) -> Tensor:
    if stop is None:
        start, stop = 0, start
    if isinstance(start, Tensor) or isinstance(stop, Tensor):
        hint = "its length must be known; for a run-time start, write `start + arange(n)`"
        first, end = (b.lengths.formula(value, "a bound of `arange`", hint) for value in (start, stop))
        span = end - first if nonzero_step(step) > 0 else first - end
        places = b.lengths.sliced(arange(b, max(0, extremes(span)[1])), 0, None, greater(span, 0), abs(step))
        return b.map("add", b.tensor(start), places if step > 0 else b.map("neg", places))
    for value in (start, stop):
        if not isinstance(value, (*NUMBERS, Affine)):
            hint = "its length must be known; for a run-time start, write `start + arange(n)`"
            raise Error(f"`arange` takes compile-time numbers and row counts, but got {describe(value)}", hint)
    if not isinstance(step, NUMBERS) or step == 0:
        raise Error(f"`arange` cannot step by {describe(step)}", "the step is a compile-time number other than zero")
    if b.dtype_of(start, stop, step) == "f32":
        return _float_range(b, start, stop, step)
    step = int(step)
    span = stop - start if step > 0 else start - stop
    size = (at_least_zero(span) + abs(step) - 1) // abs(step)
    check_shape((size,), I32_MAX)
    return b.range_ids(Range(start * 1, step, size))


def _float_range(b: Emitter, start: Value, stop: Value, step: float) -> Tensor:
    if isinstance(start, Affine) or isinstance(stop, Affine):
        raise Error("`arange` cannot mix a row count and a float", "scale the result instead: `arange(T) * 0.5`")
    length = (stop - start) / step
    if not math.isfinite(length) or length > I32_MAX:
        raise Error(f"`arange` cannot count from {start} to {stop} by {step}", f"the limit is {I32_MAX:,} elements")
    counts = b.tensor(b.add(Iota(max(0, math.ceil(length)))), "f32")
    return b.map("add", b.map("mul", counts, b.tensor(step, "f32")), b.tensor(start, "f32"))


def integers(b: Emitter, start: Value, stop: Value = None, step: Value = 1) -> tuple[int, ...]:
    """`range`."""
    if stop is None:
        start, stop = 0, start
    for value in (start, stop):
        if isinstance(value, Affine):
            hint = f"loops run at compile time; `arange({value})` gives the rows' numbers as a tensor"
            raise Error(f"`range` cannot count to {describe(value)}, which comes at run time", hint)
    start, stop, step = (integer(value, "an argument of `range`") for value in (start, stop, step))
    if step == 0:
        raise Error("`range` cannot step by zero", "leave the step out to count by one")
    length = max(0, -((start - stop) // step))
    check_list(length)
    b.spend(length // 8)
    return tuple(range(start, stop, step))


def length(b: Emitter, x: Value) -> Dim | Tensor:
    """`len`."""
    if isinstance(x, Tensor) and x.shape:
        return b.lengths.size(x, 0)
    if isinstance(x, tuple | str | Config):
        return len(x.entries if isinstance(x, Config) else x)
    raise Error(f"{describe(x)} has no length", "`len` takes a list, a string or a tensor with an axis")


def longer_than(b: Emitter, n: Value) -> Value:
    """Whether the sequence is longer than `n`."""
    threshold = integer(n, "the length in `longer_than`")
    if not 0 < threshold < b.context:
        return threshold < b.context
    flag = b.length_flags.setdefault(threshold, Tensor(flag_name(threshold), (), "i32", "state", origin=b.origin))
    return b.map("ne", flag, b.literal(0, "i32"))
