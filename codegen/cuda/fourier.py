"""Prints one line of an `rfft` nest: whole, or the halves that go before and after a library's complex transform."""

from __future__ import annotations

from lanec.ir.affine import nominal
from lanec.ir.fourier import Transform, transform_of
from lanec.ir.kernels.expr import Nest

from ..expressions import Expressions, variable
from ..fourier import BUFFERS, calls_for
from ..printing import Lines


def transform_in(nest: Nest) -> Transform:
    assert nest.inner is not None
    return transform_of(nominal(nest.inner.extent))


def whole_line(printer: Expressions, nest: Nest, offset: int) -> tuple[Lines, int]:
    """A transform in the block's local memory from `offset` on, and the bytes that it takes there."""
    transform = transform_in(nest)
    calls, result, _ = calls_for(transform, f"b{nest.table}")
    first, second = BUFFERS
    return [
        f"float *const {first} = (float *)(site.locals + {offset}), *const {second} = {first} + {2 * transform.size};",
        line_begin(printer, nest, first, pairs=False),
        *(f"{name}<{', '.join(map(str, sizes))}>(threads, {', '.join(pointers)});" for name, sizes, pointers in calls),
        line_end(printer, nest, result, pairs=False),
    ], 16 * transform.size


def line_begin(printer: Expressions, nest: Nest, points: str, pairs: bool) -> str:
    assert nest.inner is not None
    value = f"[&](int64_t {variable(nest.inner.symbol)}) {{ return {printer.value(nest.value)}; }}"
    return f"lc_rfft_begin<{_layout(nest, pairs)}>(threads, {points}, {value});"


def line_end(printer: Expressions, nest: Nest, points: str, pairs: bool) -> str:
    indices = ", ".join(f"int64_t {variable(loop.symbol)}" for loop in nest.fills)
    store = f"[&]({indices}, float value) {{ {printer.element(nest.out)} = value; }}"
    return f"lc_rfft_end<{_layout(nest, pairs)}>(threads, {points}, b{nest.table}, {store});"


def _layout(nest: Nest, pairs: bool) -> str:
    transform = transform_in(nest)
    return f"{transform.length}, {transform.points if pairs else transform.size}, {int(pairs)}"
