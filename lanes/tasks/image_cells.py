"""The bundled image schemes: an image is resized by a rule, and cut into square cells of one token each.

programs/images.json names each scheme's rule and its sizes. A rule gives the width and the height, in cells.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error

if TYPE_CHECKING:
    from PIL.Image import Image

    from lanec.ir.plan import Signature

Size = tuple[int, int]  # an image's width and height, in pixels
MOST_ASPECT = 200
MOST_PIXELS = 1 << 28  # after resizing


def within_area(size: Size, side: int, least: int, most: int) -> list[int]:
    """The nearest whole cells, unless their pixels would number below `least` or above `most`."""
    area, counts = math.prod(size), [round(pixels / side) for pixels in size]
    if math.prod(counts) * side**2 > most:
        return [max(1, math.floor(pixels / math.sqrt(area / most) / side)) for pixels in size]
    if math.prod(counts) * side**2 < least:
        return [math.ceil(pixels * math.sqrt(least / area) / side) for pixels in size]
    return counts


def filling_tokens(size: Size, side: int, most: int) -> list[int]:
    """As large as `most` cells allow. An image that would be less than a cell across is one line or column."""
    growth = math.sqrt(most * side**2 / math.prod(size))
    counts = [math.floor(growth * pixels / side) for pixels in size]
    return counts if all(counts) else [min(max(1, pixels // min(size)), most) for pixels in size]


def within_edges(size: Size, side: int, width: int, height: int) -> list[int]:
    """Shrunk if it exceeds that width or height, and then stretched to whole cells."""
    excess = max(size[0] / width, size[1] / height, 1)
    return [max(1, math.ceil(math.floor(pixels / excess) / side)) for pixels in size]


def fixed(size: Size, side: int, width: int, height: int) -> list[int]:
    if width % side or height % side:
        message = f"images are to be {width} × {height}, which is not whole cells of {side} pixels"
        raise Error(message, "check that the preprocessor's config is this checkpoint's")
    return [width // side, height // side]


RULES: dict[str, Callable[..., list[int]]] = {
    "area": within_area,
    "tokens": filling_tokens,
    "edges": within_edges,
    "fixed": fixed,
}


def setting(
    config: Mapping[str, Any], choices: Sequence[str | int | None], unset: Sequence[Any] = (None,)
) -> tuple[str, Any]:
    """The first of these dotted keys that the config has, and its value. A number among them is the default."""
    for choice in choices:
        if not isinstance(choice, str):
            return str(choices[0]), choice
        value: Any = config
        owner = ""
        for key in choice.split("."):
            if not isinstance(value, Mapping):
                raise Error(f"the config's `{owner}` is {value!r:.100}", f"it must have keys, such as `{key}`")
            if (value := value.get(key)) in unset:
                break
            owner = key
        else:
            return choice, value
    return str(choices[0]), None


class Cells:
    def __init__(self, rules: Mapping[str, Any], config: Mapping[str, Any], see: Signature) -> None:
        match [param.shape for param in see.params]:
            case [(_, int(side), other_side, 3), ()] if side == other_side:
                self._side = side
            case _:
                hint = "declare `see(cells[T, side, side, 3]: f32, width)`"
                raise Error("`see` has other parameters than images need", hint)
        for key in rules.get("unsupported", ()):
            if setting(config, [key])[1]:
                raise Error(f"the config has `{key}`, which is not implemented", f"set `{key}=false`")
        self._rule = RULES[rules["resize"]]
        self._sizes = {
            name: whole(*setting(config, keys, (None, 0)), 1, 2**31) for name, keys in rules["sizes"].items()
        }
        self._resample = whole(*setting(config, ["preprocessor.resample", rules["resample"]]), 0, 5)  # as in pillow
        self._resizes = setting(config, ["preprocessor.do_resize", True])[1]
        self.size_key: str = next(iter(rules["sizes"].values()))[0]
        start, end = (setting(config, keys)[1] for keys in rules.get("delimiters", [[None], [None]]))
        self.delimiters: tuple[int | None, int | None] = start, end

    def prepare(self, image: Image) -> tuple[tuple[int, int], tuple[Any, ...]]:
        side, (width, height) = self._side, self._grid(image)
        if width * height * side**2 > MOST_PIXELS:
            raise Error(
                f"an image would be resized to {width * side:,} × {height * side:,}", "check the preprocessor's config"
            )
        pixels = np.asarray(image.resize((width * side, height * side), self._resample))
        cells = pixels.reshape(height, side, width, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
        return (height, width), (cells, width)

    def _grid(self, image: Image) -> list[int]:
        if not min(image.size) or max(image.size) > MOST_ASPECT * min(image.size):
            hint = f"crop it to {MOST_ASPECT}:1 or less"
            raise Error(f"an image of {image.width} × {image.height} is too thin", hint)
        if self._resizes:
            return self._rule(image.size, self._side, **self._sizes)
        if any(pixels % self._side for pixels in image.size):
            message = f"an image of {image.width} × {image.height} is not whole cells of {self._side} pixels"
            raise Error(message, "resize it, or set `preprocessor.do_resize=true`")
        return [pixels // self._side for pixels in image.size]
