"""Prints a program's kernels as CUDA C: for each function, a struct of sizes and blocks that a driver is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

from lanec.ir.affine import bounds, nominal
from lanec.ir.kernels.code import AttentionCode, Block, Code, Keys, MatmulCode, SectionCode, StagesCode
from lanec.ir.kernels.kernel import KEY_BLOCK
from lanec.ir.kernels.storage import aligned

from ..abi import BATCH, DEPTH, TILE
from ..expressions import bits_of, float_of, number
from ..printing import LONGEST_WINDOW, Lines, indented, scoped
from . import fourier, kernels
from .blocks import BlockPrinter
from .kernels import Function, shared_limit

STAGE_BYTES = 2 * DEPTH * (BATCH + TILE)  # of one piece, in the pipeline of a tensor-core matmul
MOST_THREAD_BYTES = 8 << 10  # of tiles that one thread keeps to itself
FEW_TILES = 128  # with fewer, a matmul leaves processors idle, so each thread block gets more warps
PLAIN_LINES, TILED_LINES = 16, 64  # that a thread block attends for at once
MOST_TILED_FEATURES = 128  # more would not fit a warp's registers
MOST_WIDENED = 512  # features of keys and values together, likewise


class Variant(NamedTuple):
    """Scheduled code, with the formats of the matrices that a launch passes to it."""

    code: Code
    arguments: int
    formats: tuple[tuple[int, str], ...]  # by argument


def emit(variant: Variant, name: str, arch: int, precise: bool) -> tuple[str, kernels.Kernel]:
    """`precise` asks tensor cores for nearly f32 results, at down to a sixth of their rate."""
    file = _File(variant, name, arch, precise)
    code = variant.code
    if isinstance(code, StagesCode):
        kernel = file.stages(code)
    elif isinstance(code, MatmulCode):
        kernel = file.matmul(code)
    else:
        kernel = file.attention(code)
    return "\n".join(file.lines), kernel


def _constants(**values: object) -> Lines:
    return [f"static constexpr int {name} = {int(x) if isinstance(x, bool) else x};" for name, x in values.items()]


def _struct(name: str, lines: Sequence[str]) -> Lines:
    return [f"struct {name} {{", *indented(lines), "};"]


def _method(name: str, body: Lines) -> Lines:
    return scoped(f"template <class Threads> static LC_INLINE void {name}(Threads threads, const lc_site &site)", body)


def _visitor(name: str, types: Sequence[str]) -> Lines:
    return scoped(
        f"template <class Visit> static LC_INLINE void {name}(Visit visit)", [f"visit({x}{{}});" for x in types]
    )


def _width(section: SectionCode) -> int:
    return sum(width for _, _, width in section.members)


def _in_halves(keys: Keys, columns: int) -> bool:
    """Whether an f16 cache lies as the tile does, so that it can be read 16 bytes at a time."""
    first = keys.direct
    if first is None or keys.block.buffers[first.slot].element != "f16":
        return False
    return all(size % 8 == 0 for size in (first.at[1], keys.stride, columns))


class _File:
    def __init__(self, variant: Variant, name: str, arch: int, precise: bool) -> None:
        self.lines: Lines = []
        self._name, self._arch, self._precise = name, arch, precise
        self._formats, self._arguments = dict(variant.formats), max(1, variant.arguments)
        self._local_bytes = self._thread_bytes = 0

    def _block(self, name: str, block: Block | None, alone: bool = False) -> Lines:
        body = []
        if block:
            printer = BlockPrinter(block, self._formats, alone)
            body = printer.body()
            self._local_bytes = max(self._local_bytes, 0 if alone else printer.local_bytes)
            self._thread_bytes = max(self._thread_bytes, printer.local_bytes if alone else 0)
        return _method(name, body)

    def _function(
        self,
        driver: str,
        threads: int,
        members: Lines,
        tiles: Mapping[str, int],
        suffix: str = "",
        on_chip: bool = True,
    ) -> Function:
        """`tiles` has the floats in each piece of a thread block's memory."""
        name, sizes = f"{self._name}_{driver}{suffix}", [aligned(4 * size) for size in tiles.values()]
        offsets = dict(zip((f"AT_{tile}" for tile in (*tiles, "LOCALS")), accumulate(sizes, initial=0), strict=True))
        total, self._local_bytes = sum(sizes) + self._local_bytes, 0
        on_chip = on_chip and total <= shared_limit(self._arch)
        sized = [f"static constexpr int64_t {key} = {value};" for key, value in {**offsets, "BYTES": total}.items()]
        self.lines += _struct(f"{name}_t", [*_constants(THREADS=threads, ON_CHIP=on_chip), *sized, *members])
        # Naming the thread blocks for a processor stops ptxas from spilling registers to fit more.
        limits = f"__launch_bounds__({threads}, {2 if threads <= 256 else 1})"
        head = (
            f'extern "C" __global__ void {limits} {name}(const __grid_constant__ lc_launch<{self._arguments}> launch)'
        )
        self.lines += ["", *scoped(head, [f"lc_{driver}<{name}_t>(launch);"]), ""]
        return Function(name, threads, total if on_chip else 0, 0 if on_chip else total)

    def stages(self, code: StagesCode) -> kernels.Kernel:
        members = _constants(PARTS=code.parts, SCAN=code.scan) + self._block("stages", code.block)
        widest = max(nest.work for nest in code.block.nests)
        function = self._function("stages", 32 if widest <= 64 else 128 if widest <= 1024 else 256, members, {})
        function = function._replace(parts=code.parts)
        nest = code.block.nests[0]
        if nest.fn != "rfft" or code.scan or (points := fourier.transform_in(nest).points) == 1:
            return kernels.Stages(function)
        lines = sum(prod(bounds(loop.extent)[1] for loop in piece.loops) for piece in code.block.nests)

        def half(suffix: str, line: Callable[..., str]) -> Function:
            body = BlockPrinter(code.block, self._formats).library_half(line)
            members = _constants(PARTS=code.parts, FLOATS=2 * lines * points)
            members += _method("lines", body)
            return self._function("lines", function.threads, members, {}, suffix)._replace(parts=code.parts)

        return kernels.Fourier(function, half("_in", fourier.line_begin), half("_out", fourier.line_end), lines, points)

    def matmul(self, code: MatmulCode) -> kernels.Kernel:
        common = _constants(INPUTS=code.inputs, ITEMS=code.items, CHOICES=code.choices)
        common += self._block("ids", code.ids, alone=True)
        padded = code.inputs + -code.inputs % 32
        several = [count for count in (2, 4) if 4 * (count + 1) * padded < shared_limit(self._arch)]
        streamed = [self._streamed(code, common, padded, n) for n in (1, *several[-1:] * (not code.choices))]
        formats = {self._formats[argument] for section in code.sections for argument, _, _ in section.members}
        split = self._precise or "f32" in formats
        half = "bf16" if self._arch >= 80 and (formats == {"bf16"} or (split and formats != {"f16"})) else "f16"
        pieces = 3 if self._precise and half == "bf16" else 1 + split
        tiled = self._tiled(code, [*common, f"using Half = lc_format_{half};", *_constants(PIECES=pieces)], pieces)
        return kernels.Matmul(code.items, code.choices, 2 * padded * pieces, tuple(streamed), tiled, code.inputs, half)

    def _streamed(self, code: MatmulCode, common: Lines, padded: int, entries: int) -> Function:
        sections, parts = self._sections(code, [1] * len(code.sections), alone=False)
        members = [*common, *_constants(ENTRIES=entries), *self._block("vector", code.vector), *sections]
        tiles = {"INPUTS": entries * padded, "SUMS": entries * max(map(_width, code.sections))}
        wide = parts < FEW_TILES and min(map(_width, code.sections)) >= 32
        function = self._function("streamed_matmul", 512 if wide else 256, members, tiles, str(entries))
        return function._replace(parts=parts, together=entries)

    def _tiled(self, code: MatmulCode, common: Lines, pieces: int) -> tuple[Function, ...]:
        together = [max(1, TILE // min(width for _, _, width in section.members)) for section in code.sections]
        sections, parts = self._sections(code, together, alone=True)
        if self._thread_bytes > MOST_THREAD_BYTES:
            return ()
        vector = self._block("vector", code.vector)
        prepare = self._function("prepare_inputs", 256, common + vector, {"INPUTS": code.inputs})
        group = [self._function("group_entries", 256, common, {})] if code.choices else []
        sums = BATCH * max(count * _width(section) for count, section in zip(together, code.sections, strict=True))
        stages = 2 if pieces > 1 else 4
        members = [*common, *_constants(STAGES=stages), *sections]
        multiply = self._function("tiled_matmul", TILE, members, {"SUMS": sums}, on_chip=False)
        return (prepare, *group, multiply._replace(shared=STAGE_BYTES * pieces * stages, parts=parts))

    def _sections(self, code: MatmulCode, together: Sequence[int], alone: bool) -> tuple[Lines, int]:
        """The sections' structs, and the tasks in all, where a task takes `together` tiles."""
        lines, first = [], 0
        for index, (section, count) in enumerate(zip(code.sections, together, strict=True)):
            offsets = list(accumulate((width for _, _, width in section.members), initial=0))
            members = [
                f"lc_member<lc_format_{self._formats[arg]}, {arg}, {port}, {outputs}, {width}, {offsets[port]}>"
                for port, (arg, outputs, width) in enumerate(section.members)
            ]
            sizes = _constants(FIRST=first, PARTS=section.parts, TOGETHER=count, WIDTH=offsets[-1])
            body = [*sizes, *_visitor("members", members), *self._block("epilogue", section.epilogue, alone)]
            lines += _struct(f"section{index}", body)
            first += -(-section.parts // count)
        names = [f"section{index}" for index in range(len(code.sections))]
        return [*lines, *_constants(PARTS=first), *_visitor("sections", names)], first

    def attention(self, code: AttentionCode) -> kernels.Kernel:
        stride = nominal(code.values.block.buffers[0].shape[1])
        partial = code.group * (code.width + 2)  # floats that one KV split leaves
        members = [
            *_constants(ITEMS=code.items, KEY_HEADS=code.key_heads, GROUP=code.group, FEATURES=code.features),
            *_constants(WIDTH=code.width, VALUE_STRIDE=stride, CAUSAL=code.causal, SHARED=code.shared, PARTIAL=partial),
            f"static constexpr int64_t WINDOW = {min(code.window or 0, LONGEST_WINDOW)};",
            f"static LC_INLINE float scale() {{ return {number(float_of(bits_of(code.scale)))}; }}",
            *self._block("extent", code.extent, alone=True),
            *self._block("score", code.score, alone=True),
            *self._block("query", code.query),
            *self._block("result", code.result),
        ]
        halves = _in_halves(code.keys, KEY_BLOCK) and _in_halves(code.values, code.width)
        halves = halves and code.features + code.width <= MOST_WIDENED
        members += _constants(HALVES=halves, KEYS_APART=code.keys.stride, VALUES_APART=code.values.stride)
        for name, keys in (("keys", code.keys), ("values", code.values)):
            members += self._address(name, keys) if halves else self._block(name, keys.block)
        single = runs = self._attending(code, members, 1, _plain_tiles(code, stride, 1))
        sizes, tiles = (code.features, code.width), _tensor_core_tiles(code)
        fits = all(size % 16 == 0 and size <= MOST_TILED_FEATURES for size in sizes) and 2 * code.group <= TILED_LINES
        if halves and fits and 4 * sum(tiles.values()) + 2048 <= shared_limit(self._arch):
            runs = self._attending(code, members, TILED_LINES // code.group, tiles, tiled=True)
        elif (run := PLAIN_LINES // code.group) > 1:
            runs = self._attending(code, members, run, _plain_tiles(code, stride, run))
        return kernels.Attention(code.items, 4 * partial, single, runs)

    def _attending(
        self, code: AttentionCode, members: Lines, run: int, tiles: Mapping[str, int], tiled: bool = False
    ) -> Function:
        tiles = {**tiles, "EXTENTS": 3 * run, **dict.fromkeys(("SINKS", "LARGEST", "TOTALS"), run * code.group)}
        suffix = "_tiled" if tiled else str(run)
        function = self._function("attention", 128, members + _constants(RUN=run, TILED=tiled), tiles, suffix)
        return function._replace(parts=code.key_heads, together=run)

    def _address(self, name: str, keys: Keys) -> Lines:
        assert keys.direct is not None
        printer = BlockPrinter(keys.block, self._formats)
        body = [*printer.preamble(), f"return &{printer.element(keys.direct)};"]
        return scoped(f"static LC_INLINE const uint16_t *{name}(const lc_site &site)", body)


def _plain_tiles(code: AttentionCode, value_stride: int, run: int) -> dict[str, int]:
    tiles = {"QUERIES": run * code.group * code.features, "MIXED": run * code.group * code.width}
    return tiles | {"WEIGHTS": 4 * 4 * KEY_BLOCK, "KEYS": KEY_BLOCK * code.features, "VALUES": KEY_BLOCK * value_stride}


def _tensor_core_tiles(code: AttentionCode) -> dict[str, int]:
    """The results take the place of the queries. Two stages of padded f16 rows take as much as one of floats."""
    tiles = {"MIXED": 0, "QUERIES": TILED_LINES * max(code.features, code.width)}
    return tiles | {"KEYS": code.features * (KEY_BLOCK + 8), "VALUES": KEY_BLOCK * (code.width + 8)}
