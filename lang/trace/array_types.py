"""NumPy's types, and the IR types that hold their values exactly."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from lanec.base.errors import Error
from lanec.ir.graph import DType

from .recording import python_origin

BOOL, I32, I64, U64, F32, F64 = map(np.dtype, ("bool", "int32", "int64", "uint64", "float32", "float64"))
SHORT_NAMES = {
    **{"bool": "bool", "bfloat16": "bf16"},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
LANGUAGE_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32"}
# What a subclass of `ndarray` may define and still compute as a plain array does.
HARMLESS = frozenset({"__new__", "__init__", "__array_finalize__", "__doc__", "__module__", "__repr__", "__str__"})


class Bounds(NamedTuple):
    """What is known of an integer array's values while it is traced."""

    low: int
    high: int

    def within(self, other: Bounds) -> bool:
        return other.low <= self.low and self.high <= other.high


def numpy_type(given: Any) -> np.dtype:
    """A type that can be traced, in the machine's byte order. It may be given by the language's name."""
    if isinstance(given, str) and (given := LANGUAGE_NAMES.get(given, given)) == "bfloat16":
        given = import_module("ml_dtypes").bfloat16  # slow to import, so only those who use bf16 wait for it
    try:
        dtype = np.dtype(given)
    except TypeError:
        hint = f"use one of NumPy's, or {', '.join(LANGUAGE_NAMES)}"
        raise Error(f"{given!r} is not a type", hint, python_origin()) from None
    if not short_name(dtype):
        raise Error(f"cannot trace {dtype} values", "convert them to floats, integers or bools", python_origin())
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@cache
def short_name(dtype: np.dtype) -> str:
    return SHORT_NAMES.get(dtype.name, "")


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def is_half(dtype: np.dtype) -> bool:
    return short_name(dtype) in ("f16", "bf16")


@cache
def limits(dtype: np.dtype) -> Bounds:
    """A uint64 is held in an `i64`, so its upper half is refused. Types that are no integers get a bool's limits."""
    if not is_integer(dtype):
        return Bounds(0, 1)
    return Bounds(int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), 2**63 - 1))


def bounds_of(array: np.ndarray) -> Bounds:
    return Bounds(int(array.min()), int(array.max())) if is_integer(array.dtype) and array.size else Bounds(0, 1)


def held_as(dtype: np.dtype, bounds: Bounds) -> DType:
    """An integer takes 64 bits only if its values may need them."""
    if is_integer(dtype):
        return "i32" if bounds.within(limits(I32)) else "i64"
    return "bool" if dtype == BOOL else "f64" if dtype == F64 else "f32"


def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous array of the type that holds these values; the same one if it is one already."""
    if is_integer(dtype) and not np.can_cast(array.dtype, dtype) and not bounds_of(array).within(limits(dtype)):
        hint = "make them floats" if dtype == I64 else 'make them floats, or use `target="cpu"`'
        raise Error(f"these {array.dtype} values do not fit in {dtype}", hint, python_origin())
    return np.asarray(array, dtype, order="C")


def as_numpy(value: Any) -> np.ndarray:
    """A plain view of an array in the host's memory, or NumPy's array of some numbers."""
    if isinstance(value, np.ndarray) and not _is_plain(type(value)):
        hint = "pass plain arrays: `np.asarray(x)`, or for a masked one, `x.filled(…)` and its mask"
        message = f"cannot trace a `{type(value).__name__}`, which computes otherwise than a plain array"
        raise Error(message, hint, python_origin())
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return by_numpy(np.asarray, value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as fault:
        hint = "pass an array that lies on the CPU, has a type that NumPy knows, and needs no gradient"
        raise Error(f"cannot read this `{type(value).__name__}`: {fault}", hint, python_origin()) from None


def _is_plain(kind: type) -> bool:
    own = (name for base in kind.__mro__ if base not in np.memmap.__mro__ for name in vars(base))
    return not any(name in vars(np.ndarray) and name not in HARMLESS for name in own)


def by_numpy(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Lets NumPy work out a type, a shape or a conversion. What it refuses is refused with the user's line."""
    try:
        return function(*args, **keywords)
    except (TypeError, ValueError, OverflowError) as fault:
        hint = "the function fails in the same way on plain arrays; check its types, values and axes"
        raise Error(f"NumPy refuses this: {fault}", hint, python_origin()) from None
