"""The values of blocks, from uint8[blocks, block bytes]. The gguf package knows most types."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from lanec.ir.formats import FORMATS, Format

# The value of each E4M3 byte: its bits make an f16 that is 256 times smaller.
FP8 = (np.arange(256, dtype=np.uint8).view(np.int8).astype(np.int16) << 7 & ~0x4000).view(np.float16) * np.float32(256)


def by_package(blocks: np.ndarray, name: str) -> np.ndarray:
    import gguf

    # One long row: the package loops over rows in Python.
    return gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[name.upper()])


def _listed(blocks: np.ndarray, levels: list[int]) -> np.ndarray:
    """An f16 scale, and then codes from the lowest bits up."""
    bits = len(levels).bit_length() - 1
    codes = blocks[:, 2:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & len(levels) - 1
    return np.array(levels, np.float32)[codes.reshape(len(blocks), -1)] * blocks[:, :2].copy().view(np.float16)


def _scaled_nvfp4(blocks: np.ndarray) -> np.ndarray:
    return by_package(blocks[:, :-4], "nvfp4").reshape(len(blocks), -1) * blocks[:, -4:].copy().view(np.float32)


def floats_of(data: np.ndarray, format: str) -> np.ndarray:
    """The bytes of f16, bf16 or f32 values, as f32."""
    if format == "bf16":
        return np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return data.view(np.float32) if format == "f32" else data.view(np.float16).astype(np.float32)


def _grouped(blocks: np.ndarray, format: Format) -> np.ndarray:
    assert format.grouped is not None
    (scale_bytes, _), *_, (code_bytes, _) = format.fields
    codes, kind = blocks[:, -code_bytes:], format.grouped.codes
    if kind == "uint4":
        sixteens = codes.reshape(len(blocks), -1, 16)
        codes = np.concatenate([sixteens & 15, sixteens >> 4], axis=-1).reshape(len(blocks), -1)
    levels = FP8[codes] if kind == "fp8" else (codes.view(np.int8) if kind == "int8" else codes).astype(np.float32)
    if format.grouped.zero_points:
        levels -= blocks[:, scale_bytes, None]
    return levels * floats_of(blocks[:, :scale_bytes].copy(), format.grouped.scales)


DECODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "q1_0": lambda blocks: _listed(blocks, [-1, 1]),
    "q2_0": lambda blocks: _listed(blocks, [-1, 0, 1, 2]),
    "scaled_nvfp4": _scaled_nvfp4,
    **{name: partial(_grouped, format=format) for name, format in FORMATS.items() if format.grouped},
}
