"""The kernels around a tensor-core matmul, which run its prologue and its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from lanec.ir.kernels.code import MatmulCode

from ..printing import Lines
from .blocks import WARP, BlockPrinter
from .kernels import Function
from .sections import width_of
from .source import Source, constants, struct, visitor

THREADS = 256
MOST_WARP_BYTES = 4 << 10  # of tiles for an epilogue that a warp, or a part of one, runs


def emit_first(source: Source, code: MatmulCode, common: Lines) -> tuple[Function, ...]:
    members = common + source.block("vector", code.vector)
    prepare = source.function("prepare_inputs", THREADS << (code.inputs > 4096), members, {"INPUTS": code.inputs})
    return (prepare, source.function("group_entries", THREADS, common, {})) if code.choices else (prepare,)


def emit_finish(source: Source, code: MatmulCode, common: Lines, columns: Sequence[int]) -> Function:
    """`columns` has where each matrix's sums start. The function's `together` is the parts that it takes at once."""
    firsts = list(accumulate((section.parts for section in code.sections), initial=0))
    members, column = [*common, *constants(PARTS=firsts[-1])], iter(columns)
    for index, section in enumerate(code.sections):
        offsets = list(accumulate((width for _, _, width in section.members), initial=0))
        ports = [
            f"lc_port<{port}, {outputs}, {width}, {offsets[port]}, {next(column)}>"
            for port, (_, outputs, width) in enumerate(section.members)
        ]
        body = [*constants(FIRST=firsts[index], PARTS=section.parts), *visitor("ports", ports)]
        members += struct(f"section{index}", body + source.block("epilogue", section.epilogue))
    members += visitor("sections", [f"section{index}" for index in range(len(code.sections))])
    size = _epilogue_threads(source, code)
    members.append(f"using Threads = {'lc_lanes' if size <= WARP else 'lc_thread_block'}<{size}>;")
    tiles, groups = {"SUMS": max(map(width_of, code.sections))}, THREADS // size
    function = source.function("finish_outputs", THREADS, members, tiles, copies=groups)
    return function._replace(parts=firsts[-1], together=groups)


def _epilogue_threads(source: Source, code: MatmulCode) -> int:
    """As many as a tile has outputs, up to a warp, so that neighbouring threads write neighbouring outputs."""
    size = min(WARP, 1 << (max(width for x in code.sections for _, _, width in x.members) - 1).bit_length())
    for section in code.sections:
        printer = BlockPrinter(section.epilogue, source.formats)
        printer.body()
        memory = printer.local_bytes + 4 * width_of(section)
        if memory > MOST_WARP_BYTES or any(nest.across for nest in section.epilogue.nests):
            return THREADS
        if memory * (WARP // size) > MOST_WARP_BYTES:
            size = WARP
    return size
