"""Prints a program's kernels as CUDA C: for each function, a struct of sizes and blocks that a driver is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lanec.ir.affine import Affine
from lanec.ir.kernels.code import AttentionCode, Block, Code, Keys, ProductCode, StagesCode
from lanec.ir.kernels.expr import nominal
from lanec.ir.kernels.kernel import KEY_BLOCK
from lanec.ir.kernels.storage import aligned

from ..expressions import number
from ..printing import LONGEST_WINDOW, Lines, indented, scoped
from . import kernels
from .blocks import TeamPrinter
from .kernels import BATCH, TILE, Function

PIPELINE_BYTES = 48 << 10  # the stages of a tensor-core product
MOST_THREAD_BYTES = 8 << 10  # of tiles that one thread keeps to itself
STREAMED_ENTRIES = 4
ATTENTION_LINES = 16


class Variant(NamedTuple):
    """Scheduled code, with the formats of the matrices that a launch passes to it."""

    code: Code
    arguments: int
    formats: tuple[tuple[int, str], ...]  # by argument


def emit(variant: Variant, name: str, arch: int, precise: bool) -> tuple[str, kernels.Kernel]:
    """`precise` asks tensor cores for nearly f32 results, at a half or a third of their rate."""
    file = _File(variant, name, arch, precise)
    code = variant.code
    if isinstance(code, StagesCode):
        kernel = file.stages(code)
    elif isinstance(code, ProductCode):
        kernel = file.product(code)
    else:
        kernel = file.attention(code)
    return "\n".join(file.lines), kernel


def _constants(**values: object) -> Lines:
    return [f"static constexpr int {name} = {int(x) if isinstance(x, bool) else x};" for name, x in values.items()]


def _struct(name: str, lines: Sequence[str]) -> Lines:
    return [f"struct {name} {{", *indented(lines), "};"]


def _visitor(name: str, types: Sequence[str]) -> Lines:
    return scoped(
        f"template <class Visit> static LC_INLINE void {name}(Visit visit)", [f"visit({x}{{}});" for x in types]
    )


class _File:
    def __init__(self, variant: Variant, name: str, arch: int, precise: bool) -> None:
        self.lines: Lines = []
        self._name, self._arch, self._precise = name, arch, precise
        self._formats, self._arguments = dict(variant.formats), max(1, variant.arguments)
        self._local_bytes = self._thread_bytes = 0

    def _block(self, name: str, block: Block | None, alone: bool = False, body: Lines | None = None) -> Lines:
        if block and body is None:
            printer = TeamPrinter(block, self._formats, alone)
            body = printer.body()
            self._local_bytes = max(self._local_bytes, 0 if alone else printer.local_bytes)
            self._thread_bytes = max(self._thread_bytes, printer.local_bytes if alone else 0)
        return scoped(f"template <class Team> static LC_INLINE void {name}(Team team, const lc_site &site)", body or [])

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
        on_chip = on_chip and total <= (60 if self._arch < 80 else 96) << 10
        sized = [f"static constexpr int64_t {key} = {value};" for key, value in {**offsets, "BYTES": total}.items()]
        self.lines += _struct(f"{name}_t", [*_constants(THREADS=threads, ON_CHIP=on_chip), *sized, *members])
        # Asking for two thread blocks a processor stops ptxas from spilling registers to fit more.
        head = f'extern "C" __global__ void __launch_bounds__({threads}, 2) {name}(const lc_launch<{self._arguments}> launch)'
        self.lines += ["", *scoped(head, [f"lc_{driver}<{name}_t>(launch);"]), ""]
        return Function(name, threads, total if on_chip else 0, 0 if on_chip else total)

    def stages(self, code: StagesCode) -> kernels.Kernel:
        members = _constants(PARTS=code.parts, SCAN=code.scan) + self._block("stages", code.block)
        widest = max(nest.work for nest in code.block.nests)
        function = self._function("stages", 32 if widest <= 64 else 128 if widest <= 1024 else 256, members, {})
        return kernels.Stages(function._replace(parts=code.parts))

    def product(self, code: ProductCode) -> kernels.Kernel:
        sizes = _constants(INPUTS=code.inputs, ITEMS=code.items, CHOICES=code.choices)
        sizes += self._block("ids", code.ids, alone=True)
        padded = code.inputs + -code.inputs % 32
        widths = [sum(width for _, _, width in section.members) for section in code.sections]
        streamed = []
        for entries in (1,) if code.choices else (1, STREAMED_ENTRIES):
            sections, parts = self._sections(code, [1] * len(widths), alone=False)
            members = [*sizes, *_constants(ENTRIES=entries), *self._block("vector", code.vector), *sections]
            tiles = {"INPUTS": entries * padded * 36 // 32, "SUMS": max(code.inputs, entries * max(widths))}
            function = self._function("streamed_product", 256, members, tiles, str(entries))
            streamed.append(function._replace(parts=parts, together=entries))

        formats = {self._formats[argument] for section in code.sections for argument, _, _ in section.members}
        split = self._precise or "f32" in formats
        half = "bf16" if self._arch >= 80 and (formats == {"bf16"} or (split and formats != {"f16"})) else "f16"
        sizes += [f"using Half = lc_format_{half};", *_constants(SPLIT=split)]
        together = [max(1, TILE // min(width for _, _, width in section.members)) for section in code.sections]
        sections, parts = self._sections(code, together, alone=True)
        tiled = []
        if self._thread_bytes <= MOST_THREAD_BYTES:
            tiled.append(
                self._function(
                    "prepare_inputs", 256, sizes + self._block("vector", code.vector), {"INPUTS": code.inputs}
                )
            )
            tiled += [self._function("group_entries", 256, sizes, {})] if code.choices else []
            sums = BATCH * max(count * width for count, width in zip(together, widths, strict=True))
            multiply = self._function("tiled_product", 128, sizes + sections, {"SUMS": sums}, on_chip=False)
            tiled.append(multiply._replace(shared=PIPELINE_BYTES, parts=parts))
        return kernels.Product(code.items, code.choices, 2 * padded * (1 + split), tuple(streamed), tuple(tiled))

    def _sections(self, code: ProductCode, together: Sequence[int], alone: bool) -> tuple[Lines, int]:
        """Their structs, and the tasks in all, where a task takes `together` tiles."""
        lines, first = [], 0
        for index, (section, count) in enumerate(zip(code.sections, together, strict=True)):
            offsets = list(accumulate((width for _, _, width in section.members), initial=0))
            members = [
                f"lc_member<lc_format_{self._formats[argument]}, {argument}, {port}, {outputs}, {width}, {offsets[port]}>"
                for port, (argument, outputs, width) in enumerate(section.members)
            ]
            sizes = _constants(FIRST=first, PARTS=section.parts, TOGETHER=count, WIDTH=offsets[-1])
            body = [*sizes, *_visitor("members", members), *self._block("epilogue", section.epilogue, alone)]
            lines += _struct(f"section{index}", body)
            first += -(-section.parts // count)
        names = [f"section{index}" for index in range(len(code.sections))]
        return [*lines, *_constants(PARTS=first), *_visitor("sections", names)], first

    def attention(self, code: AttentionCode) -> kernels.Kernel:
        stride = nominal(code.values.block.buffers[0].shape[1])
        with np.errstate(over="ignore"):
            scale = number(float(np.float32(code.scale)))
        members = [
            *_constants(ITEMS=code.items, KEY_HEADS=code.key_heads, GROUP=code.group, FEATURES=code.features),
            *_constants(WIDTH=code.width, VALUE_STRIDE=stride, CAUSAL=code.causal, SHARED=code.shared),
            f"static constexpr int64_t WINDOW = {min(code.window or 0, LONGEST_WINDOW)};",
            f"static LC_INLINE float scale() {{ return {scale}; }}",
            *self._block("extent", code.extent, alone=True),
            *self._block("score", code.score, alone=True),
            *self._block("query", code.query),
            *self._block("result", code.result),
            *self._keys("keys", code.keys, code.features, KEY_BLOCK),
            *self._keys("values", code.values, KEY_BLOCK, stride),
        ]
        functions = {}
        for run in {1, max(1, ATTENTION_LINES // code.group)}:
            lines = run * code.group
            tiles = {"QUERIES": lines * code.features, "MIXED": lines * code.width, "WEIGHTS": 4 * 4 * KEY_BLOCK}
            tiles |= {"KEYS": KEY_BLOCK * code.features, "VALUES": KEY_BLOCK * stride, "EXTENTS": 3 * run}
            tiles |= dict.fromkeys(("SINKS", "LARGEST", "TOTALS"), lines)
            function = self._function("attention", 128, members + _constants(RUN=run), tiles, str(run))
            functions[run] = function._replace(parts=code.key_heads, together=run)
        return kernels.Attention(code.items, 4 * code.group * (code.width + 2), functions[1], functions[max(functions)])

    def _keys(self, name: str, keys: Keys, rows: int, columns: int) -> Lines:
        """An f16 cache that lies as the tile does is read 16 bytes at a time."""
        first = keys.direct
        if first is None or keys.block.buffers[first.slot].element != "f16":
            return self._block(name, keys.block)
        if any(isinstance(size % 8, Affine) or size % 8 for size in (first.at[1], keys.stride, columns)):
            return self._block(name, keys.block)
        printer = TeamPrinter(keys.block, self._formats)
        widen = f"lc_widen<{rows}, {columns}>(team, &{printer.element(first)}, {keys.stride}, b0);"
        return self._block(name, keys.block, body=[*printer.preamble(), widen])
