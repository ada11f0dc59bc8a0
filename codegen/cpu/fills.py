"""Prints the blocks that fill attention's tiles, where keys and values cannot be read in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lanec.ir.affine import least, most, nominal, of
from lanec.ir.formats import KEY_BLOCK
from lanec.ir.kernels.code import AttentionCode, Block
from lanec.ir.kernels.expr import (
    Choose,
    Expr,
    Load,
    Loop,
    Nest,
    Position,
    Substitution,
    coefficient,
    constant,
    loop_over,
    symbols,
)

from ..expressions import variable
from ..printing import Lines, scoped
from .blocks import BlockPrinter
from .loops import decided, tests_in

MOST_CHOICES = 6  # nested ones that leave the innermost loop
FEW_HEADS = 4  # for each key head; more make it worth copying chosen keys into a tile


def by_rows(keys: Block) -> Block | None:
    """A block that fills [keys][features] in place of [features][keys], if its caches hold each key in one piece."""
    orders = {buffer.slab.order for buffer in keys.buffers if buffer.slab}
    if not orders or "keys" in orders:
        return None
    features, nests = nominal(keys.buffers[0].shape[0]), []
    for nest in keys.nests:
        offset = nest.out.at[1] % KEY_BLOCK * features + nest.out.at[1] // KEY_BLOCK
        loops = sorted(nest.loops, key=lambda loop: -abs(coefficient(offset, loop.symbol.name) or features))
        nests.append(nest._replace(loops=tuple(loops), out=nest.out._replace(at=(0, offset))))
    return keys._replace(nests=tuple(nests))


class Located(NamedTuple):
    body: Lines  # gives the address of each of a block's rows
    half: bool


def located(code: AttentionCode) -> tuple[Located, Located] | None:
    """Of the keys and of the values, if each query has its own, and they are whole rows of caches."""
    if code.shared or not code.one_query or code.group > FEW_HEADS or code.features % 16 or code.width % 16:
        return None
    keys, values = _located(code.keys.block), _located(code.values.block)
    return (keys, values) if keys and values else None


def _located(block: Block) -> Located | None:
    (nest, *others), printer, elements = block.nests, BlockPrinter(block), set[str]()
    loops = {loop.symbol.name: loop for loop in nest.loops}
    if others or loops.keys() != {"#p", "#i1"}:
        return None

    def address(value: Expr) -> str:
        if isinstance(value, Choose) and coefficient(value.test, "#i1") == 0:
            return f"({printer.index(value.test)} < 0 ? {address(value.below)} : {address(value.above)})"
        if isinstance(value, Load) and [coefficient(i, "#i1") for i in value.at] == [0, 1]:
            elements.add(block.buffers[value.slot].element)
            return f"(const void *)&{printer.element(Substitution({'#i1': 0}).load(value))}"
        elements.update([] if value == constant(0, "f32") else ["computed"])
        return "NULL"

    each = f"rows[p] = p < {printer.index(loops['#p'].extent)} ? {address(nest.value)} : NULL;"
    body = ["const void **const rows = site->ports[0];", *printer.serial([loop_over("#p", KEY_BLOCK)], [each])]
    return (
        Located(printer.preamble(skip=("port",)) + body, "f16" in elements) if elements in ({"f16"}, {"f32"}) else None
    )


class FillPrinter(BlockPrinter):
    """Each choice of a source is made outside the innermost loop, which then only copies or widens."""

    def _in_order(self, nests: Sequence[Nest]) -> Lines:
        return [line for nest in nests for line in self._filled(nest.loops, nest.out, nest.value, MOST_CHOICES)]

    def _filled(self, loops: Sequence[Loop], out: Load, value: Expr, depth: int) -> Lines:
        test = next(tests_in(value), None) if depth and loops else None
        if test is None:
            return self._copied(loops, out, value)
        sides = [decided(value, test, side) for side in (True, False)]
        if symbols(Position(test)).isdisjoint(loop.symbol.name for loop in loops):
            below, above = (self._filled(loops, out, side, depth - 1) for side in sides)
            return [*scoped(f"if ({self.index(test)} < 0)", below), *scoped("else", above)]
        if len(loops) > 1:
            return self.serial(loops[:1], self._filled(loops[1:], out, value, depth))
        ((symbol, extent, _),) = loops
        if coefficient(test, symbol.name) != 1:
            return self._copied(loops, out, value)
        seam = least(most(of(symbol) - test, 0), extent)
        beyond = Substitution({symbol.name: of(symbol) + seam})
        return [
            *self._filled([Loop(symbol, seam)], out, sides[0], depth - 1),
            *self._filled([Loop(symbol, extent - seam)], beyond.load(out), beyond.expr(sides[1]), depth - 1),
        ]

    def _copied(self, loops: Sequence[Loop], out: Load, value: Expr) -> Lines:
        if loops and isinstance(value, Load) and self.block.buffers[value.slot].element == "f16":
            symbol, extent, _ = loops[-1]
            if [coefficient(i, symbol.name) for i in (*value.at, out.at[1])] == [0, 1, 1]:
                call = f"lc_widen(&{self.element(out)}, &{self.element(value)}, {self.index(extent)});"
                return self._loops(loops[:-1], [f"const int64_t {variable(symbol)} = 0;", call])
        return self._loops(loops, [self.store(out, value)], simd=True)
