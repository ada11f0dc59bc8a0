"""`@`, `matvec` and `vecmat`: the `matvec` primitive, with views around it."""

from __future__ import annotations

from lanec.base.errors import Error
from lanec.ir.graph import Tensor, shape_text
from lanec.ir.ops import Matvec, Reduce

from .emitter import Emitter
from .values import Value


def matvec(b: Emitter, m: Value, v: Value) -> Tensor:
    return _apply(b, *_operands(b, m, v))


def vecmat(b: Emitter, v: Value, m: Value) -> Tensor:
    v, m = _operands(b, v, m)
    if len(m.shape) < 2 or not v.shape:
        raise _mismatch(v, m, "`vecmat` takes a vector [..., k] and a matrix [..., k, n]")
    return _by_columns(b, v, m)


def matmul(b: Emitter, x: Value, y: Value) -> Tensor:
    x, y = _operands(b, x, y)
    if not x.shape or not y.shape:
        raise _mismatch(x, y, "a scalar multiplies with `*`")
    if len(y.shape) == 1:
        return _dot(b, x, y) if len(x.shape) == 1 else _apply(b, x, y)
    if len(x.shape) == 1 or len(y.shape) == 2:
        return _by_columns(b, x, y)
    _check_lengths(x, y, -2)
    columns = b.swap_last(y)
    return _apply(b, b.reshape(columns, (*columns.shape[:-2], 1, *columns.shape[-2:])), x)


def _operands(b: Emitter, x: Value, y: Value) -> tuple[Tensor, Tensor]:
    dtype = b.number_type(x, y)
    return b.tensor(x, dtype), b.tensor(y, dtype)


def _apply(b: Emitter, m: Tensor, v: Tensor) -> Tensor:
    if len(m.shape) == len(v.shape) + 1 > 2:
        v = b.with_rows(v, m.shape[0])
    return b.add(Matvec(m, v))


def _dot(b: Emitter, x: Tensor, y: Tensor) -> Tensor:
    if x.rows is not None or y.rows is not None:
        return _across_rows(b, x, y)
    _check_lengths(x, y, -1)
    m, v = (y, x) if y.role == "constant" else (x, y)
    return b.reshape(b.add(Matvec(b.reshape(m, (1, *m.shape)), v)), ())


def _by_columns(b: Emitter, v: Tensor, m: Tensor) -> Tensor:
    if len(v.shape) == 1 and len(m.shape) == 2 and (v.rows is not None or m.rows is not None):
        return _across_rows(b, v, m)
    _check_lengths(v, m, -2)
    return _apply(b, b.swap_last(m), v)


def _across_rows(b: Emitter, v: Tensor, m: Tensor) -> Tensor:
    """v[T] times m[T] or m[T, n]. A transpose would move the row count from the front, so this is a sum."""
    v = b.with_rows(v, m.shape[0])
    _check_lengths(v, m, 0)
    terms = b.map("mul", b.reshape(v, (*v.shape, *(1 for _ in m.shape[1:]))), m)
    return b.reshape(b.add(Reduce(terms, "sum", 0)), m.shape[1:])


def _check_lengths(x: Tensor, y: Tensor, axis: int) -> None:
    if x.shape[-1] != y.shape[axis]:
        hint = f"the inner sizes, {x.shape[-1]} and {y.shape[axis]}, must be equal; `transpose` swaps a matrix's axes"
        raise _mismatch(x, y, hint)


def _mismatch(x: Tensor, y: Tensor, hint: str) -> Error:
    return Error(f"cannot multiply {shape_text(x.shape)} by {shape_text(y.shape)}", hint)
