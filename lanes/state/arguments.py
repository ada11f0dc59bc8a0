"""Checks a caller's arguments against a step's parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.ir.affine import MAX_ROWS, evaluate
from lanec.ir.graph import NUMPY_TYPES, Port, shape_text
from lanec.ir.interpreter import row_counts

INT_RANGE = range(-(2**31), 2**31)


def as_array(name: str, value: object, dtype: str) -> np.ndarray:
    """A contiguous copy, which the caller cannot change afterwards."""
    if type(value) is int and dtype == "i32" and value in INT_RANGE:
        return np.array(value, np.int32)
    limits = np.iinfo(NUMPY_TYPES[dtype]) if dtype in ("i32", "i64") else None
    kind = f"whole numbers that fit in {limits.bits} bits" if limits else "numbers"
    try:
        array = np.asarray(list(value) if isinstance(value, Iterator) else value)
    except (ValueError, TypeError):
        raise Error(f"`{name}` is not an array", f"give {kind}, in rows of equal length") from None
    numeric = array.dtype.kind in ("iu" if limits else "iufb") or (dtype == "f32" and "float" in array.dtype.name)
    if array.size and not (
        numeric and (not limits or limits.min <= int(array.min()) <= int(array.max()) <= limits.max)
    ):
        found = "text" if array.dtype.kind in "US" else f"{array.dtype} values" if not numeric else "a larger number"
        raise Error(f"`{name}` must hold {kind}, not {found}", "convert it first")
    with np.errstate(over="ignore"):
        return array.astype(limits.dtype if limits else np.float32, order="C")


def as_tokens(value: object) -> np.ndarray:
    tokens = as_array("tokens", value, "i32")
    if tokens.ndim != 1 or not len(tokens):
        raise Error(f"`tokens` cannot have the shape {list(tokens.shape)}", "give a flat list of at least one id")
    return tokens


def _adopted(param: Port, value: object, on_device: Any) -> np.ndarray:
    if on_device is value:
        return as_array(param.name, value, param.dtype)
    if on_device.dtype != NUMPY_TYPES[param.dtype]:
        raise Error(f"`{param.name}` must be {param.dtype} on the device, not {on_device.dtype}", "convert it first")
    return on_device


def as_arguments(
    step: str, params: Sequence[Port], values: Sequence[object], adopt: Callable[[Any], Any] = lambda x: x
) -> tuple[np.ndarray, ...]:
    if len(values) != len(params):
        usage = ", ".join(param.name + shape_text(param.shape) * bool(param.shape) for param in params)
        raise Error(f"`{step}` takes {len(params)} argument(s), not {len(values)}", f"call it as `{step}({usage})`")
    args = tuple(_adopted(param, value, adopt(value)) for param, value in zip(params, values, strict=True))
    ranked = all(arg.ndim == len(param.shape) for param, arg in zip(params, args, strict=True))
    counts = row_counts(params, args) if ranked else {}
    for name, count in counts.items():
        if not 1 <= count <= MAX_ROWS:
            raise Error(f"the row count `{name}` of `{step}` cannot be {count:,}", f"pass from 1 to {MAX_ROWS:,} rows")
    for param, arg in zip(params, args, strict=True):
        if arg.ndim != len(param.shape) or (ranked and arg.shape != tuple(evaluate(n, counts) for n in param.shape)):
            agreed = "".join(f"; `{name}` is {count} here" for name, count in counts.items())
            message = f"`{param.name}` of `{step}` must have the shape {shape_text(param.shape)}, not {list(arg.shape)}"
            raise Error(message, f"reshape it{agreed}")
    return args
