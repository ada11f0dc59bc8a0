"""Prints a matmul's sections: the matrices that share an epilogue, and that epilogue."""

from __future__ import annotations

from itertools import accumulate

from lanec.ir.kernels.code import MatmulCode, SectionCode

from ..printing import Lines
from .source import Source, constants, struct, visitor


def width_of(section: SectionCode) -> int:
    return sum(width for _, _, width in section.members)


def sections_of(source: Source, code: MatmulCode) -> tuple[Lines, int]:
    """The sections' structs, and their parts in all."""
    lines, first = [], 0
    for index, section in enumerate(code.sections):
        offsets = list(accumulate((width for _, _, width in section.members), initial=0))
        members = [
            f"lc_member<lc_format_{source.formats[arg]}, {arg}, {port}, {outputs}, {width}, {offsets[port]}>"
            for port, (arg, outputs, width) in enumerate(section.members)
        ]
        sizes = constants(FIRST=first, PARTS=section.parts, WIDTH=offsets[-1])
        body = [*sizes, *visitor("members", members), *source.block("epilogue", section.epilogue)]
        lines += struct(f"section{index}", body)
        first += section.parts
    names = [f"section{index}" for index in range(len(code.sections))]
    return [*lines, *constants(PARTS=first), *visitor("sections", names)], first
