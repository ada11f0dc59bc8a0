"""What a caller sees of the loop's work."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from lanec.base.errors import Error
from lanec.base.json_values import Json

from ..text.reasoning.reader import Reasoning

if TYPE_CHECKING:
    from ..text.logprobs import TokenLogprobs
    from ..text.reader import TurnReader
    from ..text.tool_calls.reader import ToolCall
    from .chooser import Choice

Finish = Literal["stop", "length", "context", "cancelled", "error"]


class QueueFull(Error):
    """Too many requests are waiting. The same request may succeed later."""


class Update(NamedTuple):
    """What is new in a request. Its last update has a `finish`."""

    request: Request
    tokens: list[int]
    text: str
    logprobs: list[TokenLogprobs]  # one for each of `tokens`, if they were asked for
    finish: Finish | None
    error: Error | None
    reasoning: str = ""  # it comes before `text`


class Progress(NamedTuple):
    """How far a request has come. It is replaced whole, so that any thread may read it."""

    tokens: int = 0
    pieces: int = 0
    finish: Finish | None = None
    thoughts: int = 0


class Request:
    """One prompt, and its answer so far. `tokens` holds the new ids, without the end token."""

    def __init__(self, prompt_tokens: int) -> None:
        self.id = 0  # the loop numbers it
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = 0  # of the prompt, whose state was reused
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs | None] = []  # nothing predicts the first token
        self.error: Error | None = None
        self.stop_string: str | None = None  # the one that ended it
        self.progress = Progress()
        self.stepped = Progress()  # how much of it `step` has given
        self.streamed = False  # by `updates`, `stream` or `wait`
        self.listeners: list[Callable[[], object]] = []  # called, on the stepping thread, after each update
        self.pieces: list[str] = []
        self.reader: TurnReader | None = None  # takes the reasoning and the tool calls out of the text
        self.thoughts: list[str] = []  # the pieces of the reasoning

    @property
    def finish(self) -> Finish | None:
        return self.progress.finish

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def reasoning(self) -> str:
        return "".join(self.thoughts)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.reader.calls if self.reader else []

    @property
    def message(self) -> Json:
        """The answer as an assistant's message, to append to the conversation."""
        return self.reader.message if self.reader else {"role": "assistant", "content": self.text}

    def add(self, choice: Choice | None, text: str, last: bool) -> None:
        if choice:
            token, logprobs = choice
            self.tokens.append(token)
            if logprobs:
                self.logprobs.append(logprobs)
        if self.reader:
            parts = self.reader.read(text, last)
            self.thoughts += [part.text for part in parts if isinstance(part, Reasoning)]
            text = "".join(part for part in parts if isinstance(part, str))
        if text:
            self.pieces.append(text)

    def publish(self, finish: Finish | None) -> None:
        """Shows readers what was added since the last update."""
        self.progress = Progress(len(self.tokens), len(self.pieces), finish, len(self.thoughts))
        for listener in tuple(self.listeners):
            listener()

    def between(self, start: Progress, stop: Progress) -> Update:
        new, text = slice(start.tokens, stop.tokens), "".join(self.pieces[start.pieces : stop.pieces])
        reasoning, error = "".join(self.thoughts[start.thoughts : stop.thoughts]), stop.finish and self.error
        return Update(self, self.tokens[new], text, self.logprobs[new], stop.finish, error, reasoning)

    def __repr__(self) -> str:
        return f"<Request {self.id}: {self.prompt_tokens} + {len(self.tokens)} tokens, {self.finish or 'unfinished'}>"
