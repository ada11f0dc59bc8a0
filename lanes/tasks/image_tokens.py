"""The tokens that stand for an image in a prompt, by its scheme's entry in programs/images.json."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from lanec.base.checks import whole

from ..engine.text_lane import TextLane
from .image_cells import setting

Extent = int | tuple[int, int]  # an image's tokens: their number, or its lines and the tokens in each


class TokenLayout:
    """A prompt has one token in an image's `place`. That becomes `start`, lines of `image` tokens, and `end`."""

    def __init__(self, rules: Mapping[str, Any], lane: TextLane) -> None:
        self._tokenizer, self._padding = lane.optional_tokenizer, rules.get("padding", "")
        known = {**lane.config, **(self._tokenizer.markers if self._tokenizer else {})}
        roles = {"image": ["image_token_id"]} | rules.get("tokens", {})
        self._ids = {role: [whole(*setting(known, keys), 0, 2**31 - 1)] for role, keys in roles.items()}
        (self.image,) = self._ids["image"]
        (self.place,) = self._ids.get("place", [self.image])

    def filled(self, ids: Sequence[int], extents: Sequence[Extent]) -> list[int]:
        """The prompt, with each place given to the next image."""
        places = [index for index, token in enumerate(ids) if token == self.place]
        filled: list[int] = []
        for number, (start, end) in enumerate(zip([-1, *places], [*places, len(ids)], strict=True)):
            before_image = number < len(places)
            filled += self._padded(list(ids[start + 1 : end]), after_image=number > 0, before_image=before_image)
            filled += self._image(extents[number]) if before_image else []
        return filled

    def _image(self, extent: Extent) -> list[int]:
        lines, width = extent if isinstance(extent, tuple) else (1, extent)
        start, line_break, end = (self._ids.get(role, []) for role in ("start", "line_break", "end"))
        line = [self.image] * width
        return start + (line + line_break) * (lines - 1) + line + end

    def _padded(self, ids: list[int], after_image: bool, before_image: bool) -> list[int]:
        """Text with the padding that goes around an image. Where the text has more of it, the two are read as one."""
        tokenizer, padding = self._tokenizer, self._padding
        if not padding or tokenizer is None:
            return ids

        def is_blank(token: int) -> bool:
            text = tokenizer.token_bytes(token, None)
            return bool(text) and not text.strip(padding.encode())

        if after_image:
            count = len([*takewhile(is_blank, ids)])
            ids = tokenizer.encode(padding + tokenizer.decode(ids[:count]), special=False) + ids[count:]
        if before_image:
            kept = len(ids) - len([*takewhile(is_blank, reversed(ids))])
            ids = ids[:kept] + tokenizer.encode(tokenizer.decode(ids[kept:]) + padding, special=False)
        return ids
