"""Divides a turn into blocks of reasoning, text and calls, one open at a time, for the APIs that stream it so."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from lanec.base.json_values import Json

from ..engine.request import Request, Update
from ..text.reader import Part
from ..text.reasoning.reader import Reasoning
from ..text.tokenizer import Tokenizer
from ..text.tool_calls.reader import CallDelta, ToolCall
from .bodies import event
from .parsing import ParsedRequest


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall | None = None  # its id and name
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """A subclass emits its API's events for each change. A whole response is what a stream would have ended with."""

    def __init__(self, parsed: ParsedRequest, tokenizer: Tokenizer) -> None:
        self._parsed, self._tokenizer, self._reader = parsed, tokenizer, parsed.reader()
        self._events: list[Json] = []  # not yet sent
        self._block: Block | None = None
        self._spaces: list[str] = []  # whitespace around calls is no block
        self._begun = False

    def whole(self, updates: Sequence[Update]) -> Json:
        self._take(updates[0])
        return self._response(updates[0].request)

    def events(self, _: int, update: Update) -> bytes:
        self._take(update)
        return self._flush()

    def last_events(self, requests: Sequence[Request]) -> bytes:
        self._end(requests[0])
        return self._flush()

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(event(body, body["type"]) for body in events)

    def _take(self, update: Update) -> None:
        if not self._begun:
            self._begun = True
            self._begin(update.request)
        self._read(update)
        if update.finish:
            if self._spaces and not self._reader.calls:
                self._add(Block("text"), "".join(self._spaces))
            self._switch(None, cut_short=update.finish != "stop")

    def _read(self, update: Update) -> None:
        for part in self._reader.read(update.text, last=update.finish is not None):
            self._place(part)

    def _place(self, part: Part) -> None:
        kind = self._block and self._block.kind
        if isinstance(part, str) and kind != "text" and not part.strip():
            self._spaces.append(part)
            return
        spaces, self._spaces = "".join(self._spaces), []
        if isinstance(part, CallDelta):
            self._add(Block("call", part.head) if part.head else None, "" if part.head else part.text)
        elif isinstance(part, Reasoning):
            self._add(None if kind == "reasoning" else Block("reasoning"), part.text)
        else:
            self._add(None if kind == "text" else Block("text"), spaces + part)

    def _add(self, new: Block | None, text: str) -> None:
        if new:
            self._switch(new)
        if text and self._block:
            self._block.pieces.append(text)
            self._grow(self._block, text)

    def _switch(self, new: Block | None, cut_short: bool = False) -> None:
        if self._block:
            self._close(self._block, cut_short)
        self._block = new
        if new:
            self._open(new)

    def _reasoning_tokens(self, request: Request) -> int:
        return min(len(request.tokens), len(self._tokenizer.encode(self._reader.reasoning, special=False)))

    @abstractmethod
    def _begin(self, request: Request) -> None: ...

    @abstractmethod
    def _open(self, block: Block) -> None: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _close(self, block: Block, cut_short: bool) -> None: ...

    @abstractmethod
    def _end(self, request: Request) -> None: ...

    @abstractmethod
    def _response(self, request: Request) -> Json: ...
