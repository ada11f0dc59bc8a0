"""The image scheme `qwen2_vl`: an image keeps its aspect ratio, and is cut into square cells of one token each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error

if TYPE_CHECKING:
    from PIL.Image import Image

    from lanec.ir.plan import Signature

MOST_ASPECT = 200


class Qwen2VlImages:
    size_key = "preprocessor.max_pixels"

    def __init__(self, config: Mapping[str, Any], see: Signature) -> None:
        match [param.shape for param in see.params]:
            case [(_, int(side), other_side, 3), ()] if side == other_side:
                self._side, self._settings = side, config.get("preprocessor") or {}
            case _:
                hint = "declare `see(cells[T, side, side, 3]: f32, width)`"
                raise Error("`see` has other parameters than images need", hint)
        self.delimiters = config.get("vision_start_token_id"), config.get("vision_end_token_id")

    def prepare(self, image: Image) -> tuple[int, tuple[Any, ...]]:
        side, (width, height) = self._side, self._grid(image)
        resample = whole("resample", self._settings.get("resample", 3), 0, 5)  # pillow's numbers; 3 is bicubic
        pixels = np.asarray(image.resize((width * side, height * side), resample))
        cells = pixels.reshape(height, side, width, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
        return len(cells), (cells, width)

    def _grid(self, image: Image) -> list[int]:
        """The width and height in cells, within the preprocessor's limits on area: transformers' `smart_resize`."""
        if not min(image.size) or max(image.size) > MOST_ASPECT * min(image.size):
            hint = f"crop it to {MOST_ASPECT}:1 or less"
            raise Error(f"an image of {image.width} × {image.height} is too thin", hint)
        side, settings = self._side, self._settings
        size = settings.get("size") or {}
        if not isinstance(size, Mapping):
            raise Error(f"the preprocessor's `size` is {size!r}", "it must give `shortest_edge` and `longest_edge`")
        least = whole("min_pixels", settings.get("min_pixels") or size.get("shortest_edge") or 1, 1, 2**31)
        most = whole("max_pixels", settings.get("max_pixels") or size.get("longest_edge") or 2**24, 1, 2**31)
        area, counts = image.width * image.height, [round(pixels / side) for pixels in image.size]
        if math.prod(counts) * side**2 > most:
            return [max(1, math.floor(pixels / math.sqrt(area / most) / side)) for pixels in image.size]
        if math.prod(counts) * side**2 < least:
            return [math.ceil(pixels * math.sqrt(least / area) / side) for pixels in image.size]
        return counts
