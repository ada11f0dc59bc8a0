"""What NumPy's ufuncs and functions mean on traced values. Their arguments and defaults are NumPy's."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lanec.ir.errors import Error, suggest

from .recording import current, python_origin
from .traced import Traced, apply, built_in, cast, operate
from .values import axis_of


def _power_of(base: float) -> Callable[[Any], Any]:
    return lambda x: built_in("exp", x * math.log(base))


def _log_to(base: float) -> Callable[[Any], Any]:
    return lambda x: built_in("log", x) / math.log(base)


def _sign(x: Any) -> Any:
    return built_in("where", x > 0, 1, built_in("where", x < 0, -1, x))


def _expm1(x: Any) -> Any:
    half = built_in("tanh", x / 2)  # exact near zero, where exp(x) - 1 cancels
    return built_in("where", abs(x) < 0.5, 2 * half / (1 - half), built_in("exp", x) - 1)


def _logaddexp(x: Any, y: Any) -> Any:
    gap = built_in("where", operate("eq", x, y), 0, abs(x - y))
    return built_in("maximum", x, y) + built_in("log1p", built_in("exp", -gap))


_SAME = ("exp", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "minimum", "maximum")
_OPERATORS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv"},
    **{"remainder": "mod", "power": "pow", "matmul": "matmul", "equal": "eq", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}

UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: partial(built_in, name) for name in (*_SAME, "matvec", "vecmat")},
    **{ufunc: partial(operate, name) for ufunc, name in _OPERATORS.items()},
    **{"negative": operator.neg, "positive": operator.pos, "absolute": abs, "fabs": abs, "invert": operator.invert},
    **{"exp2": _power_of(2), "log2": _log_to(2), "log10": _log_to(10), "expm1": _expm1, "logaddexp": _logaddexp},
    "bitwise_and": lambda x, y: x & y if isinstance(x, Traced) else y & x,
    "bitwise_or": lambda x, y: x | y if isinstance(x, Traced) else y | x,
    "bitwise_xor": lambda x, y: x ^ y if isinstance(x, Traced) else y ^ x,
    "logical_and": lambda x, y: operate("and", cast(x, bool), cast(y, bool)),
    "logical_or": lambda x, y: operate("or", cast(x, bool), cast(y, bool)),
    "logical_xor": lambda x, y: operate("ne", cast(x, bool), cast(y, bool)),
    "logical_not": lambda x: x == 0,
    "rint": partial(built_in, "round"),
    "trunc": lambda x: built_in("where", x < 0, built_in("ceil", x), built_in("floor", x)),
    "sign": _sign,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "tan": lambda x: built_in("sin", x) / built_in("cos", x),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) / 2,
    "cosh": lambda x: (built_in("exp", x) + built_in("exp", -x)) / 2,
    "hypot": lambda x, y: built_in("sqrt", x * x + y * y),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
}


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
        return built_in(name, a, axis, keepdims)

    return reduce


def _argmax(a: Traced, axis: int | None = None, *, keepdims: bool = False) -> Any:
    if axis is None:
        return built_in("argmax", a.reshape(-1)).reshape([1] * a.ndim if keepdims else [])
    return built_in("argmax", a, axis, keepdims)


def _variance(a: Traced, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    means = built_in("mean", a, axis, True)
    return built_in("sum", (a - means) ** 2, axis, keepdims) / (a.size // means.size - ddof)


def _transpose(a: Traced, axes: Sequence[int] | None = None) -> Any:
    def reorder(recording: Any, x: Any, given: Any) -> Any:
        order = [axis_of(axis, a.ndim) for axis in given]
        if sorted(order) != list(range(a.ndim)):
            raise Error(f"{list(given)} is no order of {a.ndim} axes", "name each axis once")
        return recording.emitter.transpose(x, order)

    return apply("", reorder, a, range(a.ndim)[::-1] if axes is None else axes)


def _broadcast_to(array: Traced, shape: Any) -> Any:
    sizes = np.broadcast_shapes(shape)
    return apply("", lambda recording, x: recording.emitter.spread(x, sizes, "the array"), array)


def _reshaped_as(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """For the functions that only add or drop axes of size 1."""
    return lambda a, axis=None: a.reshape(function(np.broadcast_to(0, a.shape), axis).shape)


def _split(ary: Traced, indices_or_sections: Any, axis: int = 0) -> Any:
    cuts = indices_or_sections
    sizes = np.diff([0, *cuts, ary.shape[axis]]).tolist() if np.ndim(cuts) else cuts
    return list(built_in("split", ary, sizes, axis))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(name) for name in ("sum", "mean", "max", "min")},
    **{"amax": _reduction("max"), "amin": _reduction("min"), "argmax": _argmax, "var": _variance},
    **{"transpose": _transpose, "broadcast_to": _broadcast_to, "split": _split},
    **{"expand_dims": _reshaped_as(np.expand_dims), "squeeze": _reshaped_as(np.squeeze)},
    **{name: operator.attrgetter(name) for name in ("shape", "ndim", "size")},
    "argmin": lambda a, axis=None, *, keepdims=False: _argmax(-a, axis, keepdims=keepdims),
    "std": lambda a, axis=None, *, ddof=0, keepdims=False: _variance(a, axis, ddof=ddof, keepdims=keepdims) ** 0.5,
    "any": lambda a, axis=None, *, keepdims=False: built_in("max", a != 0, axis, keepdims) > 0,
    "all": lambda a, axis=None, *, keepdims=False: built_in("min", a != 0, axis, keepdims) > 0,
    "cumsum": lambda a, axis=None: built_in("cumsum", a.reshape(-1) if axis is None else a, axis or 0),
    "where": lambda condition, x, y: built_in("where", condition, x, y),
    "clip": lambda a, a_min=None, a_max=None: built_in("clamp", a, a_min, a_max),
    "round": lambda a: built_in("round", a),
    "reshape": lambda a, shape: a.reshape(shape),
    "ravel": lambda a: a.reshape(-1),
    "swapaxes": lambda a, axis1, axis2: built_in("transpose", a, axis1, axis2),
    "concatenate": lambda arrays, axis=0: built_in("concat", arrays, axis),
    "stack": lambda arrays, axis=0: built_in("stack", arrays, axis),
    "take_along_axis": lambda arr, indices, axis=-1: built_in("take_along", arr, indices, axis),
    "zeros_like": lambda a: cast(built_in("zeros", a.shape), a.dtype),
    "ones_like": lambda a: cast(built_in("ones", a.shape), a.dtype),
    "astype": lambda x, dtype: cast(x, dtype),
    "copy": lambda a: a,
}
_REDUCED = {"add": "sum", "maximum": "max", "minimum": "min"}
_METHODS = ("sum", "mean", "max", "min", "argmax", "argmin", "var", "std", "any", "all", "cumsum", "clip", "round")
METHODS = {"flatten": "ravel", **{name: name for name in (*_METHODS, "ravel", "swapaxes", "squeeze", "copy")}}


def call_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = ufunc.__name__
    if current.recording is None:  # the trace has ended, and the values are known
        return getattr(ufunc, method)(*_known(args), **keywords)
    if method == "reduce" and name in _REDUCED:
        return _call(_REDUCED[name], FUNCTIONS, args, {"axis": 0, **keywords})
    if keywords:
        hint = "bind the result to a name; `store` writes a caller's buffer"
        raise Error(f"a traced `np.{name}` cannot take `{next(iter(keywords))}`", hint, python_origin())
    return _call(name if method == "__call__" else f"{name}.{method}", UFUNCS, args, {})


def call_function(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if current.recording is None:
        return function(*_known(args), **dict(zip(keywords, _known(list(keywords.values())), strict=True)))
    name = function.__name__ if function.__module__ == "numpy" else f"{function.__module__[6:]}.{function.__name__}"
    return _call(name, FUNCTIONS, args, keywords)


def _known(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_known, value))
    return value.numpy() if isinstance(value, Traced) else value


def _call(name: str, table: Mapping[str, Callable[..., Any]], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if name not in table:
        raise Error(f"`np.{name}` cannot be traced", suggest(name, table, "spell it with `lanec.ops`"), python_origin())
    if table is FUNCTIONS and inspect.isfunction(table[name]):
        try:
            (signature := inspect.signature(table[name])).bind(*args, **keywords)
        except TypeError as fault:
            hint = f"it takes {', '.join(signature.parameters)}"
            raise Error(f"a traced `np.{name}` cannot be called so: {fault}", hint, python_origin()) from None
    return table[name](*args, **keywords)
