"""The symbolic array that a traced function sees. It has NumPy's types, and `numpy_names.py` has NumPy's functions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import cached_property
from math import prod
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from lanec.base.errors import Error
from lanec.ir.graph import NUMPY_TYPES, Tensor, fixed_sizes

from .aliases import Memory
from .array_types import Bounds, by_numpy, converted, held_as, limits, numpy_type, short_name
from .recording import Recording, current, python_origin

# Python's operators, and their ufuncs.
ARITHMETIC = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "matmul": "matmul", "lshift": "left_shift", "rshift": "right_shift"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
}
COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}
METHODS = frozenset(
    {"sum", "mean", "max", "min", "argmax", "argmin", "var", "std", "any", "all", "cumsum", "clip", "round"}
    | {"astype", "flatten", "ravel", "swapaxes", "squeeze", "copy"}
)


def open_recording() -> Recording:
    return current.recording or _refuse_stranger()


def _refuse_stranger() -> NoReturn:
    hint = "a traced value lives only in its own trace and thread; return it, or hold it until the trace ends"
    raise Error("this value's trace is not open here", hint, python_origin())


class Traced:
    """`tensor` holds its values exactly: a half is a rounded `f32`, and an integer has the bits that `bounds` need."""

    dispatch: ClassVar[ModuleType]  # `numpy_names`, which is written on this class

    def __init__(self, tensor: Tensor, dtype: np.dtype, bounds: Bounds | None = None) -> None:
        self.tensor = tensor
        self._begin(fixed_sizes(tensor.shape), dtype, bounds)

    def _begin(self, shape: tuple[int, ...], dtype: np.dtype, bounds: Bounds | None) -> None:
        self.recording, self.shape, self.dtype, self.bounds = open_recording(), shape, dtype, bounds or limits(dtype)
        self.memory = Memory(shape)
        self.value: Any = None  # set when an explicit trace ends, if this is held then
        self.recording.on_value(self)

    def like(self, tensor: Tensor) -> Traced:
        """A value that holds some of the same elements."""
        return Traced(tensor, self.dtype, self.bounds)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def T(self) -> Traced:
        return self.transpose()

    def numpy(self) -> np.ndarray:
        if self.value is None and self.recording is not current.recording:
            _refuse_stranger()
        if self.value is None:
            self._refuse("read")
        return np.asarray(self.value)

    def reshape(self, *shape: Any, **keywords: Any) -> Traced:
        return self.dispatch.call_function(np.reshape, (self, shape[0] if len(shape) == 1 else shape), keywords)

    def transpose(self, *axes: Any) -> Traced:
        return self.dispatch.call_function(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def __getattr__(self, name: str) -> Any:
        """`x.sum(…)` is `np.sum(x, …)`, and so on."""
        if name not in METHODS:
            raise AttributeError(f"a traced value has no `{name}`; `lanec.ops` lists what can be traced")
        return lambda *args, **keywords: self.dispatch.call_method(name, (self, *args), keywords)

    def __getitem__(self, index: Any) -> Traced:
        return self.dispatch.call_method("__getitem__", (self, index), {})

    def __setitem__(self, index: object, value: object) -> NoReturn:
        hint = "make a new value with `where` or `concat`; `store` writes a caller's buffer"
        raise Error("a traced value cannot be changed in place", hint, python_origin())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def _refuse(self, verb: str) -> NoReturn:
        hint = "its value comes at run time; to choose by data, use `lanec.ops.where(condition, a, b)`"
        raise Error(f"cannot {verb} a traced value", hint, python_origin())

    def __bool__(self) -> bool:
        return self._refuse("branch on") if self.value is None else bool(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __index__(self) -> int:
        return self.numpy().__index__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        return self.dispatch.call_ufunc(ufunc, method, args, keywords)

    def __array_function__(self, function: Any, _: object, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self.dispatch.call_function(function, args, keywords)

    def __repr__(self) -> str:
        return f"<Traced {short_name(self.dtype)}{list(self.shape)}>"

    if TYPE_CHECKING:  # they are defined below

        def __add__(self, other: Any) -> Traced: ...
        def __neg__(self) -> Traced: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __add__
        __abs__ = __invert__ = __neg__


class HostScalar(Traced):
    """A Python float argument, or a number made from those alone. Python computes it, on each call, in its own way.

    `sample` is its value in the traced call, and `source` its number in the feed.
    """

    def __init__(self, sample: Any, source: int) -> None:
        self.sample, self.source = sample, source
        self._begin((), numpy_type(type(sample)), None)

    @cached_property
    def tensor(self) -> Tensor:  # type: ignore[override]
        return self.parameter(self.dtype)

    def parameter(self, dtype: np.dtype) -> Tensor:
        held, source = held_as(dtype, limits(dtype)), self.source
        stored = np.dtype(NUMPY_TYPES[held])

        def convert(values: list[Any]) -> np.ndarray:
            array = by_numpy(np.array, values[source], dtype)
            return array if dtype is stored else converted(array, stored)

        return self.recording.parameter((), held, self.recording.feed.add(convert))


def on_host(function: Callable[..., Any], args: tuple[Any, ...]) -> HostScalar | None:
    """A function's result as a host scalar; none unless the arguments are all numbers that the host knows."""
    recording = current.recording
    if not all(x.recording is recording if type(x) is HostScalar else np.isscalar(x) for x in args):
        return None
    parts = [(x.source, None) if isinstance(x, HostScalar) else (None, x) for x in args]

    def compute(values: list[Any]) -> Any:
        return function(*[x if source is None else values[source] for source, x in parts])

    sample = function(*(x.sample if isinstance(x, HostScalar) else x for x in args))
    return HostScalar(sample, open_recording().feed.add(compute))


def _define(name: str, ufunc: str) -> None:
    python, numpy = getattr(operator, f"__{name}__"), getattr(np, ufunc)

    def run(*args: Any) -> Any:
        if (scalar := on_host(python, args)) is not None:
            return scalar
        squares = name == "pow" and type(args[1]) is int and args[1] == 2  # bools then give int8
        return Traced.dispatch.call_ufunc(np.square if squares else numpy, "__call__", args[: 1 if squares else 2], {})

    setattr(Traced, f"__{name}__", run)
    if name in ARITHMETIC:
        setattr(Traced, f"__r{name}__", lambda self, other: run(other, self))
        setattr(Traced, f"__i{name}__", lambda self, other: _updated(self, run(self, other)))


def _updated(old: Traced, new: Any) -> Any:
    """`x += y` keeps the type of `x`. Scalars, and what NumPy could not store in `x`, are only bound anew."""
    if old.recording is not current.recording or not old.shape or new.shape != old.shape:
        return new
    if not np.can_cast(new.dtype, old.dtype, "same_kind") and (old.dtype.kind in "biu"):
        return new
    old.memory.write()
    return new.astype(old.dtype)


for _name, _ufunc in {**ARITHMETIC, **COMPARISONS, **UNARY}.items():
    _define(_name, _ufunc)
