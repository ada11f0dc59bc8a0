"""The traits of each weight format. Blocks are laid out as in GGUF files."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    block: int  # weights in a block, along the last axis
    size: int  # bytes in a block

    @property
    def quantised(self) -> bool:
        return self.block > 1

    def nbytes(self, weights: int) -> int:
        return weights // self.block * self.size


FORMATS = {
    row.name: row
    for row in (
        Format("f32", 1, 4),
        Format("f16", 1, 2),
        Format("bf16", 1, 2),
        Format("q8_0", 32, 34),
        Format("q4_0", 32, 18),
        Format("q4_1", 32, 20),
        Format("q5_0", 32, 22),
        Format("q5_1", 32, 24),
        Format("q4_k", 256, 144),
        Format("q5_k", 256, 176),
        Format("q6_k", 256, 210),
        Format("iq4_nl", 32, 18),
        Format("mxfp4", 32, 17),
    )
}

CACHE_FORMATS = ("f32", "f16", "q8_0")
