"""The language's built-ins on traced values. They compute in its types: `f32`, `i32` and `bool`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lanec.ir.graph import NUMPY_TYPES, Tensor

from ..library import Builtin
from ..operators import binary
from ..values import Value
from .array_types import F32, I32, LANGUAGE_NAMES, is_half, is_integer, limits, numpy_type, short_name
from .casts import cast, operand, rounded, tensor_as, traced
from .traced import HostScalar, Traced, open_recording


def inward(value: Any, floats: set[np.dtype]) -> Value:
    """The language's value. The types of the float arrays in it are added to `floats`."""
    if isinstance(value, list | tuple | range):
        return tuple(inward(item, floats) for item in value)
    if isinstance(value, slice):
        return slice(*inward([value.start, value.stop, value.step], floats))
    if isinstance(value, np.generic):
        return np.asarray(value, numpy_type(value.dtype)).item()
    if value is None or value is ... or isinstance(value, int | float | str):
        return value
    if callable(value):
        return Builtin(
            "score", ("s", "head", "query_pos", "key_pos"), frozenset(), lambda _, **pair: _score(value, pair)
        )
    x = operand(value)
    assert isinstance(x, Traced | np.ndarray)
    if x.dtype.kind in "biu":
        return _as_i32(traced(x))
    floats.update([] if isinstance(x, HostScalar) else [x.dtype])
    return cast(x, F32).tensor


def _as_i32(x: Traced) -> Tensor:
    if x.tensor.dtype != "i64":
        return x.tensor
    hint = "indices and `lanec.ops` take 32 bits; use NumPy's function, or floats"
    fits = (x >= limits(I32).low) & (x <= limits(I32).high)
    x.recording.emitter.check(fits.tensor, f"this {x.dtype} value does not fit in 32 bits", hint)
    return tensor_as(x, "i32")


def _score(function: Callable[..., Any], pair: dict[str, Tensor]) -> Value:
    recording = open_recording()
    with recording.scoring():
        score = function(*_outward(tuple(pair.values()), F32))
    return inward(score, set())


def _outward(value: Value, precision: np.dtype) -> Any:
    if isinstance(value, tuple):
        return tuple(_outward(item, precision) for item in value)
    if not isinstance(value, Tensor):
        return value
    return rounded(value, precision) if value.dtype == "f32" else Traced(value, np.dtype(NUMPY_TYPES[value.dtype]))


def apply(name: str, function: Callable[..., Value], /, *args: Any, **keywords: Any) -> Any:
    """Calls `function(*args, **keywords)` on the language's values. Halves of one type give that type."""
    recording, floats = open_recording(), set[np.dtype]()

    def add_ops() -> Any:
        named = {key: inward(value, floats) for key, value in keywords.items()}
        result = function(*inward(args, floats), **named)
        return _outward(result, floats.pop() if len(floats) == 1 and all(map(is_half, floats)) else F32)

    return recording.record(name, add_ops)


def built_in(name: str, /, *args: Any, **keywords: Any) -> Any:
    """Conversions, `where` and sums also take NumPy's other types, and lose nothing of them."""
    arrays = [x for x in args if isinstance(x, Traced | np.ndarray) and not isinstance(x, HostScalar)]
    first = arrays[0] if arrays and arrays[0] is args[0] else None
    if name in ("f32", "f16", "bf16") and len(args) == 1 and not keywords and not np.isscalar(args[0]):
        return open_recording().record(name, lambda: traced(args[0]).astype(name))
    if name == "where" and len(args) == 3 and not keywords and any(x.dtype.itemsize == 8 for x in arrays):
        return np.where(traced(args[0]), *args[1:])
    if name in ("sum", "cumsum") and first is not None and is_integer(first.dtype) and first.dtype != I32:
        named = {"axis": -1, **dict(zip(("axis", "keepdims"), args[1:], strict=False)), **keywords}
        return getattr(np, name)(traced(first), **named)
    return apply(name, partial(open_recording().built_in, name), *args, **keywords)


def convert(x: Any, dtype: Any) -> Any:
    """Converts `x` by the built-in that has the type's name, if there is one."""
    name = short_name(numpy_type(dtype))
    return built_in(name, x) if name in LANGUAGE_NAMES else traced(x).astype(dtype)


def modulate(x: Any, shift: Any, scale: Any) -> Any:
    def compose(x: Value, shift: Value, scale: Value) -> Value:
        b = open_recording().emitter
        return binary(b, "+", binary(b, "*", x, binary(b, "+", 1, scale)), shift)

    return apply("modulate", compose, x, shift, scale)
