"""What a prompt becomes: the calls that come before decoding, and the tokens that `decode` consumes."""

from __future__ import annotations

from collections.abc import Iterable
from collections.abc import Sequence as Listed
from typing import NamedTuple

from lanec.base.errors import Error

from ..state.sequence import Sequence
from ..text.answer import checked_prompt
from .text_lane import Calls, Picture, Prompt, TextLane

START_KEYS = ("decoder_start_token_id", "bos_token_id")


class PreparedPrompt(NamedTuple):
    tokens: list[int]
    calls: Calls = ()
    source_tokens: int = 0  # those that go to `encode`

    def run_calls(self, sequence: Sequence) -> None:
        for step, args in self.calls:
            sequence.call(step, *args)


def reads_source(lane: TextLane) -> bool:
    """Whether it has an `encode(tokens[T])` that leaves state for its `decode`."""
    if not {"encode", "decode"} <= set(lane.steps) or lane.backend.written["encode"] == "none":
        return False
    match lane.signature("encode").params:
        case [param]:
            return param.dtype == "i32" and len(param.shape) == 1 and not isinstance(param.shape[0], int)
    return False


def prepare_prompt(
    lane: TextLane,
    prompt: Prompt,
    raw: bool,
    images: Picture | Iterable[Picture] | None,
    begun: bool,
    after: Listed[int] = (),
) -> PreparedPrompt:
    """With `begun`, the caller has run `encode`, so the prompt's ids are for `decode`. They follow `after`."""
    if images is not None:
        return PreparedPrompt(*lane.encode_with_images(prompt, raw, images, after))
    if not reads_source(lane) or (begun and not isinstance(prompt, str)):
        return PreparedPrompt(lane.encode(prompt, raw, limit=lane.context - len(after), after=after))
    if begun:
        raise Error("this model reads a text prompt into a new sequence", "to continue one, give the decoder's ids")
    source = checked_prompt(lane.encode(prompt, raw, limit=lane.context), 0, lane.context)
    return PreparedPrompt([_start_token(lane)], (("encode", (source,)),), len(source))


def _start_token(lane: TextLane) -> int:
    for key in START_KEYS:
        if isinstance(token := lane.config.get(key), int):
            return token
    raise Error("the config does not say which token starts decoding", "set `decoder_start_token_id`")
