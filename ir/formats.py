"""The formats of weights and of KV caches. Blocks are laid out as in GGUF files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lanec.base.errors import CacheOverflow


@dataclass(frozen=True)
class Format:
    name: str
    block: int  # weights in a block, along the last axis
    size: int  # bytes in a block
    # How a block is cut up to interleave the rows of a panel: for each field, its bytes and its unit's. A unit of 0
    # is a word with a bit for each of 32 weights, which is packed with the bit of weight 4 j + b as bit j of byte b.
    fields: tuple[tuple[int, int], ...] = ()
    fallback: str = ""  # what `quant` uses for rows that this format's block does not divide

    @property
    def quantised(self) -> bool:
        return self.block > 1

    def nbytes(self, weights: int) -> int:
        return weights // self.block * self.size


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
    )
}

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
