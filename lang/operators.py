"""The operators: on compile-time values, on row counts and on tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from lanec.base.errors import Error
from lanec.ir.affine import Affine, Dim, bounds
from lanec.ir.graph import Tensor
from lanec.ir.ops import Map

from . import bitwise
from .emitter import I32_MAX, Emitter, is_countable
from .limits import MAX_INTEGER_BITS
from .matmul import matmul
from .values import (
    NUMBERS,
    RUN_TIME,
    Config,
    Value,
    check_list,
    check_string,
    checked_integer,
    describe,
    integer_too_large,
    truth,
)

ARITHMETIC: dict[str, tuple[str, Callable[..., Value]]] = {
    "+": ("add", operator.add),
    "-": ("sub", operator.sub),
    "*": ("mul", operator.mul),
    "/": ("div", operator.truediv),
    "//": ("floordiv", operator.floordiv),
    "%": ("mod", operator.mod),
    "**": ("pow", operator.pow),
}
NUMERIC = (*NUMBERS, *RUN_TIME)
MAX_UNROLLED_POWER = 8


def unary(b: Emitter, symbol: str, x: Value) -> Value:
    if symbol == "not":
        return b.map("not", b.tensor(x, "bool")) if isinstance(x, RUN_TIME) else not truth(x, "the operand")
    if symbol == "~":
        return bitwise.invert(b, x)
    if isinstance(x, Tensor):
        x = b.tensor(x, b.number_type(x))
        return b.map("neg", x) if symbol == "-" else x
    if not isinstance(x, int | float | Affine):
        raise Error(f"`{symbol}` cannot take {describe(x)}", _hint(x))
    return x * (-1 if symbol == "-" else 1)


def binary(b: Emitter, symbol: str, x: Value, y: Value) -> Value:
    """Any binary operator but `??`, once both sides are known."""
    if symbol in ARITHMETIC:
        return _arithmetic(b, symbol, x, y)
    if symbol == "@":
        return matmul(b, x, y)
    if symbol in bitwise.LOGIC:
        return bitwise.logic(b, symbol, x, y)
    if symbol in bitwise.SHIFTS:
        return bitwise.shift(b, symbol, x, y)
    if symbol in ("and", "or"):
        if isinstance(x, RUN_TIME):
            return b.elementwise(symbol, b.tensor(x, "bool"), b.tensor(y, "bool"))
        return x if decides(symbol, x) else y
    if symbol in ("==", "!="):
        return _equality(b, x, y, symbol == "==")
    if symbol in ("in", "not in"):
        found = _contains(b, x, y)
        return found if symbol == "in" else unary(b, "not", found)
    return _order(b, symbol, x, y)


def decides(symbol: str, left: Value) -> bool:
    """Whether `and` or `or` has its result from the left side alone."""
    return not isinstance(left, RUN_TIME) and truth(left, "the operand") == (symbol == "or")


def _arithmetic(b: Emitter, symbol: str, x: Value, y: Value) -> Value:
    if isinstance(x, NUMBERS) and isinstance(y, NUMBERS):
        return _on_numbers(symbol, x, y)
    if isinstance(x, int | Affine) and isinstance(y, int | Affine):
        count = _on_counts(symbol, x, y)
        if count is not None and is_countable(count):
            return b.checked_count(count)
    if not _has_tensor_result(x, y):
        return _on_sequences(b, symbol, x, y)
    fn = ARITHMETIC[symbol][0]
    inverse = symbol == "/" or (symbol == "**" and isinstance(y, int) and y < 0)
    if symbol in ("+", "-", "*"):
        x, y = b.wrapping(x, y)
    dtype = "f32" if inverse else b.number_type(x, y)
    if symbol == "**" and isinstance(y, NUMBERS) and y in range(1, MAX_UNROLLED_POWER + 1):
        return _multiplied(b, b.tensor(x, dtype), int(y))
    operands = b.tensor(x, dtype), b.tensor(y, dtype)
    if isinstance(y, int) and y:
        return b.add(Map(tuple(operands), fn))  # a known divisor needs no check
    return b.elementwise(fn, *operands)


def _has_tensor_result(x: Value, y: Value) -> bool:
    if isinstance(x, Tensor) or isinstance(y, Tensor):
        return isinstance(x, (*NUMERIC, tuple)) and isinstance(y, (*NUMERIC, tuple))
    return isinstance(x, NUMERIC) and isinstance(y, NUMERIC)


def _on_numbers(symbol: str, x: float, y: float) -> float:
    if symbol == "**":
        if not (isinstance(x, int) and isinstance(y, int) and y >= 0):
            with np.errstate(all="ignore"):
                return float(np.power(float(x), float(y)))
        if (abs(x).bit_length() - 1) * y > MAX_INTEGER_BITS:
            raise integer_too_large()
    elif y == 0 and symbol in ("/", "//", "%"):
        raise Error("division by zero", "the divisor is 0 at compile time; for an infinity, write `inf`")
    result = ARITHMETIC[symbol][1](x, y)
    return checked_integer(result) if isinstance(result, int) else result


def _on_counts(symbol: str, x: Dim, y: Dim) -> Dim | None:
    """The result as a row count, if it is one."""
    if any(isinstance(side, int) and abs(side) > I32_MAX for side in (x, y)):
        return None
    scales = symbol == "*" and (isinstance(x, int) or isinstance(y, int))
    divides = symbol in ("//", "%") and isinstance(y, int) and y > 0
    if symbol in ("+", "-") or scales or divides:
        return ARITHMETIC[symbol][1](*(side * 1 for side in (x, y)))  # `* 1` makes a bool an int
    return None


def _on_sequences(b: Emitter, symbol: str, x: Value, y: Value) -> Value:
    if symbol == "*" and isinstance(x, int):
        x, y = y, x
    joins = symbol == "+" and type(x) is type(y)
    if not isinstance(x, tuple | str) or not (joins or (symbol == "*" and isinstance(y, int))):
        raise _mismatch(symbol, x, y)
    (check_string if isinstance(x, str) else check_list)(len(x) + len(y) if joins else len(x) * y)
    result = x + y if joins else x * (max(y, 0) if x else 0)
    return b.checked_list(result) if isinstance(result, tuple) else result


def _multiplied(b: Emitter, x: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return x
    half = _multiplied(b, x, exponent // 2)
    square = b.map("mul", half, half)
    return b.map("mul", square, x) if exponent % 2 else square


def _equality(b: Emitter, x: Value, y: Value, equal: bool) -> Value:
    if isinstance(x, tuple) and isinstance(y, tuple) and len(x) == len(y):
        b.spend(2 * len(x))
        pairs = [_equality(b, left, right, True) for left, right in zip(x, y, strict=True)]
        same = False if False in pairs else _combined(b, "and", pairs, True)
        return same if equal else unary(b, "not", same)
    if isinstance(x, Config) and isinstance(y, Config):
        return (x.entries is y.entries) == equal
    if not (isinstance(x, RUN_TIME) or isinstance(y, RUN_TIME)) or not _has_tensor_result(x, y):
        return (x == y) == equal
    if isinstance(x, int | Affine) and isinstance(y, int | Affine):
        low, high = bounds(x - y)
        if low == high or low > 0 or high < 0:
            return (low == 0) == equal
    dtype = b.dtype_of(x, y)
    return b.elementwise("eq" if equal else "ne", b.tensor(x, dtype), b.tensor(y, dtype))


def _combined(b: Emitter, fn: str, results: list[Value], otherwise: bool) -> Value:
    """`and` or `or` over those of `results` that only run time knows."""
    tensors = [result for result in results if isinstance(result, Tensor)]
    return reduce(lambda x, y: b.elementwise(fn, x, y), tensors) if tensors else otherwise


def _contains(b: Emitter, x: Value, among: Value) -> Value:
    if isinstance(x, str) and isinstance(among, str):
        return x in among
    if isinstance(x, str) and isinstance(among, Config):
        return among.has(x)
    if not isinstance(among, tuple):
        raise Error(f"cannot look for {describe(x)} in {describe(among)}", "`in` takes a list: `x in [a, b]`")
    b.spend(2 * len(among))
    matches = [_equality(b, x, item, True) for item in among]
    return True if True in matches else _combined(b, "or", matches, False)


def _order(b: Emitter, symbol: str, x: Value, y: Value) -> Value:
    strict = symbol in ("<", ">")
    small, large = (x, y) if symbol in ("<", "<=") else (y, x)
    if (isinstance(x, NUMBERS) and isinstance(y, NUMBERS)) or (isinstance(x, str) and isinstance(y, str)):
        return small < large if strict else small <= large
    if not _has_tensor_result(x, y):
        raise _mismatch(symbol, x, y)
    if isinstance(x, int | Affine) and isinstance(y, int | Affine):
        low, high = bounds(large - small - int(strict))
        if low >= 0 or high < 0:
            return low >= 0
    dtype = b.number_type(x, y)
    return b.elementwise("lt" if strict else "le", b.tensor(small, dtype), b.tensor(large, dtype))


def _mismatch(symbol: str, x: Value, y: Value) -> Error:
    return Error(f"`{symbol}` cannot take {describe(x)} and {describe(y)}", _hint(x, y))


def _hint(*operands: Value) -> str:
    if any(x is None for x in operands):
        return "give the `none` a default with `??`; a function without `return` gives `none`"
    if any(isinstance(x, str) for x in operands):
        return 'a string takes other values in braces: "layers.{i}"'
    if any(isinstance(x, tuple) for x in operands):
        return "`f32(list)` makes a list of numbers a tensor; `a, b = …` takes several values apart"
    return "it takes numbers and tensors"
