"""Attention kernels: one query at a time in KV splits, or runs of queries in tiles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from lanec.ir.affine import nominal
from lanec.ir.kernels.code import AttentionCode, Keys
from lanec.ir.kernels.kernel import KEY_BLOCK

from ..abi import Areas
from ..expressions import bits_of, float_of, number
from ..printing import LONGEST_WINDOW, Lines, scoped
from .blocks import BlockPrinter
from .kernels import COUNTERS, Function, Kernel, Launch, ceil_div, grid_for, shared_limit
from .source import Source, constants

MOST_KV_SPLITS = 32  # into which one query's keys are split; a lane merges each
PLAIN_LINES, TILED_LINES = 16, 64  # that a thread block attends for at once
MOST_TILED_FEATURES = 128  # more would not fit a warp's registers
MOST_WIDENED = 512  # features of keys and values together, likewise


class Attention(NamedTuple):
    items: int
    partial_bytes: int  # of one KV split of one query's key head
    single: Function
    runs: Function

    @property
    def functions(self) -> tuple[Function, ...]:
        return (self.single, self.runs)

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        entries = rows * self.items
        units = entries * self.single.parts
        if units > 2 * processors and not (one_each and self.items == 1):
            return [[Launch(self.runs, grid_for(units, processors))]]
        splits = min(MOST_KV_SPLITS, ceil_div(2 * processors, units)) if units <= COUNTERS else 1
        grid = (grid_for(units, processors)[0], splits, 1)
        return [[Launch(self.single, grid, Areas(data=units * splits * self.partial_bytes * (splits > 1)))]]


def emit_attention(source: Source, code: AttentionCode) -> Kernel:
    stride = nominal(code.values.block.buffers[0].shape[1])
    partial = code.group * (code.width + 2)  # floats that one KV split leaves
    members = [
        *constants(ITEMS=code.items, KEY_HEADS=code.key_heads, GROUP=code.group, FEATURES=code.features),
        *constants(WIDTH=code.width, VALUE_STRIDE=stride, CAUSAL=code.causal, SHARED=code.shared, PARTIAL=partial),
        f"static constexpr int64_t WINDOW = {min(code.window or 0, LONGEST_WINDOW)};",
        f"static LC_INLINE float scale() {{ return {number(float_of(bits_of(code.scale)))}; }}",
        *source.block("extent", code.extent, alone=True),
        *source.block("score", code.score, alone=True),
        *source.block("query", code.query),
        *source.block("result", code.result),
    ]
    halves = _in_halves(code.keys, KEY_BLOCK) and _in_halves(code.values, code.width)
    halves = halves and code.features + code.width <= MOST_WIDENED
    members += constants(HALVES=halves, KEYS_APART=code.keys.stride, VALUES_APART=code.values.stride)
    for name, keys in (("keys", code.keys), ("values", code.values)):
        members += _address(source, name, keys) if halves else source.block(name, keys.block)
    single = runs = _attending(source, code, members, 1, _plain_tiles(code, stride, 1))
    sizes, tiles = (code.features, code.width), _tensor_core_tiles(code)
    fits = all(size % 16 == 0 and size <= MOST_TILED_FEATURES for size in sizes) and 2 * code.group <= TILED_LINES
    if halves and fits and 4 * sum(tiles.values()) + 2048 <= shared_limit(source.arch):
        runs = _attending(source, code, members, TILED_LINES // code.group, tiles, tiled=True)
    elif (run := PLAIN_LINES // code.group) > 1:
        runs = _attending(source, code, members, run, _plain_tiles(code, stride, run))
    return Attention(code.items, 4 * partial, single, runs)


def _attending(
    source: Source, code: AttentionCode, members: Lines, run: int, tiles: Mapping[str, int], tiled: bool = False
) -> Function:
    tiles = {**tiles, "EXTENTS": 3 * run, **dict.fromkeys(("SINKS", "LARGEST", "TOTALS"), run * code.group)}
    suffix = "_tiled" if tiled else str(run)
    function = source.function("attention", 128, members + constants(RUN=run, TILED=tiled), tiles, suffix)
    return function._replace(parts=code.key_heads, together=run)


def _address(source: Source, name: str, keys: Keys) -> Lines:
    assert keys.direct is not None
    printer = BlockPrinter(keys.block, source.formats)
    body = [*printer.preamble(), f"return &{printer.element(keys.direct)};"]
    return scoped(f"static LC_INLINE const uint16_t *{name}(const lc_site &site)", body)


def _in_halves(keys: Keys, columns: int) -> bool:
    """Whether an f16 cache lies as the tile does, so that it can be read 16 bytes at a time."""
    first = keys.direct
    if first is None or keys.block.buffers[first.slot].element != "f16":
        return False
    return all(size % 8 == 0 for size in (first.at[1], keys.stride, columns))


def _plain_tiles(code: AttentionCode, value_stride: int, run: int) -> dict[str, int]:
    tiles = {"QUERIES": run * code.group * code.features, "MIXED": run * code.group * code.width}
    return tiles | {"WEIGHTS": 4 * 4 * KEY_BLOCK, "KEYS": KEY_BLOCK * code.features, "VALUES": KEY_BLOCK * value_stride}


def _tensor_core_tiles(code: AttentionCode) -> dict[str, int]:
    """The results take the place of the queries. Two stages of padded f16 rows take as much as one of floats."""
    tiles = {"MIXED": 0, "QUERIES": TILED_LINES * max(code.features, code.width)}
    return tiles | {"KEYS": code.features * (KEY_BLOCK + 8), "VALUES": KEY_BLOCK * (code.width + 8)}
