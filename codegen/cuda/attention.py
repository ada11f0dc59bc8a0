"""Attention kernels: one query at a time in KV splits, or runs of queries in tiles."""

from __future__ import annotations

from typing import NamedTuple

from lanec.ir.affine import nominal
from lanec.ir.formats import KEY_BLOCK
from lanec.ir.kernels.code import AttentionCode, Keys

from ..abi import ATTENTION_WARPS, DECODE_HEADS, KV_PADDING, PLAIN_TILE, TILED_LINES, Areas
from ..expressions import bits_of, float_of, number
from ..printing import LONGEST_WINDOW, Lines, scoped
from .blocks import WARP, BlockPrinter
from .kernels import COUNTERS, Function, Kernel, Launch, ceil_div, grid_for, overlapping, shared_limit
from .source import Source, constants

THREADS = WARP * ATTENTION_WARPS
MOST_KV_SPLITS = 160  # into which one query's keys are split: with one key head, that still fills a device
MOST_SPLIT_BLOCKS = 320  # for all of its key heads together
PLAIN_LINES = 16  # that a thread block attends for at once
MOST_TILED_FEATURES = 128  # more would not fit a warp's registers
MOST_WIDENED = 512  # features of keys and values together, likewise
FEW_SUMS, MOST_SUMS = 18, 100  # that a thread keeps for one query: in 64 registers, and at all
MOST_STAGES = 4  # blocks of keys in shared memory
DECODE_BLOCKS = 3  # thread blocks that should fit a processor's shared memory
LOCAL_BYTES = 2048  # of shared memory that are left for the generated blocks' own tiles


