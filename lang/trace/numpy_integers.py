"""NumPy's ufuncs on integers and bools. Each works out its result's bounds, and so how many bits it needs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from lanec.ir.graph import DType, Tensor
from lanec.ir.ops import Map

from ..operators import MAX_UNROLLED_POWER, binary
from .array_types import I32, Bounds, limits
from .casts import tensor_as, wrapped
from .numpy_floats import primitive
from .traced import Traced


def computed(make: Callable[..., Tensor], bounds: Bounds, *xs: Traced) -> Traced:
    """`make` takes the operands' tensors. 32 bits do if nothing is larger, or if the type wraps within them."""
    dtype = xs[0].dtype
    small = all(part.within(limits(I32)) for part in (bounds, *(x.bounds for x in xs)))
    held: DType = "i32" if small or limits(dtype).within(limits(I32)) else "i64"
    return wrapped(make(*(tensor_as(x, held) for x in xs)), dtype, bounds)


def corners(function: Callable[[int, int], int], x: Bounds, y: Bounds) -> Bounds:
    """The bounds of a function whose extremes lie at the corners."""
    values = [function(a, b) for a in x for b in y]
    return Bounds(min(values), max(values))


def _mapped(fn: str, rule: Callable[..., Bounds], *xs: Traced) -> Traced:
    return computed(lambda *args: xs[0].recording.emitter.add(Map(args, fn)), rule(*(x.bounds for x in xs)), *xs)


def _size(x: Bounds) -> Bounds:
    return Bounds(0, max(-x.low, x.high))


def _quotient(x: Bounds, y: Bounds) -> Bounds:
    if y.low > 0:
        return corners(operator.floordiv, x, y)
    return Bounds(min(x.low, 0), max(x.high, 0)) if y.low == 0 else Bounds(-_size(x).high, _size(x).high)


def _remainder(_: Bounds, y: Bounds) -> Bounds:
    return Bounds(min(y.low + 1, 0), max(y.high - 1, 0))


def _power(x: Traced, y: Traced) -> Traced:
    b, (low, high) = x.recording.emitter, y.bounds
    if low < 0:
        b.check((y >= 0).tensor, "an integer cannot take a negative power", "convert the base to a float first")
    largest = max(1, _size(x.bounds).high) ** min(max(high, 0), 65)
    bounds = Bounds(-largest if x.bounds.low < 0 else 0, largest)
    if not y.shape and low == high and 1 <= low <= MAX_UNROLLED_POWER:
        return computed(lambda base: binary(b, "**", base, low), bounds, x)
    return computed(partial(b.map, "pow"), bounds, x, y)


_MONOTONIC: dict[str, tuple[str, Callable[[int, int], int]]] = {
    **{"add": ("add", operator.add), "subtract": ("sub", operator.sub), "multiply": ("mul", operator.mul)},
    **{"minimum": ("minimum", min), "maximum": ("maximum", max)},
}
_WHOLE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda x: x),
    **dict.fromkeys(("isnan", "isinf"), lambda x: x != x),
    "isfinite": lambda x: x == x,
}

# Division by zero gives 0, as in NumPy.
INTEGERS: dict[str, Callable[..., Any]] = {
    **_WHOLE,
    **{name: partial(_mapped, fn, partial(corners, rule)) for name, (fn, rule) in _MONOTONIC.items()},
    "floor_divide": partial(_mapped, "floordiv", _quotient),
    "remainder": partial(_mapped, "mod", _remainder),
    "negative": partial(_mapped, "neg", lambda x: Bounds(-x.high, -x.low)),
    "absolute": partial(_mapped, "abs", _size),
    "power": _power,
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "sign": lambda x: x.clip(max(limits(x.dtype).low, -1), 1),
}

BOOLS: dict[str, Callable[..., Any]] = {
    **_WHOLE,
    **dict.fromkeys(("logical_and", "bitwise_and", "multiply", "minimum"), partial(primitive, "and")),
    **dict.fromkeys(("logical_or", "bitwise_or", "add", "maximum"), partial(primitive, "or")),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), partial(primitive, "ne")),
    **dict.fromkeys(("logical_not", "invert"), partial(primitive, "not")),
    "absolute": lambda x: x,
}
