"""The values of blocks, from uint8[blocks, block bytes]. The gguf package knows most types."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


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


DECODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "q1_0": lambda blocks: _listed(blocks, [-1, 1]),
    "q2_0": lambda blocks: _listed(blocks, [-1, 0, 1, 2]),
    "scaled_nvfp4": _scaled_nvfp4,
}
