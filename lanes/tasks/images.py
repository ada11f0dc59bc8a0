"""Images in a prompt, for a program with `see(cells[T, side, side, 3]: f32, width)`. Each cell is one token."""

from __future__ import annotations

import io
import math
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error
from lanec.base.extras import install_hint
from lanec.lang.sources import BUNDLED

from ..text.answer import checked_prompt

if TYPE_CHECKING:
    from PIL.Image import Image

    from ..lane import Lane, Prompt

Picture: TypeAlias = "str | os.PathLike[str] | bytes | np.ndarray | Image"
MOST_TOKENS = 16384  # of one prompt's images, unless the config has `max_image_tokens`
MOST_ASPECT = 200
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


def vision_program(program: Path) -> Path:
    """The bundled `NAME_vision.step` in place of the bundled `NAME.step`, if there is one."""
    other = program.with_stem(f"{program.stem}_vision")
    return other if program.parent == BUNDLED and other.exists() else program


def with_images(
    lane: Lane, prompt: Prompt, raw: bool, images: Picture | Iterable[Picture], after: Sequence[int] = ()
) -> tuple[list[int], tuple[tuple[str, tuple[Any, ...]], ...]]:
    """The prompt's ids, with each image's token repeated for its cells, and the calls that queue those."""
    single = isinstance(images, str | bytes | np.ndarray) or not isinstance(images, Iterable)
    pictures: list[Any] = [images] if single else list(images)  # type: ignore[arg-type]
    if not pictures:
        return lane.encode(prompt, raw, limit=lane.context, after=after), ()
    side, marker = _cell_side(lane), whole("image_token_id", lane.config.get("image_token_id"), 0, 2**31 - 1)
    ids = _marked(lane, prompt, raw, len(pictures), marker, after)
    most = whole("max_image_tokens", lane.config.get("max_image_tokens") or MOST_TOKENS, 1, 2**31 - 1)
    most, grids = min(most, lane.context), list[np.ndarray]()
    for picture in pictures:
        grids.append(cells_of(read_image(picture), side, lane.config.get("preprocessor") or {}))
        if (total := sum(grid.shape[0] * grid.shape[1] for grid in grids)) > most:
            hint = "shrink them, or lower `preprocessor.max_pixels`; or raise `context` and `max_image_tokens`"
            raise Error(f"the images take {total:,} tokens, but there is room for {most:,}", hint)
    counts = np.ones(len(ids), np.int64)
    counts[np.equal(ids, marker)] = [grid.shape[0] * grid.shape[1] for grid in grids]
    calls = tuple(("see", (grid.reshape(-1, side, side, 3), grid.shape[1])) for grid in grids)
    return np.repeat(ids, counts).tolist(), calls


def read_image(picture: Picture) -> Image:
    """As RGB, upright, and over white where it is transparent."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise Error("images need pillow", install_hint("image")) from None
    name = f"`{os.fspath(picture)}`" if isinstance(picture, str | os.PathLike) else "an image"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = ImageOps.exif_transpose(_opened(picture))
        if image.mode.startswith("I;16"):  # pillow's own conversion would clip it
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except Error:
        raise
    except UnidentifiedImageError:
        raise Error(f"cannot read {name}: its format is unknown", f"give one of {', '.join(FORMATS)}") from None
    except Exception as fault:  # each of pillow's decoders has its own
        if cause := getattr(fault, "strerror", None):
            raise Error(f"cannot read {name}: {cause}", "check the path and its permissions") from None
        raise Error(f"cannot read {name}: {fault}", "check the file, or save it again as PNG or JPEG") from None


def _opened(picture: Picture) -> Image:
    from PIL import Image

    if isinstance(picture, Image.Image):
        return picture
    if isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.ndim in (2, 3):
        return Image.fromarray(picture)
    if not isinstance(picture, str | os.PathLike | bytes):
        hint = "give a path, a file's bytes, a pillow image, or a uint8 array of [height, width, 3]"
        raise Error(f"an image cannot be this {type(picture).__name__}", hint)
    with io.BytesIO(picture) if isinstance(picture, bytes) else open(os.path.expanduser(picture), "rb") as file:
        image = Image.open(file, formats=FORMATS)
        image.load()
        return image


def cells_of(image: Image, side: int, settings: Mapping[str, Any]) -> np.ndarray:
    """[lines, width, side, side, 3]: the image, resized to whole cells within the preprocessor's limits on its area."""
    if not min(image.size) or max(image.size) > MOST_ASPECT * min(image.size):
        raise Error(f"an image of {image.width} × {image.height} is too thin", f"crop it to {MOST_ASPECT}:1 or less")
    size = settings.get("size") or {}
    if not isinstance(size, Mapping):
        raise Error(f"the preprocessor's `size` is {size!r}", "it must give `shortest_edge` and `longest_edge`")
    least = whole("min_pixels", settings.get("min_pixels") or size.get("shortest_edge") or 1, 1, 2**31)
    most = whole("max_pixels", settings.get("max_pixels") or size.get("longest_edge") or 2**24, 1, 2**31)
    area, counts = image.width * image.height, [round(pixels / side) for pixels in image.size]
    if math.prod(counts) * side**2 > most:
        counts = [max(1, math.floor(pixels / math.sqrt(area / most) / side)) for pixels in image.size]
    elif math.prod(counts) * side**2 < least:
        counts = [math.ceil(pixels * math.sqrt(least / area) / side) for pixels in image.size]
    width, lines = counts
    resample = whole("resample", settings.get("resample", 3), 0, 5)  # pillow's numbers; 3 is bicubic
    pixels = np.asarray(image.resize((width * side, lines * side), resample))
    return pixels.reshape(lines, side, width, side, 3).swapaxes(1, 2)


def _cell_side(lane: Lane) -> int:
    if "see" not in lane.steps:
        other = vision_program(lane.model.program)
        hint = f"compile the program `{other.stem}`" if other != lane.model.program else "use a vision-language model"
        raise Error(f"`{lane.model.program.name}` has no step `see`, so it cannot read images", hint)
    match [param.shape for param in lane.signature("see").params]:
        case [(_, int(side), other_side, 3), ()] if side == other_side:
            return side
    raise Error("`see` has other parameters than images need", "declare `see(cells[T, side, side, 3]: f32, width)`")


def _marked(lane: Lane, prompt: Prompt, raw: bool, count: int, marker: int, after: Sequence[int]) -> list[int]:
    """Ids with one marker for each image. Those of a prompt that has none come first."""
    if isinstance(prompt, str) and not raw and lane.tokenizer.has_template:
        prompt = [{"role": "user", "content": [*[{"type": "image"}] * count, {"type": "text", "text": prompt}]}]
    given: Any = list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes) else prompt
    templated = isinstance(given, list) and any(isinstance(item, Mapping) for item in given)
    ids = lane.encode(given, raw, limit=lane.context, after=after)
    if marker not in ids and not templated:
        frame = (lane.config.get("vision_start_token_id"), marker, lane.config.get("vision_end_token_id"))
        ids = [token for token in frame if token is not None] * count + ids
    if ids.count(marker) != count:
        hint = 'give one for each: a part {"type": "image"} in a message, or the image token in raw text or ids'
        raise Error(f"the prompt has {ids.count(marker)} place(s) for {count} image(s)", hint)
    return checked_prompt(ids, 0, lane.context)
