"""What a prompt becomes: the calls that come before decoding, and the tokens that `decode` consumes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Listed
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from lanec.base.errors import Error
from lanec.weights.adapters import Adapter

from ..state.arguments import as_arguments
from ..state.executor import Executor
from ..state.sequence import Sequence
from ..text.answer import checked_prompt
from .text_lane import Calls, Picture, Prompt, TextLane

if TYPE_CHECKING:
    from ..text.turn import Turn

START_KEYS = ("decoder_start_token_id", "bos_token_id")


class PreparedPrompt(NamedTuple):
    tokens: list[int]
    calls: Calls = ()
    source_tokens: int = 0  # those that go to `encode`


@dataclass
class Start:
    """What comes before a prompt. `borrowed` is a sequence of the caller's, in place of a new one."""

    adapter: Adapter | None = None
    calls: Calls = ()
    salt: str | None = None
    borrowed: Sequence | None = None
    before: Sequence | None = None  # a fork of it from before the calls, which no rollback undoes
    new_turn: bool = False  # the prompt ends with a user's message

    @property
    def has_work(self) -> bool:
        return bool(self.adapter or self.calls)

    @cached_property
    def key(self) -> bytes:
        """Requests with equal keys have equal state here, and may share it."""
        digest = hashlib.sha256(json.dumps([self.salt, self.adapter and self.adapter.digest.hex()]).encode())
        for step, args in self.calls:
            digest.update(json.dumps([step, [(arg.dtype.name, arg.shape) for arg in args]]).encode())
            for arg in args:
                digest.update(arg)
        return digest.digest()

    def sequence(self, lane: Executor) -> Sequence:
        """If it raises, a borrowed sequence is as it was."""
        if self.borrowed and not self.has_work:
            return self.borrowed
        sequence = self.borrowed.fork() if self.borrowed else Sequence(lane)
        if self.adapter:
            sequence.adapt(self.adapter)
        for step, args in self.calls:
            sequence.call(step, *args)
        if self.borrowed:
            self.borrowed.swap(sequence)
            self.before = sequence
        return self.borrowed or sequence


def checked_calls(lane: Executor, calls: Iterable[Any]) -> Calls:
    """The arguments are copied, since they are used later."""
    checked = []
    for call in calls if isinstance(calls, Iterable) else [calls]:
        if not isinstance(call, tuple | list) or len(call) != 2 or not isinstance(call[1], tuple | list):
            raise Error("each of `calls` must be a step's name and its arguments", 'such as ("encode", (tokens,))')
        step, params = call[0], lane.signature(call[0]).params
        if step in ("decode", "prefill"):
            raise Error(f"`calls` cannot hold `{step}`", "put its tokens in the prompt")
        checked.append((step, as_arguments(step, params, call[1])))
    return tuple(checked)


def reads_source(lane: TextLane) -> bool:
    """Whether the program has an `encode(tokens[T])` that leaves state for its `decode`."""
    if not {"encode", "decode"} <= set(lane.steps) or lane.written["encode"] == "none":
        return False
    match lane.signature("encode").params:
        case [param]:
            return param.dtype == "i32" and len(param.shape) == 1 and not isinstance(param.shape[0], int)
    return False


def is_chat(lane: TextLane, prompt: Prompt, raw: bool) -> bool:
    """Whether the prompt goes through the chat template, to a model that continues it."""
    if isinstance(prompt, str):
        return not raw and lane.tokenizer.has_template and not reads_source(lane)
    return isinstance(prompt, Listed) and bool(prompt) and isinstance(prompt[0], Mapping) and not reads_source(lane)


def ends_with_user(chat: Any) -> bool:
    return isinstance(chat, str) or chat[-1]["role"] == "user"


def prepare_prompt(
    lane: TextLane,
    prompt: Prompt,
    raw: bool,
    images: Picture | Iterable[Picture] | None,
    begun: bool,
    after: Listed[int] = (),
    turn: Turn | None = None,
) -> PreparedPrompt:
    """With `begun`, the caller has run `encode`, so the prompt's ids are for `decode`. They follow `after`."""

    def chat(given: Any) -> list[int]:
        assert turn is not None
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
        return turn.prompt(messages, lane.context - len(after), after, parts=images is not None or not turn.has_tools)

    if images is not None:
        return PreparedPrompt(*lane.encode_with_images(prompt, raw, images, after, chat if turn else None))
    if turn:
        return PreparedPrompt(chat(prompt))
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