class Attention(NamedTuple):
    items: int
    most_splits: int
    partial_bytes: int  # of one KV split of one query's key head
    single: Function
    runs: Function

    @property
    def functions(self) -> tuple[Function, ...]:
        return (self.single, self.runs)

    def launches(self, rows: int, processors: int, one_each: bool) -> list[list[Launch]]:
        """KV splits give each processor one or two thread blocks. A batch that does so by itself needs none."""
        entries = rows * self.items
        units = entries * self.single.parts
        if self.runs != self.single and units > 2 * processors and not (one_each and self.items == 1):
            return [[Launch(self.runs, grid_for(units, processors))]]
        splits = min(self.most_splits, max(1, 2 * processors // units)) if units <= COUNTERS else 1
        grid = (grid_for(units, processors)[0] if self.single.scratch else units, splits, 1)
        return [[Launch(self.single, grid, Areas(data=units * splits * self.partial_bytes * (splits > 1)))]]


class _Design(NamedTuple):
    """One way to attend."""

    suffix: str
    run: int  # entries for a thread block
    tiles: dict[str, int]  # floats, but for those of the keys and values
    keys: int  # floats
    values: int
    stages: int = 0  # 0 without tensor cores
    resident: int = 0

    def all_tiles(self, code: AttentionCode) -> dict[str, int]:
        """The weights of KV splits take the place of the keys and values."""
        cache = {"SPLIT_WEIGHTS": 0, "KEYS": self.keys, "VALUES": self.values, "EXTENTS": 3 * self.run}
        return self.tiles | cache | dict.fromkeys(("SINKS", "LARGEST", "TOTALS"), self.run * code.group)

    def bytes(self, code: AttentionCode) -> int:
        return 4 * sum(self.all_tiles(code).values()) + LOCAL_BYTES


def emit_attention(source: Source, code: AttentionCode) -> Kernel:
    halves = _in_halves(code.keys, KEY_BLOCK) and _in_halves(code.values, code.width)
    halves = halves and code.features + code.width <= MOST_WIDENED
    tensor_cores, room = (
        halves and code.softmax and code.features % 16 == code.width % 16 == 0,
        shared_limit(source.arch),
    )
    single = (tensor_cores and _decode(code, room, source.arch)) or _plain(code, 1)
    runs = (tensor_cores and _tiled(code, room)) or (
        _plain(code, run) if (run := PLAIN_LINES // code.group) > 1 else None
    )
    most_splits = min(MOST_KV_SPLITS, ceil_div(MOST_SPLIT_BLOCKS, code.key_heads))
    most_splits = max(1, min(most_splits, (single.keys + single.values) // code.group))
    partial = code.group * (code.width + 2)  # floats that one KV split leaves

    def function(design: _Design) -> Function:
        members = _members(source, code, halves) + constants(MOST_SPLITS=most_splits, PARTIAL=partial)
        members += constants(RUN=design.run, STAGES=design.stages, PIECES=1 + (source.precision == "full"))
        tiles = design.all_tiles(code)
        printed = source.function("attention", THREADS, members, tiles, design.suffix, resident=design.resident)
        assert printed.shared or not design.stages
        return printed._replace(parts=code.key_heads, together=design.run)

    first = function(single)
    return Attention(code.items, most_splits, 4 * partial, first, function(runs) if runs else first)


def _members(source: Source, code: AttentionCode, halves: bool) -> Lines:
    members = [
        *constants(ITEMS=code.items, KEY_HEADS=code.key_heads, GROUP=code.group, FEATURES=code.features),
        *constants(WIDTH=code.width, VALUE_STRIDE=_value_stride(code), CAUSAL=code.causal, SHARED=code.shared),
        *constants(SOFTMAX=code.softmax, HALVES=halves, KEYS_APART=code.keys.stride, VALUES_APART=code.values.stride),
        f"static constexpr int64_t WINDOW = {min(code.window or 0, LONGEST_WINDOW)};",
        f"static LC_INLINE float scale() {{ return {number(float_of(bits_of(code.scale)))}; }}",
        *source.block("extent", code.extent, alone=True),
        *source.block("score", code.score, alone=True),
        *source.block("query", code.query),
        *source.block("result", code.result),
    ]
    for name, keys in (("keys", code.keys), ("values", code.values)):
        members += _address(source, name, keys) if halves else source.block(name, keys.block)
    return members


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


def _value_stride(code: AttentionCode) -> int:
    return nominal(code.values.block.buffers[0].shape[1])


def _plain(code: AttentionCode, run: int) -> _Design:
    tiles = {"QUERIES": run * code.group * code.features, "MIXED": run * code.group * code.width}
    tiles["WEIGHTS"] = ATTENTION_WARPS * PLAIN_TILE * KEY_BLOCK
    return _Design(str(run), run, tiles, KEY_BLOCK * code.features, KEY_BLOCK * _value_stride(code))


def _staged(code: AttentionCode, suffix: str, run: int, tiles: dict[str, int], stages: int) -> _Design:
    keys, values = code.features * (KEY_BLOCK + KV_PADDING), KEY_BLOCK * (code.width + KV_PADDING)
    return _Design(suffix, run, tiles, stages * keys // 2, stages * values // 2, stages)


def _decode(code: AttentionCode, room: int, arch: int) -> _Design | None:
    """One query on tensor cores."""
    head_tiles = ceil_div(code.group, DECODE_HEADS)
    heads, sums = head_tiles * DECODE_HEADS, head_tiles * (2 + 4 * ceil_div(code.width, 16 * ATTENTION_WARPS))
    tiles = {"QUERIES": code.group * code.features, "MIXED": code.group * code.width}
    tiles |= {"OPERANDS": heads * code.features, "UNSCALES": heads, "SCORES": heads * KEY_BLOCK}
    designs = [_staged(code, "_decode", 1, tiles, stages) for stages in range(MOST_STAGES, 1, -1)]
    design = next((x for x in designs if DECODE_BLOCKS * x.bytes(code) <= room), designs[-1])
    if sums > MOST_SUMS or design.bytes(code) > room:
        return None
    return design._replace(resident=overlapping(arch, THREADS) if sums <= FEW_SUMS else 0)


def _tiled(code: AttentionCode, room: int) -> _Design | None:
    """Many queries on tensor cores. Their results take their place."""
    widest = max(code.features, code.width)
    design = _staged(code, "_tiled", TILED_LINES // code.group, {"MIXED": 0, "QUERIES": TILED_LINES * widest}, 2)
    return design if widest <= MOST_TILED_FEATURES and design.run > 1 and design.bytes(code) <= room else None
