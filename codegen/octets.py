"""One layout for GGUF's many small formats, at their own sizes, which a single unpack function on each target reads.

An octet is a word with a code for each of 8 weights: the first four in the low halves of its bytes, and the rest in
the high halves. A code is a level, or picks one of the 16 `LEVELS`. A group of 32 weights has four octets, and some
words from which they come:

- Without a grid, the octets themselves. Narrower codes share the words: 1- and 2-bit ones lie side by side in each
  half of a byte, and with 3 bits the last octet takes the top bits of the other three.
- With a grid, the low bytes of indices into it, and then any word of signs. `GRID` holds octets, or their low halves.
  A sign is the top one of a code's `CODE_BITS`, and those of octet i are bit i of each half of a byte.

The group's side bits are its scales, its minimums, the high bits of its indices, and the bits that those share. Where a
sign is the parity of seven others, the first four side bits take the places of such signs. A block has its f16
factors, then its groups' other side bits with no gaps, and then their words.
"""

from __future__ import annotations

from dataclasses import asdict
from functools import cache

import numpy as np

from lanec.ir.formats import Format, Octets

from .gguf_blocks import BYTES, PARSERS, Parts, listed_levels

LOW_BITS = 0x11111111  # of each code
LARGEST_FLOAT_SCALE = 240  # half of what E4M3's bits can say, since the levels are doubled
PIECE = 1 << 18  # weights repacked at once: temporaries stay in the processor's cache


def repacked(rows: np.ndarray, format: Format) -> np.ndarray:
    """uint8[n, row bytes] to the same in this layout, less any row scale."""
    blocks, step = rows.reshape(-1, format.size), PIECE // format.block
    pieces = [_repacked(blocks[start : start + step], format) for start in range(0, len(blocks), step)]
    return np.concatenate(pieces).reshape(len(rows), -1)


def traits(format: Format) -> dict[str, int | float]:
    """By the names that the kernels use."""
    assert format.octets
    own = asdict(format.octets) | {"indices": format.octets.indices, "side_bits": format.octets.side_bits}
    own |= {"factor_bytes": format.fields[0][0], "row_scale": format.row_scale}
    levels, _ = tables(format)
    own |= {"code_bits": 3 if levels[:8] == levels[8:] else 4}
    own |= {"listed": _levels(format) is not None, "largest_level": _largest_level(format)}
    return {name.upper(): float(x) if name in ("step", "start") else int(x) for name, x in own.items()}


def tables(format: Format) -> tuple[list[int], list[int]]:
    """`LEVELS` and `GRID`. A format that has no use for one gets zeros."""
    return _levels(format) or ([0] * 16, [0])


def largest_multiple(format: Format) -> float:
    """No weight is a larger multiple of its block's factors, or of its row's scale."""
    own = format.octets
    assert own
    most = (1 << own.scale_bits) - 1
    scale = max(abs(own.start), abs(own.step * most + own.start)) if own.scales else 1
    return _largest_level(format) * (LARGEST_FLOAT_SCALE if own.float_scales else scale) + most * bool(own.minimums)


def _largest_level(format: Format) -> int:
    assert format.octets
    offset, listed = format.octets.offset, _levels(format)
    return max(map(abs, listed[0])) if listed else max(offset, (1 << format.octets.words) - 1 - offset)


@cache
def _levels(format: Format) -> tuple[list[int], list[int]] | None:
    """The 16 levels, and the grid's words."""
    values, grid = listed_levels(format.name), [0]
    if values is None:
        return None
    if values.ndim == 2:
        rows, values = values, np.unique(values)
        grid = _as_octets(np.searchsorted(values, rows)).tolist()
    if format.octets and format.octets.sign_bits:
        values = np.resize(values, 4 if len(values) <= 4 else 8)
        values = np.concatenate([values, -values])
    return np.resize(np.resize(values, 8 if len(values) <= 8 else 16), 16).tolist(), grid


def _as_octets(codes: np.ndarray) -> np.ndarray:
    """[n, 4 or 8] to uint32[n]."""
    places = np.arange(codes.shape[1])
    return (codes.astype(np.int64) << 8 * (places % 4) + 4 * (places // 4)).sum(1).astype(np.uint32)


def _repacked(blocks: np.ndarray, format: Format) -> np.ndarray:
    own, groups = format.octets, len(blocks) * format.block // 32
    assert own
    factors, *rest = PARSERS[format.name](blocks)
    parts = Parts(factors, *(part.reshape(groups, -1) for part in rest))
    side = _side_bits(parts, own)
    words = parts.codes.astype(np.uint8).view(np.uint32) if own.indices else _shared_words(parts.codes, own.words)
    if own.sign_bits:
        spread = _as_octets(np.unpackbits(BYTES[:, None], axis=1, bitorder="little"))
        signs = np.bitwise_or.reduce([spread[parts.signs[:, i]] << i for i in range(4)])
        if own.sign_bits == 7:
            signs, side = signs | side << 28, side >> 4
        words = np.column_stack([words, signs])
    fields = (factors, _end_to_end(side.reshape(len(blocks), -1), own.side_bits), words.view(np.uint8))
    return np.concatenate([field.reshape(len(blocks), -1) for field in fields], axis=1)


def _shared_words(quads: np.ndarray, bits: int) -> np.ndarray:
    """uint32[groups, 8], with a byte for each weight, to uint32[groups, bits]."""
    octets = quads[:, ::2] | quads[:, 1::2] << 4
    if bits == 3:
        return np.column_stack([octets[:, i] | (octets[:, 3] >> i & LOW_BITS) << 3 for i in range(3)])
    return np.ascontiguousarray(np.bitwise_or.reduce([octets[:, i :: 4 // bits] << bits * i for i in range(4 // bits)]))


def _side_bits(parts: Parts, own: Octets) -> np.ndarray:
    fields = [(column, own.scale_bits) for column in (*parts.scales.T, *parts.minimums.T)]
    if own.index_bits > 8:
        fields += [(column >> 8, own.index_bits - 8) for column in parts.codes.T]
        fields += [(parts.codes[:, 0] >> own.index_bits, own.shared_bits)]
    side, at = np.zeros(len(parts.codes), np.uint32), 0
    for values, bits in fields:
        side |= (values.astype(np.uint32) & (1 << bits) - 1) << at
        at += bits
    return side


def _end_to_end(values: np.ndarray, bits: int) -> np.ndarray:
    """uint32[n, count] to uint8[n, count * bits / 8]."""
    words = np.zeros((values.shape[1] * bits // 32 + 2, len(values)), np.uint32)
    for i, column in enumerate(values.T):
        word, shift = divmod(i * bits, 32)
        words[word] |= column << shift
        words[word + 1] |= column >> 1 >> 31 - shift
    return np.ascontiguousarray(words.T).view(np.uint8)[:, : values.shape[1] * bits // 8]
