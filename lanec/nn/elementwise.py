"""The functions of the `map` primitive, in torch."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from .code import Value

INTEGERS = {"i32": torch.int32, "i64": torch.int64, "bool": torch.bool}
# These take a Python number for one operand, which leaves the other's precision as it is.
TAKE_NUMBERS = frozenset({"add", "sub", "mul", "div", "pow", "minimum", "maximum", "eq", "ne", "lt", "le", "where"})


def _divisor(y: Value) -> Value:
    """A zero has been checked for, or lies in a branch that is not taken. The least integer over -1 would trap."""
    return torch.where((y == 0) | (y == -1), 1, y)


def floordiv(x: Value, y: Value) -> Value:
    if x.is_floating_point():
        return x.detach() // y.detach()
    return torch.where(y == -1, -x, x // _divisor(y))


def mod(x: Value, y: Value) -> Value:
    return x % (y if x.is_floating_point() else _divisor(y))


def power(x: Value, y: Value) -> Value:
    if isinstance(x, float) or isinstance(y, float) or x.is_floating_point():
        return x**y
    return torch.where(y < 0, 0, x ** y.clamp_min(0))


def minimum(x: Value, y: Value) -> Value:
    if isinstance(x, float):
        return y.clamp_max(x)
    return x.clamp_max(y) if isinstance(y, float) else torch.minimum(x, y)


def maximum(x: Value, y: Value) -> Value:
    if isinstance(x, float):
        x, y = y, x
    if isinstance(y, float):
        return x.clamp_min(y) if y else x.relu()
    return torch.maximum(x, y)


def divide(x: Value, y: Value) -> Value:
    """`number / tensor` would multiply by a reciprocal, and round twice."""
    return (y.new_full((), x) if isinstance(x, float) else x) / y


def f16(x: Value) -> Value:
    return _rounded(x, torch.float16)


def bf16(x: Value) -> Value:
    return _rounded(x, torch.bfloat16)


def _rounded(x: Value, dtype: Value) -> Value:
    """The gradient passes straight through, unrounded."""
    return x.detach().to(dtype).to(x.dtype) + torch.where(x.isfinite(), x - x.detach(), 0)


def i32(x: Value) -> Value:
    if x.is_floating_point():
        x = x.float() if x.element_size() < 4 else x
        x = x.nan_to_num(0).clamp(-(2.0**31), 2.0**31).long().clamp_max(2**31 - 1)
    return x.int()


def i64(x: Value) -> Value:
    return (torch.where(x.abs() < 2.0**63, x, 0) if x.is_floating_point() else x).long()


def to_float(x: Value, like: Value) -> Value:
    return x.to(torch.promote_types(like.dtype, torch.float32))


_SAME_NAMES = "neg abs exp log log1p sqrt sin cos tanh erf floor ceil round where bitwise_and bitwise_or bitwise_xor"
FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(torch, name) for name in _SAME_NAMES.split()},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le")},
    **{fn.__name__: fn for fn in (floordiv, mod, minimum, maximum, f16, bf16, i32, i64)},
    **{name: getattr(torch, f"logical_{name}") for name in ("and", "or", "not")},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("left_shift", "right_shift")},
    "div": divide,
    "pow": power,
}
