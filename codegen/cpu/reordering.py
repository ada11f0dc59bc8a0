"""Moves the bits of K-quant blocks into the order in which `native/formats.h` reads them.

GGUF scatters a group's weights over its block, which the hardware cannot prefetch. Each function takes and gives
uint8[..., block bytes], and changes no value.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

EACH_BYTE = 0x01010101


def _words(blocks: np.ndarray, start: int, *shape: int) -> np.ndarray:
    size = 4 * int(np.prod(shape))
    return np.ascontiguousarray(blocks[..., start : start + size]).view(np.uint32).reshape(*blocks.shape[:-1], *shape)


def _bits(words: np.ndarray, first: int, count: int) -> np.ndarray:
    """Some bits of each byte."""
    return words >> first & ((1 << count) - 1) * EACH_BYTE


def _joined(blocks: np.ndarray, *parts: np.ndarray) -> np.ndarray:
    flat = (np.ascontiguousarray(part).reshape(*blocks.shape[:-1], -1).view(np.uint8) for part in parts)
    return np.concatenate(list(flat), axis=-1)


def _six_bit_fields(values: np.ndarray) -> np.ndarray:
    """Four words of 6-bit bytes as three: the first three in their low bits, and the last in their top two."""
    return np.stack([values[..., i] | _bits(values[..., 3], 2 * i, 2) << 6 for i in range(3)], axis=-1)


def _scales(blocks: np.ndarray) -> np.ndarray:
    """The 8 scales and 8 minimums of q4_k and q5_k: five to a word, and the last minimum in their top two bits."""
    scales, minimums, rest = np.moveaxis(_words(blocks, 4, 3), -1, 0)
    words = [
        part
        for first, shift in ((scales, 0), (minimums, 4))
        for part in (_bits(first, 0, 6), _bits(rest, shift, 4) | _bits(first, 6, 2) << 4)
    ]
    values = np.stack(words, axis=-1).view(np.uint8).astype(np.uint32)
    fives = (sum(values[..., 5 * word + i] << 6 * i for i in range(5)) for word in range(3))
    return np.stack([five | values[..., 15] >> 2 * word << 30 for word, five in enumerate(fives)], axis=-1)


def _nibbles(blocks: np.ndarray, start: int) -> np.ndarray:
    """[8 groups, 4 words], each group as in q4_0."""
    pairs = _words(blocks, start, 4, 2, 4)
    groups = [_bits(pairs[..., 0, :], shift, 4) | _bits(pairs[..., 1, :], shift, 4) << 4 for shift in (0, 4)]
    return np.stack(groups, axis=-2).reshape(*blocks.shape[:-1], 8, 4)


def _q4_k(blocks: np.ndarray) -> np.ndarray:
    return _joined(blocks, blocks[..., :4], _scales(blocks), _nibbles(blocks, 16))


def _q5_k(blocks: np.ndarray) -> np.ndarray:
    high = _words(blocks, 16, 8)
    fifths = np.stack([sum(_bits(high[..., j], g, 1) << j for j in range(8)) for g in range(8)], axis=-1)
    groups = np.concatenate([fifths[..., None], _nibbles(blocks, 48)], axis=-1)
    return _joined(blocks, blocks[..., :4], _scales(blocks), groups)


def _q6_k(blocks: np.ndarray) -> np.ndarray:
    low, high = _words(blocks, 0, 2, 2, 8), _words(blocks, 128, 2, 8)
    groups = [_bits(low[..., g % 2, :], g // 2 * 4, 4) | _bits(high, 2 * g, 2) << 4 for g in range(4)]
    halves = np.stack(groups, axis=-2).reshape(*blocks.shape[:-1], 16, 4)
    return _joined(blocks, blocks[..., 208:], blocks[..., 192:208], _six_bit_fields(halves))


# With the fields of the result, as in `Format`.
REORDERED: dict[str, tuple[Callable[[np.ndarray], np.ndarray], tuple[tuple[int, int], ...]]] = {
    "q4_k": (_q4_k, ((4, 2), (140, 4))),
    "q5_k": (_q5_k, ((4, 2), (172, 4))),
    "q6_k": (_q6_k, ((2, 2), (16, 1), (192, 4))),
}
