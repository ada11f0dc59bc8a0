"""The built-ins that act on each element. On compile-time numbers they give compile-time numbers."""

from __future__ import annotations

import math

import numpy as np

from lanec.ir.affine import Affine, at_least_zero
from lanec.ir.graph import Tensor
from lanec.ir.scalars import SCALARS

from .emitter import Emitter, truncated, wrapped
from .values import NUMBERS, Value, checked_integer

OF_FLOATS = ("exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "f16", "bf16")
ROUNDINGS = ("floor", "ceil", "round")


def of_float(fn: str, b: Emitter, x: Value) -> Value:
    if isinstance(x, NUMBERS):
        with np.errstate(all="ignore"):
            return float(SCALARS[fn].meaning(np.float64(x)))
    return b.map(fn, b.tensor(x, "f32"))


def rounding(fn: str, b: Emitter, x: Value) -> Value:
    """A compile-time result is an integer, so that it can be a size."""
    if b.dtype_of(x) != "f32":
        return x if isinstance(x, int | Affine) else b.tensor(x, b.number_type(x))
    whole = of_float(fn, b, x)
    return int(whole) if isinstance(whole, float) and abs(whole) < 2**63 else whole


def absolute(b: Emitter, x: Value) -> Value:
    return abs(x) if isinstance(x, NUMBERS) else b.map("abs", b.tensor(x, b.number_type(x)))


def to_f32(b: Emitter, x: Value) -> Value:
    return float(x) if isinstance(x, NUMBERS) else b.tensor(x, "f32")


def to_i32(b: Emitter, x: Value) -> Value:
    if isinstance(x, NUMBERS):
        return wrapped(x) if isinstance(x, int) else truncated(x)
    return x if isinstance(x, Affine) else b.tensor(x, "i32")


def to_i64(b: Emitter, x: Value) -> Tensor:
    """Always a tensor: a compile-time integer has no width, so `token * i64(n)` would wrap at 32 bits."""
    if b.dtype_of(x) != "f32":
        return b.tensor(_wrapped_items(x), "i64")
    x, end = b.tensor(x, "f32"), 2**63
    inside = where(b, b.map("le", x, b.tensor(-end, "f32")), -end, b.tensor(x, "i64"))
    return where(b, b.map("le", b.tensor(end, "f32"), x), end - 1, inside)


def _wrapped_items(x: Value) -> Value:
    if isinstance(x, tuple):
        return tuple(map(_wrapped_items, x))
    return wrapped(x, "i64") if isinstance(x, int) else x


def extreme(fn: str, b: Emitter, x: Value, y: Value) -> Value:
    """`minimum` or `maximum`."""
    if isinstance(x, int | Affine) and isinstance(y, int | Affine):
        count, other = (x, y) if isinstance(x, Affine) else (y, x)
        result = other + at_least_zero(count - other) if fn == "maximum" else other - at_least_zero(other - count)
        return checked_integer(result) if isinstance(result, int) else b.checked_count(result)
    if isinstance(x, NUMBERS) and isinstance(y, NUMBERS):
        return math.nan if math.isnan(x) or math.isnan(y) else float((max if fn == "maximum" else min)(x, y))
    dtype = b.number_type(x, y)
    return b.elementwise(fn, b.tensor(x, dtype), b.tensor(y, dtype))


def where(b: Emitter, condition: Value, x: Value, y: Value) -> Value:
    dtype = b.dtype_of(x, y)
    if all(isinstance(value, NUMBERS) for value in (condition, x, y)):
        chosen = x if condition else y
        return {"f32": float, "i32": int, "i64": int, "bool": bool}[dtype](chosen)
    return b.elementwise("where", b.tensor(condition, "bool"), b.tensor(x, dtype), b.tensor(y, dtype))
