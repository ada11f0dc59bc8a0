"""NumPy's functions along axes, on traced values. Their arguments, defaults and types are NumPy's."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from .array_types import BOOL, F32, F64, I32, I64, Bounds, is_half, is_integer, numpy_type
from .casts import cast, result_type
from .numpy_integers import computed, corners
from .numpy_ufuncs import widened
from .traced import Traced
from .traced_built_ins import inward


def _along(name: str, a: Traced, tensor: Any, axis: Any, *keepdims: Any) -> Any:
    return a.recording.built_in(name, tensor, *inward((axis, *keepdims), set()))


def _count(a: Traced, axis: Any) -> int:
    """The number of terms in each result, once the axes are known to be good."""
    axes = range(a.ndim) if axis is None else np.atleast_1d(axis) if a.shape else ()
    return int(np.prod([a.shape[along] for along in axes]))


def _added(name: str, a: Traced, axis: Any, dtype: Any, *keepdims: Any) -> Traced:
    """`sum` or `cumsum`. Halves are added as `float32`."""
    result = result_type(partial(np.sum, dtype=None if dtype is None else numpy_type(dtype)), a)
    terms = cast(cast(a, result), I32) if result == BOOL else widened(cast(a, result))
    if not is_integer(terms.dtype):
        return cast(terms.like(_along(name, a, terms.tensor, axis, *keepdims)), result)
    count = a.shape[axis] if type(axis) is int and -a.ndim <= axis < a.ndim else a.size
    bounds = corners(operator.mul, terms.bounds, Bounds(0, count))
    return cast(computed(lambda x: _along(name, a, x, axis, *keepdims), bounds, terms), result)


def total(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    return _added("sum", a, axis, dtype, keepdims)


def cumsum(a: Traced, axis: Any = None, dtype: Any = None) -> Traced:
    return _added("cumsum", a.reshape(-1) if axis is None or not a.shape else a, axis or 0, dtype)


def _divided(x: Traced, count: float, dtype: np.dtype) -> Traced:
    return cast(widened(x) / count, dtype)


def _float_type(a: Traced, dtype: Any) -> np.dtype:
    return numpy_type(dtype) if dtype is not None else F64 if a.dtype.kind in "biu" else a.dtype


def mean(a: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    result = _float_type(a, dtype)
    summed = total(a, axis, F32 if dtype is None and is_half(result) else result, keepdims=keepdims)
    return _divided(summed, _count(a, axis), result)


def variance(a: Traced, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Traced:
    means = mean(a, axis, result := _float_type(a, dtype), keepdims=True)
    gaps = a - means
    squares = total(gaps * gaps, axis, result, keepdims=keepdims)
    return _divided(squares, float(max(_count(a, axis) - ddof, 0)), result)


def deviation(a: Traced, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Traced:
    squared = variance(a, axis, dtype, ddof=ddof, keepdims=keepdims)
    return cast(np.sqrt(squared), squared.dtype)


def extreme(name: str, a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    """`max` or `min`."""
    numbers = cast(a, I32) if a.dtype == BOOL else a
    return cast(numbers.like(_along(name, a, numbers.tensor, axis, keepdims)), a.dtype)


def any_of(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return total(a, axis, BOOL, keepdims=keepdims)


def all_of(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return ~any_of(~cast(a, BOOL), axis, keepdims=keepdims)


def position(name: str, a: Traced, axis: int | None = None, *, keepdims: bool = False) -> Traced:
    """The index of the first `max` or `min`."""
    if axis is None:
        return position(name, a.reshape(-1), 0).reshape([1] * a.ndim if keepdims else [])
    if a.tensor.dtype in ("i64", "bool") or (name == "min" and is_integer(a.dtype)):
        # Kernels rank by f64, and the least integer has no negative.
        a = operator.eq(a, extreme(name, a, axis, keepdims=True))
    elif name == "min":
        a = -a
    tensor = _along("argmax", a, a.tensor, axis, keepdims)
    return Traced(tensor, I64, Bounds(0, _count(a, axis) - 1))
