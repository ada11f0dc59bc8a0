"""Prints a program's tables with blocks that only charge for their work, for `native/counting.c`."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from lanec.ir.affine import nominal
from lanec.ir.kernels.code import Block, Code, MatmulCode
from lanec.ir.kernels.expr import Expr, Load, Nest

from ..printing import Lines
from .blocks import BlockPrinter
from .emit import KernelFile

# Rough prices, in cycles: of a call, of an element of a vectorised loop, and of one of these kinds of nest.
CALL, ELEMENT = 10, 1 / 4
PRICES = {"sum": 1 / 16, "max": 1 / 16, "min": 1 / 16, "cumsum": 3, "argmax": 3, "top_k": 3, "offer": 8, "rfft": 10}
PREPARING = ("prologue", "query")  # a thread does these again for tasks whose neighbours went to another


def emit_charges(codes: Sequence[Code], precision: str) -> str:
    return _ChargingFile(precision).source(codes)


class _Charges(BlockPrinter):
    def value(self, expr: Expr) -> str:
        """There are no activations, so a position or a length among them is taken to be the row's position."""
        return "site->row->pos" if isinstance(expr, Load) else super().value(expr)

    def _declare(self, slot: int, buffer: object) -> str:
        return ""

    def extent(self) -> Lines:
        values = ((self.block.buffers[nest.out.slot].number, self.value(nest.value)) for nest in self.block.nests)
        stores = (f"*(int32_t *)site->ports[{port}] = {value};" for port, value in values)
        return [*self.preamble(), *stores]

    def charge(self, account: int) -> Lines:
        lines = self.swept(lambda nests: [f"cycles += {sum(map(_cycles, nests))};"])
        return [*self.preamble(), f"double cycles = {CALL};", *lines, f"((double *)site->io[0])[{account}] += cycles;"]


def _cycles(nest: Nest) -> float:
    loops = (*nest.loops, *((nest.inner,) if nest.inner else nest.fills))
    return prod(nominal(loop.extent) for loop in loops) * PRICES.get(nest.fn, ELEMENT)


class _ChargingFile(KernelFile):
    def _matmul(self, code: MatmulCode) -> str:
        spread = f"((site->row->call * 2654435761u >> 8) + site->item * {max(1, code.choices // code.items)})"
        self._choice = f"*(int32_t *)site->ports[0] = {spread} % {code.choices};"  # rows choose evenly
        return super()._matmul(code)

    def _block(self, purpose: str, block: Block | None, strided: bool = False) -> str:
        if block is None:
            return "0"
        printer = _Charges(block)
        body = printer.extent() if purpose == "extent" else printer.charge(int(purpose in PREPARING))
        return self._function(purpose, [*body, self._choice] if purpose == "ids" else body)
