"""Prints indices and scalar expressions as C. No text from a program is printed: only numbers and our own names."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from lanec.ir.affine import Atom, Dim, Opaque, Symbol, bounds, of
from lanec.ir.kernels.code import Block
from lanec.ir.kernels.expr import Apply, Choose, Const, Expr, Load, Loop, Nest, Position

from .abi import ROW_COUNTS
from .printing import REDUCERS, Lines, scoped

VALUE_TYPES = {"f32": "float", "i32": "int32_t", "bool": "int32_t", "f64": "double", "i64": "int64_t"}
ELEMENT_TYPES = VALUE_TYPES | {"bool": "uint8_t", "i8": "int8_t", "f16": "uint16_t", "bf16": "uint16_t"}
HALVES = {"f16": "half", "bf16": "brain"}  # as in `lc_to_half` and `lc_from_half`

# By the function's name, and then by its operands' type where that matters.
FUNCTIONS = {
    "add": "({0} + {1})",
    "sub": "({0} - {1})",
    "mul": "({0} * {1})",
    "div": "({0} / {1})",
    "neg": "(-{0})",
    "eq": "({0} == {1})",
    "ne": "({0} != {1})",
    "lt": "({0} < {1})",
    "le": "({0} <= {1})",
    "and": "({0} & {1})",
    "or": "({0} | {1})",
    "not": "(!{0})",
    "bitwise_and": "({0} & {1})",
    "bitwise_or": "({0} | {1})",
    "bitwise_xor": "({0} ^ {1})",
    **{name: f"lc_{name}_i32({{0}}, {{1}})" for name in ("left_shift", "right_shift")},
    "where": "({0} ? {1} : {2})",
    "f32": "((float){0})",
    "i32": "((int32_t){0})",
    "i32 f32": "lc_to_i32({0})",
    "round": "rintf({0})",
    "abs": "fabsf({0})",
    "pow": "powf({0}, {1})",
    "neg i32": "lc_sub_i32(0, {0})",
    "abs i32": "lc_abs_i32({0})",
    **{name: f"{name}f({{0}})" for name in ("sqrt", "sin", "cos", "floor", "ceil")},
    **{name: f"lc_{name}({{0}})" for name in ("exp", "log", "log1p", "tanh", "erf", "f16", "bf16")},
    **{name: f"lc_{name}_f32({{0}}, {{1}})" for name in ("minimum", "maximum", "floordiv", "mod")},
    **{f"{name} i32": f"lc_{name}_i32({{0}}, {{1}})" for name in ("add", "sub", "mul", "pow", "minimum", "maximum")},
    **{f"{name} i32": f"((int32_t)lc_{name}({{0}}, {{1}}))" for name in ("floordiv", "mod")},
    # With 64 bits. Only the CPU has f64: see `cpu/native/wide.h`.
    "f64": "((double){0})",
    "i64": "((int64_t){0})",
    "i32 f64": "lc_i32_of_f64({0})",
    "i64 f32": "lc_to_i64({0})",
    "i64 f64": "lc_i64_of_f64({0})",
    "round f64": "rint({0})",
    "abs f64": "fabs({0})",
    "pow f64": "pow({0}, {1})",
    "neg i64": "lc_sub_i64(0, {0})",
    "abs i64": "lc_abs_i64({0})",
    **{f"{name} f64": f"{name}({{0}})" for name in ("sqrt", "sin", "cos", "floor", "ceil")},
    **{f"{name} f64": f"{name}({{0}})" for name in ("exp", "log", "log1p", "tanh", "erf")},
    **{f"{name} f64": f"lc_{name}_f64({{0}}, {{1}})" for name in ("minimum", "maximum", "floordiv", "mod")},
    **{f"{name} i64": f"lc_{name}_i64({{0}}, {{1}})" for name in ("minimum", "maximum", "floordiv", "mod")},
    **{
        f"{name} i64": f"lc_{name}_i64({{0}}, {{1}})"
        for name in ("add", "sub", "mul", "pow", "left_shift", "right_shift")
    },
}


def bits_of(value: float) -> int:
    """The bits of the nearest f32, which may be infinite."""
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))


def float_of(bits: int) -> float:
    return struct.unpack("f", struct.pack("I", bits))[0]


def number(value: float) -> str:
    if math.isfinite(value):
        return f"({value!r}f)" if math.copysign(1, value) < 0 else f"{value!r}f"
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"


def variable(symbol: Symbol) -> str:
    return symbol.name.removeprefix("#")


class Expressions:
    """Within one block, whose buffers are the variables `b0`, `b1` and so on."""

    functions = FUNCTIONS
    loop_head = "for (int64_t {i} = 0; {i} < {end}; {i}++)"
    sweep_head = "for (int64_t block = {}; block < {}; block++)"

    def __init__(self, block: Block) -> None:
        self.block = block

    def call(self, fn: str, dtype: str, *args: str) -> str:
        return self.functions.get(f"{fn} {dtype}", self.functions[fn]).format(*args)

    def combined(self, nest: Nest, a: str, b: str) -> str:
        """One step of a nest's reduction."""
        return self.call(REDUCERS[nest.fn], nest.out.dtype, a, b)

    def serial(self, loops: Sequence[Loop], lines: Lines) -> Lines:
        """`lines` within plain loops, of which the last is the innermost."""
        for loop in reversed(loops):
            lines = scoped(self.loop_head.format(i=variable(loop.symbol), end=self.index(loop.extent)), lines)
        return lines

    def swept(self, print_nests: Callable[[Sequence[Nest]], Lines]) -> Lines:
        """The block's nests, with a loop over the blocks of keys around those of each sweep."""
        lines = []
        for blocks, nests in groupby(self.block.nests, lambda nest: nest.blocks):
            body = print_nests(list(nests))
            if blocks:
                body = scoped(self.sweep_head.format(*map(self.index, blocks)), body)
            lines += body
        return lines

    def index(self, index: Dim) -> str:
        if isinstance(index, int):
            return str(index)
        terms = [self._atom(atom) if factor == 1 else f"{self._atom(atom)} * {factor}" for atom, factor in index.terms]
        return " + ".join([*terms, *[str(index.offset)] * bool(index.offset)])

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            if atom.name.startswith("#"):
                return variable(atom)
            return f"(int64_t)segment->counts[{ROW_COUNTS + self.block.counts.index(of(atom))}]"
        if isinstance(atom, Opaque):
            return f"lc_clamp({self.value(atom.value)}, {self.index(atom.size)})"
        operand = self.index(atom.operand)
        if atom.kind == "max":
            return f"lc_most({operand}, 0)"
        if bounds(atom.operand)[0] < 0:
            return f"lc_{'floordiv' if atom.kind == '//' else 'mod'}({operand}, {atom.by})"
        return f"(int64_t)((uint64_t)({operand}) {atom.kind[0]} {atom.by})"

    def element(self, load: Load) -> str:
        """The element as it is stored."""
        buffer, (lead, offset) = self.block.buffers[load.slot], load.at
        if buffer.space == "page":
            page = f"segment->pages[{self.index(lead)}] + b{load.slot}"
            return f"(({ELEMENT_TYPES[buffer.element]} *)({page}))[{self.index(offset)}]"
        return f"b{load.slot}[{self.index(lead * buffer.stride + offset)}]"

    def store(self, target: Load, value: Expr) -> str:
        if (element := self.block.buffers[target.slot].element) not in HALVES:
            return f"{self.element(target)} = {self.value(value)};"
        rounded = value.args[0] if isinstance(value, Apply) and value.fn == element else value
        return f"{self.element(target)} = lc_to_{HALVES[element]}({self.value(rounded)});"

    def value(self, expr: Expr) -> str:
        if isinstance(expr, Const) and expr.dtype in ("f64", "i64"):
            return f"lc_{expr.dtype}({expr.bits % 2**64:#x}u)"
        if isinstance(expr, Const):
            return number(float_of(expr.bits)) if expr.dtype == "f32" else str(expr.bits)
        if isinstance(expr, Position):
            return f"(int32_t)({self.index(expr.value)})"
        if isinstance(expr, Load):
            half = HALVES.get(self.block.buffers[expr.slot].element)
            return f"lc_from_{half}({self.element(expr)})" if half else self.element(expr)
        if isinstance(expr, Choose):
            return f"({self.index(expr.test)} < 0 ? {self.value(expr.below)} : {self.value(expr.above)})"
        return self.call(expr.fn, expr.dtype, *map(self.value, expr.args))
