"""The formats of weights and of KV caches. Blocks are laid out as in GGUF files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanec.base.errors import CacheOverflow


@dataclass(frozen=True)
class Octets:
    """The traits of a format that is packed as `codegen/octets.py` describes. A group is 32 weights."""

    words: int  # of 32 bits, in a group; without a grid, the bits of each weight
    scales: int = 0  # in a group: one, or one for each half
    scale_bits: int = 0
    step: float = 1  # a scale is the block's factor times `step * its bits + start`
    start: float = 0
    float_scales: bool = False  # whether those bits are an exponent and three of a mantissa
    minimums: int = 0  # in a group, of as many bits; each is taken off, times the block's second factor
    offset: int = 0  # what each level has added to it, where no table gives the levels
    index_bits: int = 0  # of each index into a grid of levels
    shared_bits: int = 0  # on top of those, which a group's indices share
    sign_bits: int = 0  # for 8 weights: 8, or 7 if the last is their parity

    @property
    def indices(self) -> int:
        """In a group. Each stands for four weights or for eight."""
        return 4 * (self.words - bool(self.sign_bits)) if self.index_bits else 0

    @property
    def side_bits(self) -> int:
        """Of a group, beside its words."""
        high = self.indices * (self.index_bits - 8) + self.shared_bits
        return (self.scales + self.minimums) * self.scale_bits + high - 4 * (self.sign_bits == 7)


@dataclass(frozen=True)
class Grouped:
    """The traits of a format for AWQ, GPTQ and FP8 checkpoints. A weight is `(code - zero point) * scale`.

    A block has a scale, a byte for the zero point if its codes are unsigned, and the codes. Of each 32 nibbles, the
    first 16 are the low halves of 16 bytes.
    """

    codes: str  # uint4, int8, uint8, or fp8, which is E4M3 without its NaN
    scales: str  # f16, bf16 or f32

    @property
    def zero_points(self) -> bool:
        return self.codes.startswith("uint")

    @property
    def as_floats(self) -> bool:
        """Whether its weights do not fit the dot products of bytes."""
        return self.codes in ("uint8", "fp8")


@dataclass(frozen=True)
class Format:
    name: str
    block: int  # weights in a block, along the last axis
    size: int  # bytes in a block
    # How a block is cut up to interleave the rows of a panel: for each field, its bytes and its unit's. A unit of 0
    # is a word with a bit for each of 32 weights, which is packed with the bit of weight 4 j + b as bit j of byte b.
    fields: tuple[tuple[int, int], ...] = ()
    fallback: str = ""  # what `quant` uses for rows that this format's block does not divide
    octets: Octets | None = None  # if set, `fields` are those of the repacked block
    row_scale: bool = False  # whether each block ends with its row's f32 scale, which packing keeps once
    grouped: Grouped | None = None

    @property
    def quantised(self) -> bool:
        return self.block > 1

    @property
    def rounds_inputs(self) -> bool:
        """Whether its matmuls take inputs of 8 bits."""
        return self.quantised and not (self.grouped and self.grouped.as_floats)

    def nbytes(self, weights: int) -> int:
        return weights // self.block * self.size


def _octets(name: str, block: int, factors: int, traits: Octets, row_scale: bool = False) -> Format:
    """A block has some f16 `factors`, its groups' side bits, and their words."""
    fields = ((2 * factors, 2), (block // 32 * traits.side_bits // 8, 4), (block // 8 * traits.words, 4))
    size = sum(size for size, _ in fields) + 4 * row_scale
    return Format(name, block, size, fields, octets=traits, row_scale=row_scale)


def grouped_name(codes: str, block: int, scales: str) -> str:
    return f"{codes}_g{block}_{scales}"


def _grouped(block: int, traits: Grouped) -> Format:
    scale = {"f16": (2, 2), "bf16": (2, 1), "f32": (4, 4)}[traits.scales]
    codes = (block // 2 if traits.codes == "uint4" else block, 1 if traits.as_floats else 4)
    fields = (scale, (1, 1), codes) if traits.zero_points else (scale, codes)
    name = grouped_name(traits.codes, block, traits.scales)
    return Format(name, block, sum(size for size, _ in fields), fields, grouped=traits)


GROUP_SIZES = (128, 64, 32)
_NVFP4 = Octets(4, scales=2, scale_bits=8, step=2.0**116, float_scales=True)
_ODD_EIGHTHS: dict[str, Any] = {"step": 1 / 4, "start": 1 / 8}

FORMATS = {
    row.name: row
    for row in (
        # The fields of a float format cover two weights.
        Format("f32", 1, 4, ((8, 4),)),
        Format("f16", 1, 2, ((4, 2),)),
        Format("bf16", 1, 2, ((4, 4),)),
        Format("q8_0", 32, 34, ((2, 2), (32, 4))),
        Format("q4_0", 32, 18, ((2, 2), (16, 4))),
        Format("q4_1", 32, 20, ((4, 2), (16, 4))),
        Format("q5_0", 32, 22, ((2, 2), (4, 0), (16, 4))),
        Format("q5_1", 32, 24, ((4, 2), (4, 0), (16, 4))),
        Format("q4_k", 256, 144, ((4, 2), (12, 1), (128, 4)), "q5_0"),
        Format("q5_k", 256, 176, ((4, 2), (12, 1), (160, 4)), "q5_1"),
        Format("q6_k", 256, 210, ((192, 4), (16, 1), (2, 2)), "q8_0"),
        Format("iq4_nl", 32, 18, ((2, 2), (16, 4))),
        Format("mxfp4", 32, 17, ((1, 1), (16, 4))),
        _octets("iq4_xs", 256, 1, Octets(4, scales=1, scale_bits=6, start=-32)),
        _octets("q3_k", 256, 1, Octets(3, scales=2, scale_bits=6, start=-32, offset=4)),
        _octets("q2_k", 256, 2, Octets(2, scales=2, scale_bits=4, minimums=2)),
        _octets("iq3_s", 256, 1, Octets(3, scales=1, scale_bits=4, step=2, start=1, index_bits=9, sign_bits=8)),
        _octets("iq3_xxs", 256, 1, Octets(3, scales=1, scale_bits=4, step=0.5, start=0.25, index_bits=8, sign_bits=7)),
        _octets("iq2_s", 256, 1, Octets(2, scales=2, scale_bits=4, **_ODD_EIGHTHS, index_bits=10, sign_bits=8)),
        _octets("iq2_xs", 256, 1, Octets(2, scales=2, scale_bits=4, **_ODD_EIGHTHS, index_bits=9, sign_bits=7)),
        _octets("iq2_xxs", 256, 1, Octets(2, scales=1, scale_bits=4, **_ODD_EIGHTHS, index_bits=8, sign_bits=7)),
        _octets("iq1_m", 256, 1, Octets(1, scales=2, scale_bits=3, **_ODD_EIGHTHS, index_bits=12)),
        _octets("iq1_s", 256, 1, Octets(1, scales=1, scale_bits=3, **_ODD_EIGHTHS, index_bits=11, shared_bits=1)),
        _octets("tq2_0", 256, 1, Octets(2, offset=1)),
        _octets("tq1_0", 256, 1, Octets(1, index_bits=13)),
        _octets("q2_0", 64, 1, Octets(2, offset=1)),
        _octets("q1_0", 128, 1, Octets(1)),
        _octets("nvfp4", 64, 0, _NVFP4),
        _octets("scaled_nvfp4", 64, 0, _NVFP4, row_scale=True),
        *(
            _grouped(block, Grouped(codes, scales))
            for codes in ("uint4", "int8", "uint8", "fp8")
            for block in GROUP_SIZES
            for scales in ("f16", "bf16", "f32")
        ),
    )
}
QUANTS = tuple(name for name, row in FORMATS.items() if not (row.octets or row.grouped))  # what `quant` can make

KEY_BLOCK = 32  # positions in a page, and in a block of keys
CACHE_FORMATS = ("f32", "f16", "q8_0")
# How far the operands of a matmul or of attention may be rounded: as far as the weights or keys that they meet are
# stored (8 bits beside quantised weights, 16 beside 16-bit ones, not at all beside f32); to 16 bits; or not at all.
PRECISIONS = ("auto", "half", "full")
CACHE_BLOCK = FORMATS["q8_0"].block
F16_OVERFLOW = 65520  # the least value that rounds to infinity

PartNames = Mapping[str, tuple[str, str]]  # for each quantised cache, the names of its levels and of its scales


def check_f16_range(values: np.ndarray) -> None:
    """Refuses values that would overflow as f16, where the host writes them into a KV cache."""
    if np.abs(values).max(initial=0, where=np.isfinite(values)) >= F16_OVERFLOW:
        raise CacheOverflow(CacheOverflow.MESSAGE, CacheOverflow.HINT)
