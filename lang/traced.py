"""The symbolic tensor that a traced function sees, and the way from Python's values to the language's and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from math import prod
from typing import Any, NoReturn

import numpy as np

from lanec.ir.errors import Error
from lanec.ir.graph import DType, Tensor, fixed_sizes

from . import indexing
from .library import Builtin
from .operators import binary, unary
from .recording import Recording, current, python_origin
from .values import Value

HALVES = ("f16", "bf16")
ARRAY_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32", "bool": "bool"}
WEAK = "weak"  # the precision of a Python float, which takes that of whatever it meets
SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@cache
def numpy_type(name: str) -> np.dtype:
    """ml_dtypes is slow to import, so only those who use bf16 wait for it."""
    return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bf16" else ARRAY_TYPES[name])


def type_name(dtype: Any) -> str:
    """The type in which arrays of a NumPy type are traced: a key of `ARRAY_TYPES`."""
    if isinstance(dtype, str) and dtype in (*ARRAY_TYPES, "bfloat16"):
        return dtype.replace("bfloat", "bf")
    try:
        kind = np.dtype(dtype)
    except TypeError:
        raise Error(f"{dtype!r} is not a type", f"use one of {', '.join(ARRAY_TYPES)}", python_origin()) from None
    exact = next((name for name, known in ARRAY_TYPES.items() if known == kind.name), None)
    if name := exact or {"f": "f32", "i": "i32", "u": "i32"}.get(kind.kind):
        return name
    raise Error(f"cannot trace {kind} values", f"convert them to one of {', '.join(ARRAY_TYPES)}", python_origin())


def computed_as(name: str) -> DType:
    return "i32" if name == "i32" else "bool" if name == "bool" else "f32"


def converted(array: np.ndarray, name: str) -> np.ndarray:
    """A contiguous array of that type; the same one if it is one already."""
    if name == "i32" and array.dtype != np.int32 and array.size and not -(2**31) <= array.min() <= array.max() < 2**31:
        raise Error(f"these {array.dtype} values do not fit in 32 bits", "make them floats", python_origin())
    with np.errstate(over="ignore"):
        return np.asarray(array, numpy_type(name), order="C")


def apply(name: str, function: Callable[..., Value], *args: Any, precision: str = "", **keywords: Any) -> Any:
    """Calls `function(recording, *args, **keywords)` on the language's values, and gives Python's."""
    recording, seen = current.recording, set[str]()
    if recording is None:
        _refuse_stranger()

    def inward(value: Any) -> Value:
        if isinstance(value, Traced) and value.recording is recording:
            seen.update([value.precision] if value.tensor.dtype == "f32" else [])
            return value.tensor
        if isinstance(value, list | tuple | range):
            return tuple(map(inward, value))
        if isinstance(value, slice):
            return slice(*inward([value.start, value.stop, value.step]))
        if isinstance(value, np.generic):
            return converted(np.asarray(value), computed_as(type_name(value.dtype))).item()
        if isinstance(value, np.ndarray | Traced) or hasattr(value, "__dlpack__"):
            array = value.numpy() if isinstance(value, Traced) else as_numpy(value)
            kind = type_name(array.dtype)
            seen.update([kind] if computed_as(kind) == "f32" else [])
            return recording.emitter.literal(converted(array, computed_as(kind)), computed_as(kind))
        if callable(value):  # attention's `score`
            names = ("s", "head", "query_pos", "key_pos")
            return Builtin("score", names, frozenset(), lambda _, **pair: inward(value(*outward((*pair.values(),)))))
        if value is None or value is ... or isinstance(value, int | float | str):
            return value
        raise Error(f"cannot trace a `{type(value).__name__}`", "pass arrays, numbers, and lists of them")

    def outward(value: Value) -> Any:
        if isinstance(value, tuple):
            return tuple(map(outward, value))
        strong = seen - {WEAK}
        common = WEAK if seen and not strong else next(iter(strong)) if len(strong) == 1 else "f32"
        return Traced(recording, value, precision or common) if isinstance(value, Tensor) else value

    def add_ops() -> Value:
        return function(recording, *map(inward, args), **{key: inward(value) for key, value in keywords.items()})

    return outward(recording.record(name, add_ops))


def built_in(name: str, /, *args: Any, **keywords: Any) -> Any:
    def call(recording: Recording, /, *values: Value, **named: Value) -> Value:
        return recording.built_in(name, list(values), named)

    return apply(name, call, *args, precision=name if name in ("f32", *HALVES) else "", **keywords)


def operate(name: str, x: Any, y: Any) -> Any:
    symbol = {**SYMBOLS, **COMPARISONS}.get(name, name)
    return apply(name.removeprefix("true"), lambda recording, a, b: binary(recording.emitter, symbol, a, b), x, y)


def cast(x: Any, dtype: Any) -> Any:
    name = type_name(dtype)
    return operate("ne", x, 0) if name == "bool" else built_in(name, x)


def modulate(x: Any, shift: Any, scale: Any) -> Any:
    def compose(recording: Recording, x: Value, shift: Value, scale: Value) -> Value:
        b = recording.emitter
        return binary(b, "+", binary(b, "*", x, binary(b, "+", 1, scale)), shift)

    return apply("modulate", compose, x, shift, scale)


def as_numpy(value: Any) -> np.ndarray:
    """A view of an array in the host's memory."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as fault:
        hint = "pass an array that lies on the CPU, has a type that NumPy knows, and needs no gradient"
        raise Error(f"cannot read this `{type(value).__name__}`: {fault}", hint, python_origin()) from None


