"""Matmuls on tensor cores: a kernel prepares the inputs, one multiplies tiles, and one runs the epilogue."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from lanec.ir.formats import FORMATS
from lanec.ir.kernels.code import MatmulCode

from ..abi import DEPTH, LOAD_BYTES, MATMUL_BATCH, Areas
from ..printing import Lines
from .entries import emit_finish, emit_first
from .kernels import Function, Launch, ceil_div, grid_for, shared_limit
from .source import Source, constants, visitor

BATCHES, FEW_BATCHES = (16, 32, 64, 128), (16, 64)  # entries in a tile; the second where it is gathered, or in pieces
TILE, SHORT_TILE = 128, 64  # rows of a matrix, and threads; the second where the first leaves processors idle
FEW_TASKS = 132  # an H100's processors
RESIDENT = 2  # thread blocks on a processor, so that one multiplies while the other waits at its barrier
MOST_STAGES = 4
MOST_SPLITS = 32
BATCH_COST = 32  # of loading and unpacking a tile's weights, in entries multiplied
SPLIT_COST = 2  # of filling a task's pipeline and passing on its sums, in steps of DEPTH inputs
MOST_PREPARED = 128 << 20  # bytes of inputs, but for rounding up to whole tiles
FINISHING_THREADS = 2048  # for each processor


class Operands(NamedTuple):
    """What the tensor cores take: each number as a sum of `pieces` in the format `half`."""

    half: str
    pieces: int


class Tiled(NamedTuple):
    first: tuple[Function, ...]  # prepares the inputs; and groups the entries, if they choose their matrices
    multiplies: tuple[Function, ...]  # for each size of batch, ascending
    finish: Function
    operands: Operands
    choices: int
    steps: int  # of DEPTH inputs
    columns: int  # sums of one entry

    @property
    def functions(self) -> tuple[Function, ...]:
        return (*self.first, *self.multiplies, self.finish)

    def launches(self, entries: int, processors: int) -> list[list[Launch]]:
        """Many entries go a slab at a time, so that a convolution's patches are never all stored."""
        slabs = ceil_div(2 * entries * self.operands.pieces * self.steps * DEPTH, MOST_PREPARED)
        size = ceil_div(entries, slabs)
        size = min(entries, size + -size % BATCHES[-1])
        phases = self._slab(size, processors)
        firsts = range(0, entries, size)
        return [[launch._replace(first=first, most=size) for launch in phase] for first in firsts for phase in phases]

    def _slab(self, entries: int, processors: int) -> list[list[Launch]]:
        chosen = min(self.choices, entries) or 1
        each = min(entries, 2 * entries // chosen)  # some experts get more than their share

        def tiles(function: Function) -> int:
            return function.parts * max(chosen, ceil_div(entries, function.together))

        filling = [x for x in self.multiplies if tiles(x) * min(self.steps, MOST_SPLITS) >= processors]
        options = reversed(filling or self.multiplies)
        multiply = min(options, key=lambda x: ceil_div(each, x.together) * (x.together + BATCH_COST))
        batch, splits = multiply.together, self._splits(tiles(multiply), processors)
        most = entries // batch + chosen if self.choices else ceil_div(entries, batch)  # batches
        areas = Areas(
            data=2 * ceil_div(entries, batch) * batch * self.operands.pieces * self.steps * DEPTH,
            scales=4 * entries,
            order=4 * entries,
            batches=MATMUL_BATCH.size * (1 + most),
            sorting=4 * (self.choices + entries),
            sums=4 * entries * splits * self.columns,
        )

        def launch(function: Function, blocks: int) -> Launch:
            return Launch(function, (blocks, 1, 1), areas, splits=splits, batch=batch)

        prepare, *group = self.first
        tasks = most * multiply.parts * splits
        finishing = ceil_div(entries * self.finish.parts, self.finish.together)
        return [
            [launch(prepare, grid_for(entries, processors)[0]), *(launch(function, 1) for function in group)],
            [launch(multiply, min(tasks, RESIDENT * processors) if self.choices else tasks)],
            [launch(self.finish, min(finishing, FINISHING_THREADS // self.finish.threads * processors))],
        ]

    def _splits(self, tiles: int, processors: int) -> int:
        """Enough to give every processor a task, and then those with which the busiest ends first."""
        most = min(self.steps, MOST_SPLITS)
        return min(
            range(min(most, ceil_div(processors, tiles)), most + 1),
            key=lambda splits: ceil_div(tiles * splits, processors) * (ceil_div(self.steps, splits) + SPLIT_COST),
        )


class _Pipeline(NamedTuple):
    """Shared memory for one format's weights and their inputs, as `lc_stage` lays it out."""

    format: str
    depth: int
    rows: int
    batch: int
    pieces: int

    @property
    def row_words(self) -> int:
        format = FORMATS[self.format]
        return ceil_div(format.size * self.depth, format.block * LOAD_BYTES) | 1

    @property
    def stage_bytes(self) -> int:
        return self.rows * self.row_words * LOAD_BYTES + self.pieces * self.batch * (2 * self.depth + LOAD_BYTES)


def emit_tiled(source: Source, code: MatmulCode, common: Lines) -> Tiled:
    """`common` has the members that all of a matmul's kernels have."""
    members = [member for section in code.sections for member in section.members]
    formats = {source.formats[argument] for argument, _, _ in members}
    operands = _operands(formats, source.arch, source.precision)
    native = formats == {operands.half}
    columns = list(accumulate((outputs + -outputs % 4 for _, outputs, _ in members), initial=0))
    common = [*common, f"using Half = lc_format_{operands.half};"]
    common += constants(PIECES=operands.pieces, NATIVE=native, COLUMNS=columns[-1])
    steps = ceil_div(code.inputs, DEPTH)
    few = not code.choices and steps * sum(ceil_div(outputs, TILE) for _, outputs, _ in members) < FEW_TASKS
    multiplies: dict[int, Function] = {}
    for most in FEW_BATCHES if code.choices or operands.pieces > 1 else BATCHES:
        rows = SHORT_TILE if few and most <= 64 else TILE
        options = (
            (n, _pipelines(sorted(formats), rows, n, operands.pieces, source.arch)) for n in BATCHES[::-1] if n <= most
        )
        batch, pipelines = next(option for option in options if option[1])
        if batch not in multiplies:
            own = constants(BATCH=batch, STRIPS=2 if native and batch > 64 else 1)
            multiplies[batch] = _multiply(source, code, [*common, *own], columns, pipelines)
    first, finish = emit_first(source, code, common), emit_finish(source, code, common, columns)
    return Tiled(first, tuple(multiplies.values()), finish, operands, code.choices, steps, columns[-1])


def _operands(formats: set[str], arch: int, precision: str) -> Operands:
    """f16 keeps more bits, but bf16 has the range of f32, which the smaller pieces need. Turing has only f16."""
    if precision == "half" or (precision == "auto" and "f32" not in formats):
        return Operands("bf16" if arch >= 80 and formats == {"bf16"} else "f16", 1)
    return Operands("bf16", 3) if arch >= 80 and formats != {"f16"} else Operands("f16", 2)


def _pipelines(formats: list[str], rows: int, batch: int, pieces: int, arch: int) -> dict[_Pipeline, int]:
    """Each format's deepest pipeline, with its stages; none if a format has no room for two.

    They leave room for a second thread block if all can.
    """
    for room in (shared_limit(arch) // RESIDENT, shared_limit(arch)):
        found = {}
        for format in formats:
            depths = (DEPTH,) if FORMATS[format].quantised else (32, 64, DEPTH)[: 2 if format == "f32" else 3]
            options = (_Pipeline(format, depth, rows, batch, pieces) for depth in depths)
            if fitting := [x for x in options if 2 * x.stage_bytes <= room]:
                found[fitting[-1]] = min(MOST_STAGES, room // fitting[-1].stage_bytes)
        if len(found) == len(formats):
            return found
    return {}


def _multiply(
    source: Source, code: MatmulCode, common: Lines, columns: list[int], pipelines: dict[_Pipeline, int]
) -> Function:
    members = [(source.formats[arg], arg, outputs) for section in code.sections for arg, outputs, _ in section.members]
    _, _, rows, batch, _ = next(iter(pipelines))
    firsts = list(accumulate((ceil_div(outputs, rows) for _, _, outputs in members), initial=0))
    kinds = {pipeline.format: kind for kind, pipeline in enumerate(pipelines)}
    ragged = {format for format, _, outputs in members if outputs % rows}
    matrices = [
        f"lc_matrix<lc_format_{format}, {kinds[format]}, {argument}, {outputs}, {first}, {column}>"
        for (format, argument, outputs), first, column in zip(members, firsts, columns, strict=False)
    ]
    types = [
        f"lc_pipeline<lc_format_{x.format}, {kind}, {x.depth}, {x.row_words}, {stages}, {int(x.format in ragged)}>"
        for kind, (x, stages) in enumerate(pipelines.items())
    ]
    own = [*constants(TILES=firsts[-1]), *visitor("matrices", matrices), *visitor("pipelines", types)]
    memory = {"STAGES": max(x.stage_bytes * stages for x, stages in pipelines.items()) // 4}
    function = source.function("tiled_matmul", rows, [*common, *own], memory, str(batch))
    return function._replace(parts=firsts[-1], together=batch)
