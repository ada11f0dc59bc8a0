"""From Python's values to traced ones, and from one of NumPy's types to another."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lanec.base.errors import Error
from lanec.ir.graph import NUMPY_TYPES, DType, Tensor
from lanec.ir.ops import Map

from .array_types import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U64,
    Bounds,
    as_numpy,
    bounds_of,
    by_numpy,
    converted,
    held_as,
    is_half,
    is_integer,
    limits,
    numpy_type,
    short_name,
)
from .recording import current, python_origin
from .traced import HostScalar, Traced, open_recording

# Numbers and arrays from outside stay as they are until their type is chosen, so that they are rounded only once.
Operand: TypeAlias = Traced | np.ndarray | int | float


def operand(value: Any) -> Operand:
    if isinstance(value, Traced) and value.recording is current.recording:
        if value.memory.is_overwritten:
            hint = "in NumPy that would change it too; write `x = x + y`, or take a `copy()` first"
            raise Error("this value shares memory with one that was updated in place", hint, python_origin())
        return value
    if type(value) in (bool, int, float):
        return value
    if isinstance(value, list | tuple) and _holds_traced(value):
        return joined("stack", [traced(item) for item in value], 0)
    known = isinstance(value, Traced | np.ndarray | np.generic | int | float | list | tuple | range)
    if not known and not hasattr(value, "__dlpack__"):
        raise Error(f"cannot trace a `{type(value).__name__}`", "pass arrays, numbers, and lists of them")
    array = value.numpy() if isinstance(value, Traced) else as_numpy(value)
    numpy_type(array.dtype)
    open_recording().on_array(array)
    return array


def _holds_traced(items: Sequence[Any]) -> bool:
    return any(_holds_traced(x) if isinstance(x, list | tuple) else isinstance(x, Traced) for x in items)


def traced(value: Any) -> Traced:
    """Any operand, in its own type."""
    x = operand(value)
    return x if isinstance(x, Traced) else cast(x, numpy_type(np.asarray(x).dtype))


def result_type(function: Callable[..., Any], *operands: Operand | None) -> np.dtype:
    """What a NumPy function gives for arrays of these types. Python's numbers take the type of what they meet."""

    def stand_in(x: Operand | None) -> Any:
        if isinstance(x, HostScalar):
            return x.sample
        return np.ones(1, x.dtype) if isinstance(x, Traced | np.ndarray) else x

    with np.errstate(all="ignore"):
        return numpy_type(by_numpy(function, *map(stand_in, operands)).dtype)


def drawn_from(parts: Sequence[Traced], make: Callable[..., Tensor]) -> Traced:
    """A value whose elements all come from `parts`, which have one type."""
    bounds = Bounds(min(x.bounds.low for x in parts), max(x.bounds.high for x in parts))
    held = held_as(parts[0].dtype, bounds)
    return Traced(make(*(tensor_as(x, held) for x in parts)), parts[0].dtype, bounds)


def joined(name: str, parts: Sequence[Traced], axis: int) -> Traced:
    """`stack` or `concat`."""
    dtype = result_type(lambda *xs: np.hstack(xs), *parts)
    return drawn_from([cast(x, dtype) for x in parts], lambda *xs: open_recording().built_in(name, xs, axis))


def tensor_as(x: Traced, held: DType) -> Tensor:
    return x.recording.emitter.tensor(x.tensor, held)


def cast(x: Operand, dtype: np.dtype) -> Traced:
    """Converts `x` as `astype` does, but an integer of Python's must fit."""
    recording = open_recording()
    if dtype == F64 and recording.in_score:
        dtype = F32
    if not isinstance(x, Traced):
        with np.errstate(all="ignore"):
            array = by_numpy(np.asarray, x, dtype)
        held = held_as(dtype, bounds := bounds_of(array))
        array = converted(array, I64) if dtype == U64 else array
        return Traced(recording.emitter.literal(array, held), dtype, bounds)
    if isinstance(x, HostScalar):
        return Traced(x.parameter(dtype), dtype)
    if x.dtype == dtype:
        return x
    if not is_integer(dtype):
        return rounded(tensor_as(x, "bool" if dtype == BOOL else held_as(dtype, x.bounds)), dtype)
    if x.dtype.kind in "biu":
        return wrapped(tensor_as(x, "i32") if x.dtype == BOOL else x.tensor, dtype, x.bounds)
    return _truncated(x, dtype)


def rounded(tensor: Tensor, dtype: np.dtype) -> Traced:
    return Traced(open_recording().emitter.map(short_name(dtype), tensor) if is_half(dtype) else tensor, dtype)


def wrapped(tensor: Tensor, dtype: np.dtype, bounds: Bounds) -> Traced:
    """An integer of this type. Its exact value lies within `bounds`, and `tensor` has at least its low bits."""
    b, bits = open_recording().emitter, 8 * dtype.itemsize
    if not bounds.within(limits(dtype)):
        bounds = limits(dtype)
        tensor = b.tensor(tensor, held := held_as(dtype, bounds))
        if dtype == U64:
            hint = "lanec holds no uint64 of 2**63 or more; use `np.int64`, or floats"
            b.check(b.map("le", b.literal(0, held), tensor), "this uint64 is too large", hint)
        elif dtype not in (I32, I64):
            low = b.literal(bounds.low, held)
            tensor = b.map("add", b.add(Map((b.map("sub", tensor, low), b.literal(2**bits, held)), "mod")), low)
    return Traced(b.tensor(tensor, held_as(dtype, bounds)), dtype, bounds)


def _truncated(given: Traced, dtype: np.dtype) -> Traced:
    """Floats to integers. What NumPy makes of a float past 32 or 64 bits depends on the CPU, so it is asked."""
    x = cast(given, F32) if is_half(given.dtype) else given
    b, held = x.recording.emitter, held_as(dtype, limits(dtype))
    through = limits(dtype if short_name(given.dtype) == "bf16" else np.dtype(NUMPY_TYPES[held]))  # what wraps
    if held == "i64" and dtype.kind == "u":  # here it depends on the array's length too
        inside = (x > -1) & (x < float(limits(dtype).high + 1))
        b.check(inside.tensor, f"this float does not fit in {dtype}", "clip it first, or convert to `np.int64`")
        return wrapped(tensor_as(x, held), dtype, limits(dtype))
    with warnings.catch_warnings(action="ignore"):
        nan, below, above = (x.astype(dtype) for x in np.array([np.nan, -np.inf, np.inf], given.dtype))
    outside = nan if nan == below == above else np.where(x > 0, above, np.where(x < 0, below, nan))
    inside = (x >= float(through.low)) & (x < float(through.high + 1))
    return traced(np.where(inside, wrapped(tensor_as(x, held), dtype, through), outside))
