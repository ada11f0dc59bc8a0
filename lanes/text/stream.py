"""Decodes tokens to text as they come, and ends the text at a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from lanec.base.errors import Error

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

LONGEST_CHARACTER = 4  # bytes of UTF-8, and so tokens


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise Error(f"`stop` is {stop!r}", "it must be a string or a list of strings, none of them empty")
    return stops


class TextStream:
    """The text that follows a prompt. A piece holds only whole characters, and nothing of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self.found: str | None = None  # the stop string that ended it
        self._tokenizer = tokenizer
        self._stops = stops
        self._held = ""  # text that may yet become a stop string
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._previous: int | None = None
        for token in prompt[-LONGEST_CHARACTER:]:  # it decides a leading space, and may end inside a character
            self._characters(token)

    def push(self, token: int, may_stop: bool = True) -> str:
        """The text that `token` makes certain, which may be none. Stop strings count from the first that `may_stop`."""
        characters = self._characters(token)
        return self._release(characters) if self._stops and may_stop else characters

    def flush(self) -> str:
        """What was held back, now that no token follows."""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _characters(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token, self._previous)
        self._previous = token
        return self._utf8.decode(data)

    def _release(self, characters: str) -> str:
        if self.stopped:
            return ""
        text = self._held + characters
        # The stop string that ends first wins, so the result does not depend on where tokens divide the text.
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.stopped, self.found, self._held = True, text[start:end], ""
            return text[:start]
        certain = min((unfinished_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]


def unfinished_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins; the length of `text` if none could."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