def _refuse_stranger() -> NoReturn:
    hint = "a traced value lives only in its own trace and thread; return it, or hold it until the trace ends"
    raise Error("this value's trace is not open here", hint, python_origin())


class Traced:
    """Halves are widened as they are read, and rounded only by a cast or as a result."""

    def __init__(self, recording: Recording, tensor: Tensor, precision: str) -> None:
        self.recording, self.tensor, self.precision = recording, tensor, precision
        self.value: Any = None  # set when an explicit trace ends, if this is held then
        if recording.watcher:
            recording.watcher(self)

    @property
    def type(self) -> str:
        return self.precision if self.tensor.dtype == "f32" and self.precision in HALVES else self.tensor.dtype

    @property
    def dtype(self) -> np.dtype:
        return numpy_type(self.type)

    @property
    def shape(self) -> tuple[int, ...]:
        return fixed_sizes(self.tensor.shape)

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

    def astype(self, dtype: Any) -> Traced:
        return cast(self, dtype)

    def reshape(self, *shape: Any) -> Traced:
        return built_in("reshape", self, shape[0] if len(shape) == 1 and np.ndim(shape[0]) else shape)

    def transpose(self, *axes: Any) -> Traced:
        return np.transpose(self, (axes[0] if len(axes) == 1 else axes) or None)  # type: ignore[return-value]

    def __getattr__(self, name: str) -> Any:
        """`x.sum(…)` is `np.sum(x, …)`, and so on."""
        from .numpy_names import METHODS

        if name not in METHODS:
            raise AttributeError(f"a traced value has no `{name}`; `lanec.ops` lists what can be traced")
        return lambda *args, **keywords: getattr(np, METHODS[name])(self, *args, **keywords)

    def __getitem__(self, index: Any) -> Traced:
        items = index if isinstance(index, tuple) else (index,)
        items = tuple(item.tolist() if isinstance(item, np.ndarray) and (item < 0).any() else item for item in items)
        return apply("", lambda recording, x, *at: indexing.read(recording.emitter, x, at, "x"), self, *items)

    def __setitem__(self, index: object, value: object) -> NoReturn:
        hint = "make a new value with `where` or `concat`; `store` writes a caller's buffer"
        raise Error("a traced value cannot be changed in place", hint, python_origin())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[index] for index in range(len(self)))

    def __neg__(self) -> Traced:
        return apply("neg", lambda recording, x: unary(recording.emitter, "-", x), self)

    def __pos__(self) -> Traced:
        return self

    def __abs__(self) -> Traced:
        return built_in("abs", self)

    def __invert__(self) -> Traced:
        return _logical("eq", self, False)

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
        from .numpy_names import call_ufunc

        return call_ufunc(ufunc, method, args, keywords)

    def __array_function__(self, function: Any, _: object, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        from .numpy_names import call_function

        return call_function(function, args, keywords)

    def __repr__(self) -> str:
        return f"<Traced {self.type}{list(self.shape)}>"


def _logical(name: str, x: Any, y: Any) -> Any:
    if any(np.result_type(getattr(side, "dtype", side)) != np.bool_ for side in (x, y)):
        raise Error("`&`, `|`, `^` and `~` take only bools", "compare first, as in `(x != 0) & …`", python_origin())
    return operate(name, x, y)


def _define(method: str, name: str, run: Callable[[str, Any, Any], Any], reflected: bool = True) -> None:
    setattr(Traced, f"__{method}__", lambda self, other: run(name, self, other))
    if reflected:
        setattr(Traced, f"__r{method}__", lambda self, other: run(name, other, self))


for _name in (*SYMBOLS, *COMPARISONS):
    _define(_name, _name, operate, reflected=_name in SYMBOLS)
for _method, _name in {"and": "and", "or": "or", "xor": "ne"}.items():
    _define(_method, _name, _logical)
