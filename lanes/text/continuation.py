"""The ids of a prompt that follows those which a sequence already holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .conversation import Messages, Tools, Writer
    from .tokenizer import Tokenizer

ANCHOR = "\n"


def more_text(tokenizer: Tokenizer, text: str, limit: int | None) -> list[int]:
    """Without a start token, and without the space that SentencePiece puts before a text."""
    alone, anchor = tokenizer.encode(text, special=False, limit=limit), tokenizer.encode(ANCHOR, special=False)
    joined = tokenizer.encode(ANCHOR + text, special=False)
    return joined[len(anchor) :] if joined[: len(anchor)] == anchor else alone


def next_turn(
    tokenizer: Tokenizer,
    after: Sequence[int],
    messages: Messages,
    limit: int | None,
    tools: Tools = None,
    write: Writer | None = None,
) -> list[int]:
    """The ids first close the assistant's turn, as far as `after` has left that open."""
    ids = tokenizer.follow_up(messages, tools, limit=limit, write=write)
    end = next((index for index, token in enumerate(ids) if token in tokenizer.end_tokens), len(ids))
    held = (count for count in range(end + 1, min(len(after), len(ids) - 1) + 1) if list(after[-count:]) == ids[:count])
    return ids[next(held, 0) :]
