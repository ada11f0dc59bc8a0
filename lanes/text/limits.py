"""Tokenises within a limit. The tokenizers package needs some hundred bytes of memory for each byte of text."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Literal

from lanec.base.errors import Error

from .vocabulary import refusing

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

Side = Literal["left", "right"]
WINDOW = 16384  # characters that are counted at once, at most
EDGE = 256  # characters at a window's end, whose tokens may depend on what follows
CUT_COST = 4  # tokens that beginning a window may add, such as a leading space
MARGIN = 1.25  # a count by windows is close, not exact, so it must exceed the limit by this factor
LARGE = 1 << 18  # characters

_one_large_text = threading.Lock()


class TooLong(Error):
    """`tokens` is None if counting stopped early. `index` is the text's place among several."""

    def __init__(self, limit: int, tokens: int | None = None, index: int = 0) -> None:
        self.limit, self.tokens, self.index = limit, tokens, index
        self.amount = f"more than {limit}" if tokens is None else str(tokens)
        message = f"the prompt has {self.amount} tokens, but the context holds {limit} for it"
        super().__init__(message, "shorten the prompt, or raise `context`")


def within(ids: list[int], limit: int | None) -> list[int]:
    if limit is not None and len(ids) > limit:
        raise TooLong(limit, len(ids))
    return ids


def encodings(backend: Tokenizer, texts: Sequence[str], first: str | None, framed: bool) -> list[Encoding]:
    """With `first`, each text is the second of a pair."""
    large = max(map(len, (first or "", *texts))) > LARGE
    inputs = texts if first is None else [(first, text) for text in texts]
    with _one_large_text if large else nullcontext(), _refusing_text():
        # Unlike `encode`, the batch call lets other threads run.
        return backend.encode_batch_fast(inputs, add_special_tokens=framed)


def overflow(backend: Tokenizer, text: str, limit: int) -> int | None:
    """A length at which the text is well past `limit` tokens. None if only its exact ids can tell."""
    size = min(WINDOW, 4 * (max(limit, 0) + EDGE))
    start = count = 0
    while len(text) > limit and start + size < len(text):
        with _refusing_text():
            [window] = backend.encode_batch([text[start : start + size]], add_special_tokens=False)
        tokens, characters = _counted(window, size)
        count += tokens
        if count > MARGIN * limit:
            return start + size
        start += characters
    return None


def shortened(backend: Tokenizer, text: str, limit: int, length: int, side: Side) -> str:
    """A text that overflows at `length`, without much that lies past `limit` tokens. It is cut at a space, since a
    word's tokens depend on all of it."""
    if side == "right":
        space = text.find(" ", length, length + WINDOW)
        return text[: space if space >= 0 else length + WINDOW]
    while length < len(text) and not overflow(backend, text[-length:], limit):
        length *= 2
    earliest = max(0, len(text) - length - WINDOW)
    return text[max(earliest, text.rfind(" ", earliest, max(0, len(text) - length))) :]


def _counted(window: Encoding, size: int) -> tuple[int, int]:
    """The tokens of a window that count, and where the next window begins: with a word, if one is near."""
    spans, words = window.offsets, window.word_ids
    last = bisect_right(spans, size - EDGE, key=lambda span: span[1])
    if last == len(spans):
        return max(0, last - CUT_COST), size - EDGE
    for token in (words.index(words[last]), last):
        if spans[token][0] > size // 2:
            return max(0, token - CUT_COST), spans[token][0]
    # One token spans half of the window: an unknown word. A short rest of it would be split into several.
    return last, spans[last][1] if spans[last][1] < size else size - EDGE


def _refusing_text() -> AbstractContextManager[None]:
    return refusing("the tokenizer cannot encode this text", "give token ids instead")
