"""Splits an assistant's turn, as it comes, into reasoning, text and tool calls."""

from __future__ import annotations

from collections.abc import Mapping

from lanec.base.json_values import Json

from .reasoning.markers import Place, Thoughts
from .reasoning.reader import Reasoning, Stops, ThoughtReader
from .tool_calls.reader import CallDelta, CallReader, ToolCall
from .tool_calls.syntax import Syntax

Part = Reasoning | str | CallDelta


class TurnReader:
    """`reasoning`, `text` and `calls` hold what has been read so far. However the turn is cut up, they end the same."""

    def __init__(
        self, thoughts: Thoughts, place: Place, syntax: Syntax, schemas: Mapping[str, Json], exact: bool = False
    ) -> None:
        self._thoughts, self._calls = ThoughtReader(thoughts, place), CallReader(syntax, schemas, exact)
        self._closings, self._held = Stops(thoughts.answer_closings), ""
        self._reasoning: list[str] = []
        self._words: list[str] = []

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def text(self) -> str:
        return "".join(self._words)

    @property
    def calls(self) -> list[ToolCall]:
        return self._calls.calls

    @property
    def complete(self) -> bool:
        """Whether there were calls, and the last has all its arguments."""
        return self._calls.complete

    @property
    def message(self) -> Json:
        """The turn as an assistant's message, to append to the conversation."""
        calls = [call.as_dict() for call in self.calls]
        message = {"role": "assistant", "content": self.text or (None if calls else "")}
        return message | {key: x for key, x in (("reasoning_content", self.reasoning), ("tool_calls", calls)) if x}

    def read(self, text: str, last: bool) -> list[Part]:
        """Takes the turn's next piece, and returns the parts that are now certain, in order."""
        parts: list[Part] = []
        for part in self._thoughts.read(text, last):
            if isinstance(part, Reasoning):
                self._reasoning.append(part.text)
                parts.append(part)
            elif part is None:
                self._calls.begin_message()
            else:
                parts += self._answer(part, False)
        return parts + self._answer("", True) if last else parts

    def _answer(self, text: str, last: bool) -> list[Part]:
        parts: list[Part] = []
        for part in self._calls.read(text, last):
            parts += self._text(part, False) if isinstance(part, str) else [*self._text("", True), part]
        return parts + self._text("", True) if last else parts

    def _text(self, text: str, last: bool) -> list[str]:
        """Drops the markers that close an answer."""
        words, marker, self._held = self._closings.split(self._held + text, last)
        while marker:
            more, marker, self._held = self._closings.split(self._held, last)
            words += more
        self._words.append(words)
        return [words] if words else []
