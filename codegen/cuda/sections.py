"""Prints a matmul's sections, for all of its kernels: the matrices that share an epilogue, and that epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from lanec.ir.kernels.code import MatmulCode, SectionCode

from ..printing import Lines
from .source import Source, constants, struct, visitor


def width_of(section: SectionCode) -> int:
    return sum(width for _, _, width in section.members)


def sections_of(source: Source, code: MatmulCode, together: Sequence[int], alone: bool) -> tuple[Lines, int]:
    """The sections' structs, and the tasks in all, where a task takes `together` tiles."""
    lines, first = [], 0
    for index, (section, count) in enumerate(zip(code.sections, together, strict=True)):
        offsets = list(accumulate((width for _, _, width in section.members), initial=0))
        members = [
            f"lc_member<lc_format_{source.formats[arg]}, {arg}, {port}, {outputs}, {width}, {offsets[port]}>"
            for port, (arg, outputs, width) in enumerate(section.members)
        ]
        sizes = constants(FIRST=first, PARTS=section.parts, TOGETHER=count, WIDTH=offsets[-1])
        body = [*sizes, *visitor("members", members), *source.block("epilogue", section.epilogue, alone)]
        lines += struct(f"section{index}", body)
        first += -(-section.parts // count)
    names = [f"section{index}" for index in range(len(code.sections))]
    return [*lines, *constants(PARTS=first), *visitor("sections", names)], first
