"""Carries the places of images through the code that joins a chat's texts, and gives them to the chat template."""

from __future__ import annotations

import secrets
from typing import TYPE_CHECKING

from lanec.base.json_values import Json

from .probes import attempt, once_for_each

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

IMAGE_MARK = f"\ue000{secrets.token_hex(16)}\ue000"  # stands for an image in a message's text; no user's text holds it


def with_image_parts(turn: Json) -> Json:
    """A user's message with a part for each mark. Many templates look for images in no other role's."""
    if turn["role"] != "user" or not isinstance(turn["content"], str) or IMAGE_MARK not in turn["content"]:
        return turn
    parts: list[Json] = []
    for text in turn["content"].split(IMAGE_MARK):
        parts += [*[{"type": "text", "text": text}] * bool(text), {"type": "image"}]
    return turn | {"content": parts[:-1]}


def with_image_places(tokenizer: Tokenizer, prompt: str) -> str:
    """The marks that are left, as in a tool's result, become what the template writes for a user's image."""
    return prompt.replace(IMAGE_MARK, _place(tokenizer)) if IMAGE_MARK in prompt else prompt


@once_for_each
def _place(tokenizer: Tokenizer) -> str:
    message = with_image_parts({"role": "user", "content": f"probe_before{IMAGE_MARK}probe_after"})
    return attempt(tokenizer, [message]).partition("probe_before")[2].partition("probe_after")[0]
