"""The NumPy functions that can be traced, and the way into them. `numpy_ufuncs.py` has the ufuncs."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from lanec.base.errors import Error, suggest

from . import numpy_reductions as reductions
from . import numpy_views as views
from .array_types import BOOL, is_integer, limits, numpy_type
from .casts import cast, drawn_from, operand, result_type, traced
from .numpy_ufuncs import UFUNCS, apply_ufunc
from .recording import current, python_origin
from .traced import Traced, on_host, open_recording


def _where(condition: Any, x: Any, y: Any) -> Traced:
    chooses, sides = cast(traced(condition), BOOL), (operand(x), operand(y))
    dtype = result_type(partial(np.where, True), *sides)
    return drawn_from(
        [cast(side, dtype) for side in sides], partial(chooses.recording.emitter.map, "where", chooses.tensor)
    )


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x, ends = traced(a), (min if a_min is None else a_min, max if a_max is None else a_max)
    low, high = (None if end is None else operand(end) for end in ends)
    clipped: Any = cast(x, dtype := result_type(np.clip, x, low, high))
    for ufunc, end in ((np.maximum, low), (np.minimum, high)):
        if end is not None and not (is_integer(dtype) and type(end) is int and not _holds(dtype, end)):
            clipped = ufunc(clipped, cast(end, clipped.dtype))
    return clipped


def _holds(dtype: np.dtype, number: int) -> bool:
    return limits(dtype).low <= number <= limits(dtype).high


def _full_like(number: int, a: Traced, dtype: Any = None) -> Traced:
    one = cast(number, a.dtype if dtype is None else numpy_type(dtype))
    return one.like(a.recording.emitter.broadcast(one.tensor, a.shape))


def _astype(x: Traced, dtype: Any, *, copy: bool = True) -> Traced:
    same = not copy and x.dtype == numpy_type(dtype)
    return x.reshape(x.shape) if same else cast(x, numpy_type(dtype))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"sum": reductions.total, "cumsum": reductions.cumsum, "mean": reductions.mean},
    **{"var": reductions.variance, "std": reductions.deviation, "any": reductions.any_of, "all": reductions.all_of},
    **{name: partial(reductions.extreme, name[-3:]) for name in ("max", "min", "amax", "amin")},
    **{name: partial(reductions.position, name[-3:]) for name in ("argmax", "argmin")},
    **{"reshape": views.reshape, "transpose": views.transpose, "swapaxes": views.swapaxes},
    **{"broadcast_to": views.broadcast_to, "split": views.split, "take_along_axis": views.take_along_axis},
    **{"concatenate": views.concatenate, "stack": views.stack},
    **{name: partial(views.reshaped_as, getattr(np, name)) for name in ("expand_dims", "squeeze")},
    **{"where": _where, "clip": _clip, "astype": _astype},
    **{"zeros_like": partial(_full_like, 0), "ones_like": partial(_full_like, 1)},
    "round": lambda a: a if is_integer(a.dtype) else np.rint(a),
    "ravel": lambda a: a.reshape(-1),
    "copy": lambda a: a,
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a: a.size,
}
_METHODS: dict[str, Callable[..., Any]] = {
    **FUNCTIONS,
    "flatten": lambda a: a.reshape(-1).copy(),
    "__getitem__": views.read,
}
_REDUCED = {"add": "sum", "maximum": "max", "minimum": "min"}
# What a handle's `fusion` calls them, where that is not NumPy's name. It leaves out the views.
_SHORT = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv", "remainder": "mod"},
    **{"power": "pow", "negative": "neg", "absolute": "abs", "concatenate": "concat"},
    **dict.fromkeys(("__getitem__", "transpose", "broadcast_to", "copy", "shape", "ndim", "size"), ""),
}


def call_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = ufunc.__name__
    if current.recording is None:  # the trace has ended, and the values are known
        return getattr(ufunc, method)(*_known(args), **keywords)
    if method == "reduce" and name in _REDUCED:
        return _call(_REDUCED[name], FUNCTIONS, args, {"axis": 0, **keywords})
    if keywords:
        hint = "bind the result to a name, and convert with `astype`; `store` writes a caller's buffer"
        raise Error(f"a traced `np.{name}` cannot take `{next(iter(keywords))}`", hint, python_origin())
    _check_known(name if method == "__call__" else f"{name}.{method}", UFUNCS)
    if (scalar := on_host(ufunc, tuple(args))) is not None:
        return scalar
    return _recorded(name, partial(apply_ufunc, ufunc), args)


def call_function(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if current.recording is None:
        return function(*_known(args), **dict(zip(keywords, _known(list(keywords.values())), strict=True)))
    name = function.__name__ if function.__module__ == "numpy" else f"{function.__module__[6:]}.{function.__name__}"
    return _call(name, FUNCTIONS, args, keywords)


def call_method(name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if current.recording is None:
        return operator.methodcaller(name, *_known(args[1:]), **keywords)(args[0].numpy())
    return _call(name, _METHODS, args, keywords)


def _known(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_known, value))
    return value.numpy() if isinstance(value, Traced) else value


def _check_known(name: str, names: Collection[str]) -> None:
    if name not in names:
        raise Error(f"`np.{name}` cannot be traced", suggest(name, names, "write it with `lanec.ops`"), python_origin())


_signature = cache(inspect.signature)


def _call(name: str, table: Mapping[str, Callable[..., Any]], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    _check_known(name, table)
    signature = _signature(table[name])
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as fault:
        hint = f"it takes {', '.join(signature.parameters)}"
        raise Error(f"a traced `np.{name}` cannot be called so: {fault}", hint, python_origin()) from None
    if name in ("shape", "ndim", "size"):
        return table[name](*bound.args)
    return _recorded(name, partial(table[name], **bound.kwargs), bound.args)


def _recorded(name: str, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    def add_ops() -> Any:
        given = [traced(x) if isinstance(x, Traced) else x for x in args]  # a finished trace's values are arrays
        result = function(*given)
        return result.like(result.tensor) if any(result is x for x in given) else result

    return open_recording().record(_SHORT.get(name, name), add_ops)
