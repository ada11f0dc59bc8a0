"""Prints indices and scalar expressions as WGSL. Every index is an `i32`, and every buffer holds words."""

from __future__ import annotations

import math

from lanec.ir.affine import Atom, Opaque, Symbol, bounds, of
from lanec.ir.kernels.code import Block, Buffer
from lanec.ir.kernels.expr import Apply, Choose, Const, Expr, Load, Position
from lanec.ir.kernels.storage import element_size

from .. import expressions as c
from ..abi import ROW_COUNTS

MEMORIES = {"constant": "constants", "state": "state", "page": "state", "port": "tiles", "local": "tiles"}
FROM_BITS = {
    "f32": "bitcast<f32>({})",
    "i32": "bitcast<i32>({})",
    "bool": "({} != 0u)",
    "f16": "lc_from_half({})",
    "i8": "(bitcast<i32>({} << 24u) >> 24u)",
}
TO_BITS = {"bool": "u32({})", "f16": "lc_to_half({})"}

# What differs from C.
FUNCTIONS = c.FUNCTIONS | {
    "where": "select({2}, {1}, {0})",
    "i32": "i32({0})",
    "pow": "lc_pow({0}, {1})",
    "floordiv i32": "lc_floordiv({0}, {1})",
    "mod i32": "lc_mod({0}, {1})",
    "minimum i32": "min({0}, {1})",
    "maximum i32": "max({0}, {1})",
    **{name: f"{name}({{0}})" for name in ("f32", "round", "abs", "sqrt", "floor", "ceil")},
    **{name: f"{name}(lc_angle({{0}}))" for name in ("sin", "cos")},
}


def number(bits: int) -> str:
    value = c.float_of(bits)
    return f"lc_late({value!r}f)" if math.isfinite(value) else f"lc_float({bits:#x}u)"


def memory_of(buffer: Buffer) -> str:
    return MEMORIES.get(buffer.space, "work")


def size_of(buffer: Buffer) -> int:
    """The bytes of an element. In a tile, each has a whole word."""
    return 4 if memory_of(buffer) == "tiles" else element_size(buffer.element)


class Expressions(c.Expressions):
    """`b0`, `b1` and so on are where the buffers start, in elements. A thread that is `alone` has its own locals."""

    functions = FUNCTIONS
    loop_head = "for (var {i} = 0; {i} < ({end}); {i} += 1)"
    sweep_head = "for (var block = {}; block < ({}); block += 1)"

    def __init__(self, block: Block, alone: bool) -> None:
        super().__init__(block)
        self.alone = alone

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol) and not atom.name.startswith("#"):
            return f"lc_count(site.row, {ROW_COUNTS + self.block.counts.index(of(atom))})"
        if isinstance(atom, Symbol | Opaque):
            return super()._atom(atom)
        if atom.kind == "max":
            return f"max({self.index(atom.operand)}, 0)"
        if bounds(atom.operand)[0] < 0:
            return super()._atom(atom)
        return f"i32(u32({self.index(atom.operand)}) {atom.kind[0]} {atom.by}u)"

    def _address(self, load: Load) -> str:
        buffer, (lead, offset) = self.block.buffers[load.slot], load.at
        if buffer.space == "page":
            return f"lc_page(site.row, {self.index(lead)}) / {size_of(buffer)} + b{load.slot} + {self.index(offset)}"
        return f"b{load.slot} + {self.index(lead * buffer.stride + offset)}"

    def element(self, load: Load) -> str:
        buffer = self.block.buffers[load.slot]
        if self.alone and buffer.space == "local":
            return f"own[{self._address(load)}]"
        if size_of(buffer) == 4:
            return f"{memory_of(buffer)}_word({self._address(load)})"
        return f"{memory_of(buffer)}_field({self._address(load)}, {8 * size_of(buffer)}u)"

    def assign(self, target: Load, value: str) -> str:
        buffer = self.block.buffers[target.slot]
        bits = TO_BITS.get(buffer.element, "bitcast<u32>({})").format(value)
        place = self.element(target)
        return f"{place} = {bits};" if place.startswith("own[") else f"set_{place[:-1]}, {bits});"

    def value(self, expr: Expr) -> str:
        if isinstance(expr, Const):
            return number(expr.bits) if expr.dtype == "f32" else str(bool(expr.bits)).lower()
        if isinstance(expr, Position):
            return f"i32({self.index(expr.value)})"
        if isinstance(expr, Load):
            return FROM_BITS[self.block.buffers[expr.slot].element].format(self.element(expr))
        if isinstance(expr, Choose):  # both sides are read, which is safe: WebGPU confines a read to its buffer
            return f"select({self.value(expr.above)}, {self.value(expr.below)}, ({self.index(expr.test)} < 0))"
        assert isinstance(expr, Apply)
        text = self.call(expr.fn, expr.dtype, *map(self.value, expr.args))
        return f"lc_late({text})" if expr.fn == "f32" else text
