"""A ufunc on traced values. NumPy itself chooses the types that it computes in."""

from __future__ import annotations

import operator
import warnings
from functools import partial
from typing import Any

import numpy as np

from lanec.base.errors import Error, Notice

from ..operators import binary
from .array_types import BOOL, F32, F64, I32, I64, Bounds, by_numpy, is_half, is_integer, limits, numpy_type
from .casts import Operand, cast, operand, tensor_as, traced
from .numpy_floats import FLOATS
from .numpy_integers import BOOLS, INTEGERS, computed, corners
from .traced import HostScalar, Traced, open_recording

COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
MATMULS = ("matmul", "matvec", "vecmat")
UFUNCS = frozenset({*FLOATS, *INTEGERS, *BOOLS, *COMPARISONS, *MATMULS})
UNROUNDED = frozenset({"negative", "positive", "absolute", "minimum", "maximum"})  # of halves, they give halves
LARGE = 1 << 16  # elements


def apply_ufunc(ufunc: np.ufunc, *args: Any) -> Traced:
    name, operands = ufunc.__name__, [operand(x) for x in args]
    if name.startswith("logical_"):
        return BOOLS[name](*(cast(traced(x), BOOL) for x in operands))
    given = [_type_of(x) for x in operands]
    *computed_as, result = map(numpy_type, by_numpy(ufunc.resolve_dtypes, (*given, None)))
    if name in COMPARISONS and all(is_integer(np.dtype(kind)) for kind in given):
        return _compared(name, *map(_comparable, operands))
    _warn_of_doubles(operands, computed_as[0])
    xs = [cast(x, dtype) for x, dtype in zip(operands, computed_as, strict=True)]
    if name in COMPARISONS:
        return _compared(name, *xs)
    if name in MATMULS:
        return cast(_matmul(name, *xs), result)
    table = BOOLS if xs[0].dtype == BOOL else INTEGERS if is_integer(xs[0].dtype) else FLOATS
    if name.startswith(("bitwise_", "invert")) and table is not BOOLS:
        raise Error("`&`, `|`, `^` and `~` take only bools", "compare first, as in `(x != 0) & …`")
    if name not in table:
        raise Error(f"`np.{name}` of {xs[0].dtype} values cannot be traced", "convert them to floats first")
    value = table[name](*map(widened, xs))
    return Traced(value.tensor, result) if name in UNROUNDED and is_half(result) else cast(value, result)


def widened(x: Traced) -> Traced:
    """Halves compute in `float32`."""
    return cast(x, F32) if is_half(x.dtype) else x


def _type_of(x: Operand) -> Any:
    """Python's `int` and `float` stand for themselves, and take the type of what they meet."""
    kind = type(x.sample if isinstance(x, HostScalar) else x)
    return kind if kind in (int, float) else numpy_type(getattr(x, "dtype", kind))


def _warn_of_doubles(operands: list[Operand], dtype: np.dtype) -> None:
    recording, narrower = open_recording(), (x for x in operands if isinstance(x, Traced) and x.dtype != F64)
    if dtype == F64 and any(x.shape for x in narrower) and any(getattr(x, "size", 1) >= LARGE for x in operands):
        hint = "which is slower; `astype(np.float32)` and `float(number)` keep it in float32"
        warnings.warn(f"{recording.emitter.origin}: NumPy's rules make this float64, {hint}", Notice, stacklevel=1)


def _comparable(x: Operand) -> Traced:
    """Integers of any types compare by value. One past 64 bits becomes a float that is further still."""
    return cast(x * 2.0, F64) if type(x) is int and not Bounds(x, x).within(limits(I64)) else traced(x)


def _compared(name: str, x: Traced, y: Traced) -> Traced:
    b = x.recording.emitter
    held = b.dtype_of(x.tensor, y.tensor)
    return Traced(binary(b, COMPARISONS[name], tensor_as(x, held), tensor_as(y, held)), BOOL)


def _matmul(name: str, x: Traced, y: Traced) -> Traced:
    recording = x.recording
    multiply = partial(binary, recording.emitter, "@") if name == "matmul" else partial(recording.built_in, name)
    if x.dtype == BOOL:
        x, y = cast(x, I32), cast(y, I32)
    if not is_integer(x.dtype):
        return widened(x).like(multiply(x.tensor, y.tensor))
    terms = x.shape[-1] if x.shape else 1
    return computed(multiply, corners(operator.mul, corners(operator.mul, x.bounds, y.bounds), Bounds(0, terms)), x, y)
