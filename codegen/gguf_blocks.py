"""Takes GGUF's blocks apart, for the formats that `octets.py` packs. Each parser takes uint8[blocks, block bytes]."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

EACH_BYTE = 0x01010101
NOTHING = np.empty(0, np.uint8)
BYTES = np.arange(256, dtype=np.uint8)


class Parts(NamedTuple):
    """Each array has a row for each block, and then its values in the order of their weights, in any shape."""

    factors: np.ndarray  # the bytes of the f16 ones
    codes: np.ndarray  # indices into the grid; without one, words that have a byte for each weight
    scales: np.ndarray = NOTHING
    minimums: np.ndarray = NOTHING
    signs: np.ndarray = NOTHING  # a byte for each 8 weights


def _as(dtype: type, part: np.ndarray, *shape: int) -> np.ndarray:
    return np.ascontiguousarray(part).view(dtype).reshape(len(part), *shape or [-1])


def _split(values: np.ndarray, bits: int, count: int, axis: int = -1, each: int = 1) -> np.ndarray:
    """The first `count` bit fields of each value, along a new axis. With `EACH_BYTE`, those of each of its bytes."""
    return np.stack([values >> bits * i & ((1 << bits) - 1) * each for i in range(count)], axis)


def _planes(part: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Words of codes, from runs of bytes that hold the first weights in their low bits, and later ones above those."""
    return _split(_as(np.uint32, part, -1, run // 4), bits, 8 // bits, -2, EACH_BYTE).reshape(len(part), -1)


def _indices(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return low | high.reshape(low.shape).astype(np.uint16) << 8


def _iq4_xs(b: np.ndarray) -> Parts:
    scales = _split(_as(np.uint32, b[:, 4:8]), 4, 8) | _split(_as(np.uint16, b[:, 2:4]), 2, 8) << 4
    return Parts(b[:, :2], _planes(b[:, 8:], 4, 16), scales)


def _q3_k(b: np.ndarray) -> Parts:
    scales = _planes(b[:, 96:104], 4, 8) | _planes(b[:, 104:108], 2, 4) << 4
    return Parts(b[:, 108:], _planes(b[:, 32:96], 2, 32) | _planes(b[:, :32], 1, 32) << 2, scales.view(np.uint8))


def _q2_k(b: np.ndarray) -> Parts:
    return Parts(b[:, 80:], _planes(b[:, 16:80], 2, 32), b[:, :16] & 15, b[:, :16] >> 4)


def _iq3_s(b: np.ndarray) -> Parts:
    return Parts(
        b[:, :2], _indices(b[:, 2:66], _split(b[:, 66:74], 1, 8)), _split(b[:, 106:], 4, 2), signs=b[:, 74:106]
    )


def _iq3_xxs(b: np.ndarray) -> Parts:
    words = _as(np.uint32, b[:, 66:])
    return Parts(b[:, :2], b[:, 2:66], words >> 28, signs=_split(words, 7, 4))


def _iq2_s(b: np.ndarray) -> Parts:
    return Parts(b[:, :2], _indices(b[:, 2:34], _split(b[:, 66:74], 2, 4)), _split(b[:, 74:], 4, 2), signs=b[:, 34:66])


def _iq2_xs(b: np.ndarray) -> Parts:
    codes = _as(np.uint16, b[:, 2:66])
    return Parts(b[:, :2], codes & 511, _split(b[:, 66:], 4, 2), signs=codes >> 9)


def _iq2_xxs(b: np.ndarray) -> Parts:
    groups = b[:, 2:].reshape(len(b), 8, 8)
    words = _as(np.uint32, groups[..., 4:])
    return Parts(b[:, :2], groups[..., :4], words >> 28, signs=_split(words, 7, 4))


def _iq1_m(b: np.ndarray) -> Parts:
    """An index's top bit is the sign of its offset. The factor lies in the top four bits of the words of scales."""
    words = _as(np.uint16, b[:, 48:])
    factor = np.stack([words[:, i] >> 12 | words[:, i + 1] >> 12 << 4 for i in (0, 2)], -1).astype(np.uint8)
    return Parts(factor, _indices(b[:, :32], _split(b[:, 32:48], 4, 2)), _split(words, 3, 4))


def _iq1_s(b: np.ndarray) -> Parts:
    words = _as(np.uint16, b[:, 34:])
    high = _split(words, 3, 4) | words[..., None] >> 15 << 3
    return Parts(b[:, :2], _indices(b[:, 2:34], high), words >> 12 & 7)


def _tq1_0(b: np.ndarray) -> Parts:
    """A byte is a fraction with five digits in base 3. An index has eight, of which the first is the lowest."""
    runs = ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
    shifted = np.concatenate([run * np.uint8(3**i) for run, count in runs for i in range(count)], axis=1)
    digits = (shifted * np.uint16(3) >> 8).reshape(len(b), -1, 8)
    return Parts(b[:, 52:], digits @ 3 ** np.arange(8, dtype=np.uint16))


def _in_order(bits: int) -> Callable[[np.ndarray], Parts]:
    return lambda b: Parts(b[:, :2], _as(np.uint32, _split(b[:, 2:], bits, 8 // bits)))


def _nvfp4(b: np.ndarray) -> Parts:
    """Scales get a fifth bit of exponent, so that none is subnormal."""
    from gguf.quants import NVFP4

    scales = (NVFP4.ue4m3_to_fp32(BYTES) * 2.0**-116).astype(np.float32).view(np.uint32) >> 20
    return Parts(b[:, :0], _planes(b[:, 4:36], 4, 8), scales[b[:, :4]])


PARSERS: dict[str, Callable[[np.ndarray], Parts]] = {
    "iq4_xs": _iq4_xs,
    "q3_k": _q3_k,
    "q2_k": _q2_k,
    "iq3_s": _iq3_s,
    "iq3_xxs": _iq3_xxs,
    "iq2_s": _iq2_s,
    "iq2_xs": _iq2_xs,
    "iq2_xxs": _iq2_xxs,
    "iq1_m": _iq1_m,
    "iq1_s": _iq1_s,
    "tq2_0": lambda b: Parts(b[:, 64:], _planes(b[:, :64], 2, 32)),
    "tq1_0": _tq1_0,
    "q2_0": _in_order(2),
    "q1_0": _in_order(1),
    "nvfp4": _nvfp4,
    "scaled_nvfp4": _nvfp4,
}


def listed_levels(name: str) -> np.ndarray | None:
    """The whole numbers that a format's codes stand for, unless they are those: a list, or a grid of rows of them."""
    from gguf import quants

    match name:
        case "iq4_xs":
            return np.array(quants.IQ4_NL.kvalues)
        case "nvfp4" | "scaled_nvfp4":
            return np.array(quants.NVFP4.kvalues)
        case "q1_0":
            return np.array([-1, 1])
        case "tq1_0":
            return np.arange(3**8)[:, None] // 3 ** np.arange(8) % 3 - 1
    if not name.startswith("iq"):
        return None
    kind = getattr(quants, name.upper())
    kind.init_grid()
    grid = kind.grid.reshape(kind.grid_shape).astype(int)
    return np.concatenate([8 * grid + 1, 8 * grid - 1]) if name.startswith("iq1") else grid  # offset by an eighth
