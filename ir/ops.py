"""The primitives. Each is defined once: a shape rule and a NumPy meaning.

A rule takes the input tensors and the attributes, and gives the output's shape and type, or raises `Error`.
A meaning takes arrays, and attributes whose row counts have become numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lanec.base.errors import CacheOverflow, Error

from .affine import Dim
from .attend import attend
from .fourier import LONGEST
from .graph import NUMPY_TYPES, DType, Range, Shape, Tensor, along, shape_text
from .scalars import SCALARS

Type = tuple[Shape, DType]
Array = np.ndarray


class Primitive(NamedTuple):
    rule: Callable[..., Type]
    meaning: Callable[..., Any]
    effect: bool = False  # it runs even if nothing reads its output


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise Error(
                    f"shapes {' and '.join(map(shape_text, shapes))} do not broadcast",
                    "sizes are matched from the last axis, and must be equal or 1; `x[..., none]` adds an axis",
                )
    return tuple(result)


def element_count(shape: Shape) -> Dim:
    return prod(shape)  # only the leading size can be a row count


def _map(*inputs: Tensor, fn: str) -> Type:
    scalar = SCALARS[fn]
    operands = inputs[1:] if fn == "where" else inputs
    dtype = operands[0].dtype
    mistyped = dtype not in scalar.takes or any(x.dtype != dtype for x in operands)
    if len(inputs) != scalar.arity or mistyped or (fn == "where" and inputs[0].dtype != "bool"):
        raise Error(f"`{fn}` does not take {', '.join(x.dtype for x in inputs)}", "convert with `f32` or `i32`")
    return broadcast_shapes(*(x.shape for x in inputs)), scalar.gives or dtype


def _broadcast(x: Tensor, *, shape: Shape) -> Type:
    if broadcast_shapes(x.shape, shape) != shape:
        raise Error(f"{shape_text(x.shape)} does not broadcast to {shape_text(shape)}", "reshape or slice it first")
    return shape, x.dtype


def _reshape(x: Tensor, *, shape: Shape) -> Type:
    before, after = element_count(x.shape), element_count(shape)
    if isinstance(before, int) and isinstance(after, int) and before != after:
        raise Error(
            f"cannot reshape {shape_text(x.shape)} to {shape_text(shape)}",
            f"the new shape must hold {before} elements, not {after}",
        )
    return shape, x.dtype


def _concat(*parts: Tensor, axis: int) -> Type:
    first = parts[0]
    for x in parts:
        if len(x.shape) != len(first.shape) or along(x.shape, axis) != along(first.shape, axis):
            raise Error(f"cannot join {first.type} and {x.type} along axis {axis}", "their other axes must be equal")
        if x.dtype != first.dtype:
            raise Error(f"cannot join {first.type} and {x.type}", "convert with `f32` or `i32`")
    return along(first.shape, axis, sum(x.shape[axis] for x in parts)), first.dtype


def _ids_shape(ids: tuple[Tensor, ...]) -> Shape:
    for index in ids:
        if index.dtype != "i32":
            raise Error(f"an index must be `i32`, not `{index.dtype}`", "convert with `i32`, or choose with `where`")
    return broadcast_shapes(*(index.shape for index in ids))


def _gather(x: Tensor, *ids: Tensor, axis: int) -> Type:
    return (*x.shape[:axis], *_ids_shape(ids), *x.shape[axis + len(ids) :]), x.dtype


def _reduce(x: Tensor, *, fn: str, axis: int) -> Type:
    if fn != "sum" and x.shape[axis] == 0:
        raise Error(f"`{fn}` of an empty axis has no value", "give it at least one element")
    return along(x.shape, axis, 1), "i32" if fn == "argmax" else x.dtype


def _top_k(x: Tensor, *, k: int, axis: int) -> Type:
    size = x.shape[axis]
    if k < 1 or (isinstance(size, int) and k > size):
        raise Error(f"cannot take the top {k} of {size} values", f"`k` must lie in 1..{size}")
    return along(x.shape, axis, k), "i32"


def _rfft(x: Tensor) -> Type:
    size = x.shape[-1]
    if not isinstance(size, int) or size < 1:
        raise Error(f"`rfft` needs a fixed, positive length, not {size}", "reshape the rows into frames of one length")
    if size > LONGEST:
        raise Error(f"`rfft` cannot take {size:,} samples at once", f"the limit is {LONGEST:,}: cut them into frames")
    return (*x.shape[:-1], 2, size // 2 + 1), "f32"


def _matvec(m: Tensor, v: Tensor) -> Type:
    if len(m.shape) < 2 or not v.shape or m.shape[-1] != v.shape[-1]:
        raise Error(
            f"cannot multiply a matrix {shape_text(m.shape)} by a vector {shape_text(v.shape)}",
            "the matrix's last size must be the vector's length; `transpose` swaps a matrix's axes",
        )
    return (*broadcast_shapes(m.shape[:-2], v.shape[:-1]), m.shape[-2]), m.dtype


def _attention(q: Tensor, keys: Tensor, values: Tensor, *_: Tensor, **attrs: Any) -> Type:
    shapes = f"queries {shape_text(q.shape[1:])}, keys {shape_text(keys.shape)} and values {shape_text(values.shape)}"
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[:2]:
        raise Error(f"attention cannot take {shapes}", "keys are [S, KV, d] and values are [S, KV, dv]")
    heads, key_heads = q.shape[1], keys.shape[1]
    assert isinstance(heads, int) and isinstance(key_heads, int)
    if q.shape[2] != keys.shape[2]:
        raise Error(f"attention cannot take {shapes}", "queries and keys must have the same number of features")
    if key_heads == 0 or heads % key_heads:
        raise Error(f"attention cannot take {shapes}", f"{heads} heads must be a multiple of the key heads")
    return (*q.shape[:2], values.shape[2]), "f32"


def _write(target: Tensor, value: Tensor, *ids: Tensor, index: tuple[Range | None, ...]) -> Type:
    region = (*_ids_shape(ids), *(part.size for part in index if part is not None))
    if value.shape != region or value.dtype != target.dtype:
        raise Error(f"cannot write {value.type} into {target.dtype}{shape_text(region)}", "convert or reshape it")
    return target.shape, target.dtype


def _indices(part: Any) -> Array:
    return part.start + part.step * np.arange(part.size)


def _slice_meaning(x: Array, *, axis: int, range: Any) -> Array:
    return x[(slice(None),) * axis + (slice(range.start, None, range.step),)][
        (slice(None),) * axis + (slice(range.size),)
    ]


def _gather_meaning(x: Array, *ids: Array, axis: int) -> Array:
    clamped = (np.clip(index, 0, size - 1) for index, size in zip(ids, x.shape[axis:], strict=False))
    return x[(*(slice(None),) * axis, *clamped)]


def _reduce_meaning(x: Array, *, fn: str, axis: int) -> Array:
    if fn == "sum":
        return x.sum(axis, np.float64 if x.dtype.kind == "f" else x.dtype, keepdims=True)
    return getattr(np, fn)(x, axis, keepdims=True)


def _top_k_meaning(x: Array, *, k: int, axis: int) -> Array:
    wide = x.astype(np.float64)
    return np.take(np.lexsort((-wide, ~np.isnan(wide)), axis), np.arange(k), axis)  # NaN counts as the largest


def _rfft_meaning(x: Array) -> Array:
    spectrum = np.fft.rfft(x.astype(np.float64))
    return np.stack([spectrum.real, spectrum.imag], -2)


def _matvec_meaning(m: Array, v: Array) -> Array:
    return v @ m.T if m.ndim == 2 else (m @ v[..., None])[..., 0]


def _write_meaning(target: Array, value: Array, *ids: Array, index: tuple[Any, ...]) -> Array:
    """Changes `target` in place; the interpreter passes a copy where the old version is still needed."""
    chosen = [axis for axis, part in enumerate(index) if part is None]
    view = np.moveaxis(target, chosen, range(len(chosen)))
    region = np.ix_(*(_indices(part) for part in index if part is not None))
    spread = np.broadcast_arrays(*ids)
    for at in np.ndindex(spread[0].shape if ids else ()):  # in order, so that the last duplicate wins
        view[(*(index[at] for index in spread), *region)] = value[at]
    return target


def _check_meaning(x: Array, *, low: int, high: int, message: str, hint: str) -> bool:
    outside = np.ravel((x < low) | (x > high))
    if outside.any():
        raise failed_check(message, hint, int(np.ravel(x)[outside.argmax()]))
    return True


def _require_meaning(*, value: int, exact: bool, message: str, hint: str) -> bool:
    if value < 0 or (exact and value):
        raise Error(message, hint)
    return True


def failed_check(message: str, hint: str, value: int) -> Error:
    """The error of a `check` op. A NUL in its message stands for the value that failed."""
    kind = CacheOverflow if message == CacheOverflow.MESSAGE else Error
    return kind(message.replace("\0", str(value)), hint)


def _product(m: Tensor, v: Tensor, *ids: Tensor) -> Type:
    return (*v.shape[:-1], m.shape[-2]), "f32"


def _product_meaning(m: Array, v: Array, *ids: Array) -> Array:
    return _matvec_meaning(_gather_meaning(m, *ids, axis=0) if ids else m, v)


PRIMITIVES: dict[str, Primitive] = {
    # Making. `literal` holds its elements as bytes; `count` is the value of a row count.
    "literal": Primitive(
        lambda data, shape, dtype: (shape, dtype),
        lambda data, shape, dtype: np.frombuffer(data, NUMPY_TYPES[dtype]).reshape(shape),
    ),
    "iota": Primitive(lambda size: ((size,), "i32"), lambda size: np.arange(size)),
    "count": Primitive(lambda value: ((), "i32"), lambda value: value),
    # One of `SCALARS`, with broadcasting.
    "map": Primitive(_map, lambda *xs, fn: SCALARS[fn].meaning(*xs)),
    # Views.
    "broadcast": Primitive(_broadcast, lambda x, shape: np.broadcast_to(x, shape)),
    "reshape": Primitive(_reshape, lambda x, shape: x.reshape(shape)),
    "transpose": Primitive(
        lambda x, axes: (tuple(x.shape[axis] for axis in axes), x.dtype), lambda x, axes: x.transpose(axes)
    ),
    "slice": Primitive(lambda x, axis, range: (along(x.shape, axis, range.size), x.dtype), _slice_meaning),
    "concat": Primitive(_concat, lambda *xs, axis: np.concatenate(xs, axis)),
    # `ids` broadcast together, index the axes from `axis` on, and are clamped: a `check` reports bad ones.
    "gather": Primitive(_gather, _gather_meaning),
    # A value that a later write to state cannot change.
    "copy": Primitive(lambda x: (x.shape, x.dtype), lambda x: x),
    # Along one axis. `reduce` (sum, max, min, argmax) keeps it, with size 1; `top_k` gives the ids.
    "reduce": Primitive(_reduce, _reduce_meaning),
    "cumsum": Primitive(lambda x, axis: (x.shape, x.dtype), lambda x, axis: x.cumsum(axis, x.dtype)),
    "top_k": Primitive(_top_k, _top_k_meaning),
    # [..., n] to [..., 2, n // 2 + 1]: the real parts, then the imaginary ones.
    "rfft": Primitive(_rfft, _rfft_meaning),
    # m[..., n, k] and v[..., k] to [..., n].
    "matvec": Primitive(_matvec, _matvec_meaning),
    # q[R, H, d], keys[S, KV, d], values[S, KV, dv], pos[R], length[R], sink[H], and what `score` captures.
    "attention": Primitive(_attention, attend),
    # The next version of state. `index` has a `Range` for each axis, or none where one of `ids` chooses.
    "write": Primitive(_write, _write_meaning, effect=True),
    # Fails the call unless every element lies in `low..high`.
    "check": Primitive(lambda x, **_: ((), "bool"), _check_meaning, effect=True),
    # Fails the call, before it starts, unless an expression of row counts is zero (`exact`) or at least zero.
    "require": Primitive(lambda **_: ((), "bool"), _require_meaning, effect=True),
    # Fused ops, which only passes make. A constant m[n, k], or m[E, n, k] with ids[...], times v[..., k].
    "product": Primitive(_product, _product_meaning),
    # The rows of a stored table[n, k] at ids[...].
    "lookup": Primitive(
        lambda table, ids: ((*ids.shape, table.shape[1]), "f32"), lambda table, ids: _gather_meaning(table, ids, axis=0)
    ),
}
