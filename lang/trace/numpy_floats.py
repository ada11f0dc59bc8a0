"""NumPy's ufuncs on floats, composed from the IR's functions. Operands are all `float32`, or all `float64`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lanec.ir.ops import Literal, Map

from ..operators import MAX_UNROLLED_POWER, binary
from .array_types import BOOL, F32
from .traced import Traced

LN2 = math.log(2)
LOG10_2 = 1233 / 4096, 4.605038981195214e-06  # in two parts, so that an exponent times the first is exact


def primitive(fn: str, *xs: Traced) -> Traced:
    tensor = xs[0].recording.emitter.add(Map(tuple(x.tensor for x in xs), fn))
    return Traced(tensor, BOOL if tensor.dtype == "bool" else xs[0].dtype)


def _power(x: Traced, y: Traced) -> Any:
    known = op.value.item() if isinstance(op := y.tensor.op, Literal) and not y.shape else None
    if known in range(1, MAX_UNROLLED_POWER + 1):
        return x.like(binary(x.recording.emitter, "**", x.tensor, known))
    if known == 0.5:
        return np.sqrt(x)
    return primitive("pow", x, y)


def _exponents(x: Traced) -> tuple[int, int]:
    return np.finfo(x.dtype).minexp + 1, np.finfo(x.dtype).maxexp - 1


def _two_to(n: Any) -> Any:
    """2^n, exact for a whole n. Rounding to a few bits removes the error of `exp`, and costs less than `pow`."""
    return primitive("bf16", np.exp(n * LN2)) if n.dtype == F32 else np.power(2, n)


def _log_parts(x: Traced) -> tuple[Any, Any]:
    """The n for which x / 2^n is near 1, and the natural logarithm of that. So whole powers come out exact."""
    low, high = _exponents(x)
    n = np.rint(np.log(x.clip(2.0**low, 2.0**high)) * (1 / LN2))
    return n, np.log(x / _two_to(n))


def _log2(x: Traced) -> Any:
    n, rest = _log_parts(x)
    return n + rest * (1 / LN2)


def _log10(x: Traced) -> Any:
    n, rest = _log_parts(x)
    return n * LOG10_2[0] + (n * LOG10_2[1] + rest * math.log10(math.e))


def _exp2(x: Traced) -> Any:
    n = np.rint(x.clip(*_exponents(x)))
    return _two_to(n) * np.exp((x - n) * LN2)


def _expm1(x: Traced) -> Any:
    half = np.tanh(x / 2)  # exact near zero, where exp(x) - 1 cancels
    return np.where(abs(x) < 0.5, 2 * half / (1 - half), np.exp(x) - 1)


def _half_exp(x: Traced) -> Any:
    """exp(|x|) / 2, which is finite for some x where exp(|x|) is not."""
    root = np.exp(abs(x) / 2)
    return root / 2 * root


def _sinh(x: Traced) -> Any:
    size, half = _half_exp(x), np.tanh(x / 2)
    return np.where(abs(x) < 1, 2 * half / (1 - half * half), np.sign(x) * (size - 0.25 / size))


def _cosh(x: Traced) -> Any:
    size = _half_exp(x)
    return size + 0.25 / size


def _hypot(x: Traced, y: Traced) -> Any:
    """Squares could overflow, so both are first scaled by a power of two, which rounds nothing."""
    larger, far = np.maximum(abs(x), abs(y)), x.dtype.type(2.0 ** (np.finfo(x.dtype).maxexp * 3 // 8))
    scale = np.where(larger > far, 1 / far**2, np.where(larger < 1 / far, far**2, 1))
    length = np.sqrt(np.square(x * scale) + np.square(y * scale)) / scale
    return np.where(np.isinf(x) | np.isinf(y), math.inf, length)


def _logaddexp(x: Traced, y: Traced) -> Any:
    gap = np.where(x == y, 0, abs(x - y))
    return np.maximum(x, y) + np.log1p(np.exp(-gap))


_SAME = ("exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "minimum", "maximum", "add")
_RENAMED = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv", "remainder": "mod"},
    **{"negative": "neg", "absolute": "abs", "fabs": "abs", "rint": "round"},
}

FLOATS: dict[str, Callable[..., Any]] = {
    **{name: partial(primitive, name) for name in _SAME},
    **{name: partial(primitive, fn) for name, fn in _RENAMED.items()},
    **{"power": _power, "exp2": _exp2, "log2": _log2, "log10": _log10, "expm1": _expm1},
    **{"sinh": _sinh, "cosh": _cosh, "hypot": _hypot, "logaddexp": _logaddexp},
    "positive": lambda x: x,
    "trunc": lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, abs(x))),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "tan": lambda x: np.sin(x) / np.cos(x),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}
