"""Matmuls for few rows, which stream the weights past them without tensor cores."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from lanec.base.errors import Error
from lanec.ir.affine import nominal
from lanec.ir.formats import FORMATS
from lanec.ir.kernels.code import MatmulCode
from lanec.ir.kernels.storage import element_size

from ..abi import FLOAT_MULTIPLE, LEVELS_BYTES, LOAD_BYTES, Areas
from ..printing import Lines, scoped
from .blocks import BlockPrinter
from .kernels import COUNTERS, Function, Launch, ceil_div, overlapping, shared_limit
from .sections import sections_of, width_of
from .source import Source, constants

# One thread block for each processor, so that the fewest repeat the prologue. From sm_90 on it may have half of the
# registers, 64 a thread, which leaves room for the next kernel to start.
THREADS = 512
PAIR = 2  # entries that share one reading of the weights; more would not fit the registers
ROUND_OUTPUTS = 256  # whose sums are found before any epilogue runs
FEW_TILES, LARGE_TILE = 256, 32 << 10  # with fewer tiles, thread blocks share those of more bytes
SLICE, MOST_SLICES = 4, 128  # rows of a matrix in a slice of a tile
MOST_WARP_BYTES, MOST_WARP_WORK = 1 << 10, 2048  # of an epilogue that a single warp runs
SMALL_CONSTANT = 64 << 10  # bytes
MOST_TASKS = 2**30  # the kernel counts them in 32 bits


class Streamed(NamedTuple):
    """Takes any number of entries, since some matmuls cannot use tensor cores."""

    functions: tuple[Function, ...]  # for one entry at a time, and for a pair
    shared_sums: int  # of a tile that thread blocks may share; 0 if they share none
    levels: bool  # whether its quantised matrices take 8-bit inputs

    def launches(self, entries: int, processors: int) -> list[list[Launch]]:
        function = self.functions[0 if entries == 1 else -1]
        batches = ceil_div(entries, function.together)
        if batches * function.parts > MOST_TASKS:
            raise Error(f"a matmul of {entries:,} rows is too large to run without tensor cores", "lower `chunk`")
        # With many prologues, a second thread block keeps a processor's loads going during each.
        blocks = min(batches * function.parts, processors * (1 + (batches > processors)), COUNTERS)
        return [[Launch(function, (blocks, 1, 1), Areas(data=4 * blocks * function.together * self.shared_sums))]]


def emit_streamed(source: Source, code: MatmulCode, common: Lines) -> Streamed:
    """`common` has the members that all of a matmul's kernels have."""
    quantised = {FORMATS[format].rounds_inputs for format in _formats(source, code)}
    levels = True in quantised and source.precision == "auto"
    inputs = _Inputs(code.inputs, floats=False in quantised or not levels, levels=levels)
    widest, slices, warp_bytes = max(map(width_of, code.sections)), _slices(source, code), _warp_bytes(source, code)
    tiles = max(1, ROUND_OUTPUTS // widest)
    common = [*common, *constants(FLOATS=inputs.floats, LEVELS=levels, FLOATS_APART=inputs.apart, SLICES=slices)]
    common += constants(WIDEST=widest, ROUND=tiles, BY_WARPS=warp_bytes is not None, WARP_BYTES=warp_bytes or 0)
    common += _prefetch_constants(code)
    prologue = BlockPrinter(code.vector, source.formats)
    prologue.body()

    def memory(entries: int) -> dict[str, int]:
        sums, warps = entries * tiles * widest, THREADS // 32 * (warp_bytes or 0) // 4
        return {**inputs.memory(entries), "SUMS": sums, "WARP_LOCALS": warps}

    def emit(entries: int) -> Function:
        sections, parts = sections_of(source, code)
        members = [*common, *constants(ENTRIES=entries), *source.block("vector", code.vector), *sections]
        resident = overlapping(source.arch, THREADS)
        function = source.function(
            "streamed_matmul", THREADS, members, memory(entries), str(entries), resident=resident
        )
        return function._replace(parts=parts * slices, together=entries)

    pair_fits = 4 * sum(memory(PAIR).values()) + prologue.local_bytes < shared_limit(source.arch)
    counts = (1, PAIR) if pair_fits and not code.choices else (1,)
    return Streamed(tuple(map(emit, counts)), widest * (slices > 1), levels)


class _Inputs(NamedTuple):
    """How a thread block holds a batch's inputs: as floats, as 8-bit levels, or as both."""

    size: int
    floats: bool
    levels: bool

    @property
    def float_bytes(self) -> int:
        return 4 * (self.size + -self.size % FLOAT_MULTIPLE)

    @property
    def level_bytes(self) -> int:
        return LEVELS_BYTES * ceil_div(self.size, 128) * self.levels

    @property
    def apart(self) -> int:
        """The bytes from where the prologue leaves one entry's floats to the next."""
        return self.float_bytes if self.floats else self.level_bytes

    def memory(self, entries: int) -> dict[str, int]:
        """In floats. Levels that replace their floats start where those do."""
        if self.floats:
            return {"FLOATS": entries * self.float_bytes // 4, "LEVELS": entries * self.level_bytes // 4}
        last = max(self.float_bytes, self.level_bytes)
        return {"FLOATS": 0, "LEVELS": ((entries - 1) * self.level_bytes + last) // 4}


def _prefetch_constants(code: MatmulCode) -> Lines:
    """A norm's weights would else come from the device's memory while all threads wait for them."""
    blocks = (code.vector, *(section.epilogue for section in code.sections))
    found = (x for block in blocks for x in block.buffers if x.space == "constant")
    sizes = {x.number: prod(map(nominal, x.shape)) * element_size(x.element) // LOAD_BYTES * LOAD_BYTES for x in found}
    body = [f"lc_prefetch((const void *)args[{n}], {size});" for n, size in sizes.items() if 0 < size <= SMALL_CONSTANT]
    return scoped("static LC_INLINE void prefetch_constants(const int64_t *args)", body)


def _formats(source: Source, code: MatmulCode) -> set[str]:
    return {source.formats[argument] for section in code.sections for argument, _, _ in section.members}


def _slices(source: Source, code: MatmulCode) -> int:
    """Into how many tasks each tile is cut. Sharing a tile delays its epilogue, so a small one stays whole."""
    largest = max(
        sum(FORMATS[source.formats[argument]].nbytes(width * code.inputs) for argument, _, width in section.members)
        for section in code.sections
    )
    if code.items * sum(section.parts for section in code.sections) >= FEW_TILES or largest <= LARGE_TILE:
        return 1
    narrowest = min(width for section in code.sections for _, _, width in section.members)
    return max(1, min(narrowest // SLICE, MOST_SLICES))


def _warp_bytes(source: Source, code: MatmulCode) -> int | None:
    """The memory that a warp needs for any of the epilogues; None if one is work for a whole thread block."""
    most = 0
    for section in code.sections:
        nests, printer = section.epilogue.nests, BlockPrinter(section.epilogue, source.formats)
        printer.body()
        most = max(most, printer.local_bytes)
        if any(nest.across or nest.fn == "rfft" for nest in nests) or sum(x.work for x in nests) > MOST_WARP_WORK:
            return None
    return most if most <= MOST_WARP_BYTES else None
