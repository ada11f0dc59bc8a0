"""Matmuls for few rows, which stream the weights past them without tensor cores."""

from __future__ import annotations

from typing import NamedTuple

from lanec.ir.kernels.code import MatmulCode

from ..printing import Lines
from .kernels import BLOCKS_A_PROCESSOR, Function, Launch, ceil_div, shared_limit
from .sections import sections_of, width_of
from .source import Source, constants

STREAMING_BLOCKS = 2  # for each processor: all of them run at once, and leave room for the next kernel to start
FEW_TILES = 128  # with fewer, a matmul leaves processors idle, so each thread block gets more warps


class Streamed(NamedTuple):
    """Takes any number of entries, since some matmuls cannot use tensor cores."""

    functions: tuple[Function, ...]  # for one entry at a time, and for several

    def launches(self, entries: int, processors: int) -> list[list[Launch]]:
        function = self.functions[0 if entries == 1 else -1]
        batches = min(ceil_div(entries, function.together), BLOCKS_A_PROCESSOR * processors)
        across = min(function.parts, max(1, STREAMING_BLOCKS * processors // batches))
        return [[Launch(function, (across, batches, 1))]]


def emit_streamed(source: Source, code: MatmulCode, common: Lines) -> Streamed:
    """`common` has the members that all of a matmul's kernels have."""
    padded = code.inputs + -code.inputs % 32
    several = [count for count in (2, 4) if 4 * (count + 1) * padded < shared_limit(source.arch)]
    return Streamed(tuple(_streamed(source, code, common, padded, n) for n in (1, *several[-1:] * (not code.choices))))


def _streamed(source: Source, code: MatmulCode, common: Lines, padded: int, entries: int) -> Function:
    sections, parts = sections_of(source, code, [1] * len(code.sections), alone=False)
    members = [*common, *constants(ENTRIES=entries), *source.block("vector", code.vector), *sections]
    tiles = {"INPUTS": entries * padded, "SUMS": entries * max(map(width_of, code.sections))}
    wide = parts < FEW_TILES and min(map(width_of, code.sections)) >= 32
    function = source.function("streamed_matmul", 512 if wide else 256, members, tiles, str(entries))
    return function._replace(parts=parts, together=entries)
