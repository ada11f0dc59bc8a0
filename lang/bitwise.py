"""The operators `& | ^ ~ << >>`, on compile-time integers and on tensors."""

from __future__ import annotations

import operator

from lanec.base.errors import Error
from lanec.ir.affine import Affine
from lanec.ir.graph import Tensor

from .emitter import BITS, Emitter, wrapped
from .limits import MAX_INTEGER_BITS
from .values import Value, checked_integer, describe, integer_too_large
from .whole_numbers import NotAnInteger

# For each operator: its function of integer tensors, of bool tensors, and of compile-time values.
LOGIC = {
    "&": ("bitwise_and", "and", operator.and_),
    "|": ("bitwise_or", "or", operator.or_),
    "^": ("bitwise_xor", "ne", operator.xor),
}
SHIFTS = {"<<": "left_shift", ">>": "right_shift"}


def invert(b: Emitter, x: Value) -> Value:
    _check_operand(b, "~", x)
    if isinstance(x, int | Affine):
        return not x if isinstance(x, bool) else -1 - x
    x = b.tensor(x)
    return b.map("not", x) if x.dtype == "bool" else b.map("bitwise_xor", x, b.literal(-1, x.dtype))


def logic(b: Emitter, symbol: str, x: Value, y: Value) -> Value:
    of_integers, of_bools, of_numbers = LOGIC[symbol]
    for side in (x, y):
        _check_operand(b, symbol, side)
    if isinstance(x, int) and isinstance(y, int):
        return of_numbers(x, y)
    x, y = b.wrapping(x, y)
    dtype = b.dtype_of(x, y)
    return b.elementwise(of_bools if dtype == "bool" else of_integers, b.tensor(x, dtype), b.tensor(y, dtype))


def shift(b: Emitter, symbol: str, x: Value, count: Value) -> Value:
    """A negative count acts as a very large one, as in NumPy: all the bits are shifted out."""
    for side in (x, count):
        _check_operand(b, symbol, side)
    if isinstance(x, int) and isinstance(count, int):
        return _shifted_number(symbol, x, count)
    if isinstance(count, int):
        count = max(-1, min(count, BITS["i64"]))
    elif isinstance(x, int) and symbol == "<<":
        x = wrapped(x, "i64")
    dtype = b.number_type(x, count)
    return b.elementwise(SHIFTS[symbol], b.tensor(x, dtype), b.tensor(count, dtype))


def _shifted_number(symbol: str, x: int, count: int) -> int:
    if symbol == ">>":
        return x >> (count if 0 <= count <= MAX_INTEGER_BITS else MAX_INTEGER_BITS + 1)
    if count < 0 or x == 0:
        return 0
    if count > MAX_INTEGER_BITS:
        raise integer_too_large()
    return checked_integer(x << count)


def _check_operand(b: Emitter, symbol: str, x: Value) -> None:
    if isinstance(x, int | Affine) or (isinstance(x, Tensor | tuple) and b.dtype_of(x) != "f32"):
        return
    hint = "a power is written `**`" if symbol == "^" else "convert with `i32(…)` or `i64(…)`"
    if symbol in "&|":
        hint = f"a comparison beside it needs brackets: `(a < b) {symbol} (c < d)`"
    raise (NotAnInteger if isinstance(x, float) else Error)(
        f"`{symbol}` takes integers and bools, not {describe(x)}", hint
    )
