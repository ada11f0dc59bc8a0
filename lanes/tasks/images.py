"""Images in a prompt, for a program with a step `see`. Its image scheme turns each into that step's arguments."""

from __future__ import annotations

import io
import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error
from lanec.base.extras import imported
from lanec.lang.sources import BUNDLED, ProgramSource
from lanec.weights.text_files import bundled

from ..engine.text_lane import Calls, ChatEncoder, Picture, Pictures, Prompt, TextLane
from ..text.answer import checked_prompt
from .image_cells import Cells
from .image_tokens import Extent, TokenLayout
from .schemes import chosen_scheme

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_TOKENS = 16384  # of one prompt's images, unless the config has `max_image_tokens`
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")


class ImageScheme(Protocol):
    """One family's image preprocessing. It is made from the config and the signature of `see`."""

    size_key: str  # the config key by which a user makes images take fewer tokens
    delimiters: tuple[int | None, int | None]  # the tokens around an image that no chat template places

    def prepare(self, image: Image) -> tuple[Extent, tuple[Any, ...]]:
        """The tokens that an RGB image takes, and the arguments of `see`."""


SCHEMES: dict[str, Callable[..., ImageScheme]] = {
    name: partial(Cells, rules) for name, rules in bundled("images.json").items()
}


def vision_program(program: ProgramSource) -> ProgramSource:
    """The bundled `NAME_vision.step` in place of the bundled `NAME.step`, if there is one."""
    if not isinstance(program, Path) or program.parent != BUNDLED:
        return program
    return other if (other := program.with_stem(f"{program.stem}_vision")).exists() else program


def with_images(
    lane: TextLane, prompt: Prompt, raw: bool, images: Pictures, after: Sequence[int], chat: ChatEncoder | None
) -> tuple[list[int], Calls]:
    """The prompt's ids, with the image token repeated for each image's embeddings, and the calls that queue those."""
    single = isinstance(images, str | bytes | np.ndarray) or not isinstance(images, Iterable)
    pictures: list[Any] = [images] if single else list(images)  # type: ignore[arg-type]
    encode: Callable[[Any], list[int]] = chat or partial(lane.encode, raw=raw, limit=lane.context, after=after)
    if not pictures:
        return encode(prompt), ()
    scheme = _scheme(lane)
    name = str(lane.backend.variables.get("image_scheme", next(iter(SCHEMES))))
    layout = TokenLayout(bundled("images.json").get(name, {}), lane)
    ids = _marked(lane, prompt, raw, len(pictures), layout.place, scheme, encode)
    most = whole("max_image_tokens", lane.config.get("max_image_tokens") or MOST_TOKENS, 1, 2**31 - 1)
    most, total, extents, calls = min(most, lane.context), 0, [], []
    for picture in pictures:
        extent, args = scheme.prepare(read_image(picture))
        total += math.prod(extent) if isinstance(extent, tuple) else extent
        extents.append(extent)
        calls.append(("see", args))
        if total > most:
            hint = f"shrink them, or lower `{scheme.size_key}`; or raise `context` and `max_image_tokens`"
            raise Error(f"the images take {total:,} tokens, but there is room for {most:,}", hint)
    return layout.filled(ids, extents), tuple(calls)


def read_image(picture: Picture) -> Image:
    """The image as RGB, upright, and over white where it is transparent."""
    imported("PIL.Image", "image", "reading an image")
    from PIL import Image, ImageOps, UnidentifiedImageError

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


def _scheme(lane: TextLane) -> ImageScheme:
    if "see" not in lane.steps:
        other = vision_program(lane.model.program).name
        has_other = other != lane.model.program.name
        hint = f"compile the program `{Path(other).stem}`" if has_other else "use a vision-language model"
        raise Error(f"`{lane.model.program.name}` has no step `see`, so it cannot read images", hint)
    return chosen_scheme(lane, "image_scheme", SCHEMES)(lane.config, lane.signature("see"))


def _marked(
    lane: TextLane, prompt: Prompt, raw: bool, count: int, marker: int, scheme: ImageScheme, encode: ChatEncoder
) -> list[int]:
    """Ids with one marker for each image. A raw prompt that has no markers gets them after its start token."""
    if isinstance(prompt, str) and not raw and lane.tokenizer.has_template:
        prompt = [{"role": "user", "content": [*[{"type": "image"}] * count, {"type": "text", "text": prompt}]}]
    given: Any = list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes) else prompt
    templated = isinstance(given, list) and any(isinstance(item, Mapping) for item in given)
    ids = encode(given)
    if marker not in ids and not templated:
        start, end = scheme.delimiters
        tokenizer = lane.optional_tokenizer
        first = int(tokenizer is not None and ids[:1] == [tokenizer.start_token])
        ids = [*ids[:first], *[token for token in (start, marker, end) if token is not None] * count, *ids[first:]]
    if ids.count(marker) != count:
        hint = 'give one for each: a part {"type": "image"} in a message, or the image token in raw text or ids'
        raise Error(f"the prompt has {ids.count(marker)} place(s) for {count} image(s)", hint)
    return checked_prompt(ids, 0, lane.context)
