"""Matmuls on tensor cores."""

from __future__ import annotations

from typing import NamedTuple

from lanec.ir.kernels.code import MatmulCode

from ..abi import BATCH, DEPTH, MATMUL_BATCH, TILE, Areas
from ..printing import Lines
from .kernels import Function, Launch, ceil_div, grid_for
from .sections import sections_of, width_of
from .source import Source, constants

STAGE_BYTES = 2 * DEPTH * (BATCH + TILE)  # of one piece, in the pipeline of a tensor-core matmul
MOST_THREAD_BYTES = 8 << 10  # of tiles that one thread keeps to itself


class Tiled(NamedTuple):
    functions: tuple[Function, ...]  # the ones that prepare, then the one that multiplies
    choices: int
    input_bytes: int  # of one prepared entry
    operands: str  # the format that tensor cores take

    def launches(self, entries: int, processors: int) -> list[list[Launch]]:
        prepare, *group, multiply = self.functions
        batches = ceil_div(entries, BATCH) + min(self.choices, entries)
        areas = Areas(
            data=entries * self.input_bytes,
            scales=4 * entries,
            order=4 * entries,
            batches=MATMUL_BATCH.size * (1 + batches),
            sorting=4 * (self.choices + entries),
        )
        first = [Launch(prepare, grid_for(entries, processors), areas), *(Launch(f, (1, 1, 1), areas) for f in group)]
        return [first, [Launch(multiply, grid_for(batches * multiply.parts, processors), areas)]]


def emit_tiled(source: Source, code: MatmulCode, common: Lines) -> Tiled | None:
    """None if the epilogue's tiles are too large."""
    formats = {source.formats[argument] for section in code.sections for argument, _, _ in section.members}
    split = source.precision == "full" or (source.precision == "auto" and "f32" in formats)
    half = "bf16" if source.arch >= 80 and (formats == {"bf16"} or (split and formats != {"f16"})) else "f16"
    pieces = 3 if split and half == "bf16" else 1 + split
    functions = _tiled(source, code, [*common, f"using Half = lc_format_{half};", *constants(PIECES=pieces)], pieces)
    return Tiled(functions, code.choices, 2 * (code.inputs + -code.inputs % 32) * pieces, half) if functions else None


def _tiled(source: Source, code: MatmulCode, common: Lines, pieces: int) -> tuple[Function, ...]:
    together = [max(1, TILE // min(width for _, _, width in section.members)) for section in code.sections]
    sections, parts = sections_of(source, code, together, alone=True)
    if source.thread_bytes > MOST_THREAD_BYTES:
        return ()
    vector = source.block("vector", code.vector)
    prepare = source.function("prepare_inputs", 256, common + vector, {"INPUTS": code.inputs})
    group = [source.function("group_entries", 256, common, {})] if code.choices else []
    sums = BATCH * max(count * width_of(section) for count, section in zip(together, code.sections, strict=True))
    stages = 2 if pieces > 1 else 4
    members = [*common, *constants(STAGES=stages), *sections]
    multiply = source.function("tiled_matmul", TILE, members, {"SUMS": sums}, on_chip=False)
    return (prepare, *group, multiply._replace(shared=STAGE_BYTES * pieces * stages, parts=parts))
