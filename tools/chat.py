"""A conversation on one sequence, which is rolled back only as far as each turn's tokens differ from the last's."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from lanec.base.errors import Error, Notice
from lanec.lanes.engine.generation import Generation
from lanec.lanes.engine.prompts import reads_source
from lanec.lanes.lane import Lane
from lanec.lanes.text.reader import TurnReader
from lanec.lanes.text.reasoning.reader import Reasoning

Message = dict[str, Any]
Pieces = Iterator[tuple[str, str]]  # more of the reasoning, and more of the text


def user_messages(text: str, system: str | None) -> list[Message]:
    return [*([] if system is None else [{"role": "system", "content": system}]), {"role": "user", "content": text}]


class Chat:
    """With `raw`, or without a chat template, each message is continued by itself. `templating` has `generate`'s
    options `reasoning_effort` and `chat_template_kwargs`."""

    def __init__(self, lane: Lane, system: str | None = None, raw: bool = False, **templating: Any) -> None:
        self.lane, self.system, self._templating = lane, system, templating
        self.templated = lane.tokenizer.has_template and not raw
        self.messages: list[Message] = []
        self._sequence = lane.sequence()
        if not self.templated and system is not None:
            raise Error("a system message needs a chat template, and none is in use", "leave it out")
        if not self.templated and any(templating.values()):
            raise Error("the settings for reasoning need a chat template, and none is in use", "leave them out")
        if not self.templated and not raw:
            warnings.warn("this model has no chat template, so each line is continued as it is", Notice, stacklevel=2)

    def clear(self) -> None:
        self.messages = []

    @contextmanager
    def answer(self, text: str, **options: Any) -> Iterator[tuple[Generation, Pieces]]:
        """`options` are those of `Lane.generate`. As much of the answer as was read joins the conversation."""
        from lanec.lanes.text.turn import Turn  # it imports jinja2

        messages = [*self.messages, *user_messages(text, None if self.messages else self.system)]
        turn = Turn(self.lane.tokenizer, None, **self._templating)
        ids = turn.prompt(messages) if self.templated else self.lane.encode(text, raw=True)
        reader = turn.reader()
        if len(ids) >= self.lane.context:
            message = f"the conversation has {len(ids):,} tokens, and the context holds {self.lane.context:,}"
            raise Error(message, "clear it, or raise `context`")
        if reads_source(self.lane):  # each line is a source of its own
            self._sequence = self.lane.sequence()
        # The last token always runs, for its logits.
        pairs = list(zip(self._sequence.tokens, ids[:-1], strict=False))
        kept = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
        self._sequence.rollback(kept)
        with self.lane.generate(ids[kept:], sequence=self._sequence, **options) as generation:
            try:
                yield generation, _pieces(generation, reader)
            finally:
                if generation.tokens or generation.finish:
                    self.messages = [*messages, reader.message]


def _pieces(generation: Generation, reader: TurnReader) -> Pieces:
    for text, last in chain(((piece, False) for piece in generation), [("", True)]):
        for part in reader.read(text, last):
            yield (part.text, "") if isinstance(part, Reasoning) else ("", str(part))
