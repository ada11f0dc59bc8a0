"""Chooses among a matmul's kernels by the number of rows."""

from __future__ import annotations

from typing import NamedTuple

from lanec.ir.kernels.code import MatmulCode

from .kernels import Function, Launch
from .source import Source, constants
from .streamed import Streamed, emit_streamed
from .tiled import Tiled, emit_tiled

MOST_STREAMED = 2  # entries, or rows of a gathered matmul, that are multiplied without tensor cores


class Matmul(NamedTuple):
    items: int  # entries in a row
    choices: int
    inputs: int
    streamed: Streamed
    tiled: Tiled
    in_range: bool = True  # whether the weights fit the format that tensor cores take
    most_streamed: int = MOST_STREAMED

    @property
    def functions(self) -> tuple[Function, ...]:
        return self.streamed.functions + self.tiled.functions

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        entries = rows * self.items
        few = entries <= self.most_streamed or (rows <= self.most_streamed and entries <= 2 * self.choices)
        if few or not self.in_range:
            return self.streamed.launches(entries, processors)
        return self.tiled.launches(entries, processors)

    def variants(self) -> list[Matmul]:
        """For each tensor-core kernel, the matmul that takes it for any number of rows."""
        tiled = (self.tiled._replace(multiplies=(function,)) for function in self.tiled.multiplies)
        return [self._replace(tiled=one, most_streamed=0) for one in tiled]


def emit_matmul(source: Source, code: MatmulCode) -> Matmul:
    common = constants(INPUTS=code.inputs, ITEMS=code.items, CHOICES=code.choices)
    common += source.block("ids", code.ids, alone=True)
    streamed = emit_streamed(source, code, common)
    return Matmul(code.items, code.choices, code.inputs, streamed, emit_tiled(source, code, common))
