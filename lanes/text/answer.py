"""The tokens and text that follow a prompt, and when they end. No model runs here."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import numpy as np

from lanec.base.errors import Error

from .sampling import check_whole
from .stream import TextStream, stop_strings

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

Finish = Literal["stop", "length", "context"]
LARGEST_ID = 2**31 - 1


class Answer:
    """`tokens` holds the new ids, without the end token. `used` positions precede the prompt."""

    def __init__(
        self,
        prompt: Iterable[int],
        used: int,
        context: int,
        tokenizer: Tokenizer | None,
        max_tokens: int | None,
        stop: str | Iterable[str] | None = None,
        end_tokens: Iterable[int] = (),
        source_tokens: int = 0,
        min_tokens: int = 0,
    ) -> None:
        """If an encoder has read `source_tokens`, the text starts afresh in place of continuing the prompt's."""
        self.prompt = checked_prompt(prompt, used, context)
        self.prompt_tokens = source_tokens or len(self.prompt)
        if max_tokens is not None:
            check_whole("max_tokens", max_tokens)
        check_whole("min_tokens", min_tokens)
        if max_tokens is not None and min_tokens > max_tokens:
            raise Error(f"`min_tokens` is {min_tokens}, which is more than `max_tokens`", "lower it")
        self._least = min_tokens
        stops = stop_strings(stop)
        if stops and tokenizer is None:
            raise Error("stop strings need a tokenizer, and these weights have none", "leave `stop` out")
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.ends = set(end_tokens)
        room = context - used - len(self.prompt)
        self.left = room if max_tokens is None else min(room, max_tokens)  # the most tokens that may still come
        self._limit: Finish = "length" if self.left == max_tokens else "context"
        self._stream = TextStream(tokenizer, () if source_tokens else self.prompt, stops) if tokenizer else None

    @property
    def stop_string(self) -> str | None:
        """The one that ended it, if any."""
        return self._stream.found if self._stream else None

    def without_early_end(self, _: list[int], logits: np.ndarray) -> np.ndarray:
        """A logits processor, for `min_tokens`."""
        if len(self.tokens) < self._least:
            logits[[token for token in self.ends if 0 <= token < len(logits)]] = -np.inf
        return logits

    def add(self, token: int, last: bool = False) -> str:
        """Takes the next token, which is no end token, and gives the text that is now certain."""
        self.tokens.append(token)
        self.left -= 1
        piece = self._stream.push(token, len(self.tokens) > self._least) if self._stream else ""
        if last or (self._stream and self._stream.stopped):
            return piece + self.end("stop")
        return piece if self.left else piece + self.end()

    def end(self, finish: Finish | None = None) -> str:
        """Gives the text that was held back. With no reason given, the answer is at its limit."""
        piece = self._stream.flush() if self._stream and self.tokens else ""
        self.finish = "stop" if self._stream and self._stream.stopped else finish or self._limit
        return piece


def checked_prompt(prompt: Iterable[int], used: int, context: int) -> list[int]:
    if isinstance(prompt, str | bytes) or not isinstance(prompt, Iterable) or getattr(prompt, "ndim", 1) != 1:
        raise Error(f"the prompt must be a flat list of token ids, and this {type(prompt).__name__} is not")
    ids = list(prompt)
    if not ids:
        raise Error("the prompt is empty", "give at least one token to continue from")
    if used + len(ids) > context:
        after = f" after the {used} already in the sequence" if used else ""
        raise Error(
            f"the prompt has {len(ids)} tokens{after}, but the context holds {context}",
            "shorten the prompt, or raise `context`",
        )
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token <= LARGEST_ID:
            raise Error(f"the prompt holds {token!r}, which is not a token id", "ids are whole numbers, from 0")
    return [int(token) for token in ids]
