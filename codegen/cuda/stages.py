"""Kernels that run a block of loop nests for each row: elementwise work, reductions, scans and FFTs."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from lanec.ir.affine import bounds
from lanec.ir.kernels.code import StagesCode

from ..abi import Areas
from . import fourier
from .blocks import BlockPrinter
from .kernels import Function, Kernel, Launch, grid_for
from .scans import emit_scan
from .source import Source, constants, method


class Stages(NamedTuple):
    function: Function

    @property
    def functions(self) -> tuple[Function, ...]:
        return (self.function,)

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        return [[Launch(self.function, grid_for(rows * self.function.parts, processors))]]


class Fourier(NamedTuple):
    """An `rfft` that is a kernel of its own, so that a library can take its complex transforms."""

    whole: Function
    before: Function
    after: Function
    lines: int  # for each task
    points: int

    @property
    def functions(self) -> tuple[Function, ...]:
        return (self.whole, self.before, self.after)

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        return Stages(self.whole).launches(rows, processors, one_each)

    def through_library(self, rows: int, processors: int) -> list[list[Launch]]:
        tasks = rows * self.whole.parts
        grid, areas = grid_for(tasks, processors), Areas(data=8 * tasks * self.lines * self.points)
        return [
            [Launch(self.before, grid, areas, (tasks * self.lines, self.points))],
            [Launch(self.after, grid, areas)],
        ]


def emit_stages(source: Source, code: StagesCode) -> Kernel:
    if code.scan and (scan := emit_scan(source, code)):
        return scan
    members = constants(PARTS=code.parts, SCAN=code.scan) + source.block("stages", code.block)
    widest = max(nest.work for nest in code.block.nests)
    function = source.function("stages", 32 if widest <= 64 else 128 if widest <= 1024 else 256, members, {})
    function = function._replace(parts=code.parts)
    nest = code.block.nests[0]
    if nest.fn != "rfft" or code.scan or (points := fourier.transform_in(nest).points) == 1:
        return Stages(function)
    lines = sum(prod(bounds(loop.extent)[1] for loop in piece.loops) for piece in code.block.nests)

    def half(suffix: str, line: Callable[..., str]) -> Function:
        body = BlockPrinter(code.block, source.formats).library_half(line)
        members = constants(PARTS=code.parts, FLOATS=2 * lines * points)
        members += method("lines", body)
        return source.function("lines", function.threads, members, {}, suffix)._replace(parts=code.parts)

    return Fourier(function, half("_in", fourier.line_begin), half("_out", fourier.line_end), lines, points)
