"""NVFP4's second scale, which a file keeps as a tensor of its own."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lanec.ir.formats import FORMATS

from .source import Stored


def scaled_blocks(rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """uint8[..., row bytes] in `nvfp4` to `scaled_nvfp4`. The scales broadcast against the rows' leading axes."""
    blocks = rows.reshape(*rows.shape[:-1], -1, FORMATS["nvfp4"].size)
    last = np.broadcast_to(np.array(scales, np.float32)[..., None, None].view(np.uint8), (*blocks.shape[:-1], 4))
    return np.concatenate([blocks, last], axis=-1).reshape(*rows.shape[:-1], -1)


def with_scales(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """A GGUF's tensors, with each NVFP4 matrix or stack times its module's `scale`, which then reads as ones."""
    found = dict(tensors)
    for name, weight in tensors.items():
        scale = tensors.get(name.removesuffix(".weight") + ".scale")
        if weight.format == "nvfp4" and len(weight.shape) in (2, 3) and scale:
            if scale.format != "f32" or scale.shape != (weight.shape[:-2] or (1,)):
                raise scale.file.damaged(f"`{scale.key}` is not one f32 for each matrix of `{name}`")
            found |= {name: _Scaled(weight, scale), scale.key: _Applied(scale)}
    return found


class _Scaled(Stored):
    def __init__(self, weight: Stored, scale: Stored) -> None:
        super().__init__(weight.key, weight.shape, weight.kind, weight.file, weight.offset)
        self.weight, self.scale = weight, scale
        self.format, self.stored = "scaled_nvfp4", weight.stored | scale.stored

    def _read(self, start: int, stop: int) -> np.ndarray:
        scales = self.scale.values(start, stop)[:, None] if len(self.shape) == 3 else self.scale.values()
        return scaled_blocks(self.weight.blocks(start, stop), scales)


class _Applied(Stored):
    def __init__(self, scale: Stored) -> None:
        super().__init__(scale.key, scale.shape, scale.kind, scale.file, scale.offset)

    def _read(self, start: int, stop: int) -> np.ndarray:
        return np.ones(self.shape, np.float32).view(np.uint8)
