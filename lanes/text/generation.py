"""The loop from a prompt to streamed text: prefill, sample, decode."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np

from lanec.ir.errors import Error

from .sampling import Sampler, Sampling, check_whole
from .stream import TextStream, stop_strings

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

Finish = Literal["stop", "length", "context"]
LARGEST_ID = 2**31 - 1


class StepAheadError(Error):
    """One of the steps that a device ran ahead failed a check, or gave logits that are not finite."""


class Stepper(Protocol):
    """What a generation needs of a sequence."""

    @property
    def pos(self) -> int: ...

    def prefill(self, tokens: list[int], /) -> np.ndarray: ...

    def decode(self, token: int, /) -> np.ndarray: ...


class RunsAhead(Protocol):
    """A sequence whose device can choose several tokens before the host sees one."""

    def run_ahead(self, token: int, most: int, sampler: Sampler, /) -> list[int]: ...

    def rollback(self, pos: int, /) -> None: ...


class Generation:
    """An iterator of text pieces. The model runs only while it is iterated.

    `tokens` holds the new ids, without the end token. `finish` says why it ended, and is None before that,
    or if it was closed or failed. `on_close` runs once: when it ends, fails, is refused, closed or dropped.
    """

    def __init__(
        self,
        sequence: Stepper,
        prompt: Iterable[int],
        context: int,
        tokenizer: Tokenizer | None = None,
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        stop: str | Iterable[str] | None = None,
        end_tokens: Iterable[int] = (),
        ignore_end: bool = False,
        on_close: Callable[[], object] | None = None,
        run_ahead: RunsAhead | None = None,
    ) -> None:
        self._run_ahead = None if sampling and sampling.shifts else run_ahead
        self._chosen: list[int] = []  # by the device, and not yet taken
        self._closer = weakref.finalize(self, on_close or (lambda: None))
        try:
            self._prompt = checked_prompt(prompt, sequence.pos, context)
            if max_tokens is not None:
                check_whole("max_tokens", max_tokens)
            stops = stop_strings(stop)
            if stops and tokenizer is None:
                raise Error("stop strings need a tokenizer, and these weights have none", "leave `stop` out")
        except BaseException:
            self.close()
            raise
        self.tokens: list[int] = []
        self.finish: Finish | None = None
        self.prompt_tokens = len(self._prompt)
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0  # of `decode_steps` steps, each with its sampling
        self.decode_steps = 0
        self._sequence = sequence
        self._max_tokens = max_tokens
        self._room = context - sequence.pos - len(self._prompt)
        self._ends = set() if ignore_end else {*end_tokens, *(tokenizer.end_tokens if tokenizer else ())}
        self._sampler = Sampler(sampling or Sampling(), self._prompt, tokenizer.size if tokenizer else None)
        self._stream = TextStream(tokenizer, self._prompt, stops) if tokenizer else None
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        """The pieces so far, joined."""
        return "".join(self._pieces)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self._closer.alive:
            try:
                piece = self._advance()
            except BaseException:
                self.close()
                raise
            if self.finish is not None:
                self.close()
            if piece:
                self._pieces.append(piece)
                return piece
        raise StopIteration

    def close(self) -> None:
        """Ends the generation where it stands."""
        if self._run_ahead and self._chosen:
            unused, self._chosen = len(self._chosen), []
            self._run_ahead.rollback(self._sequence.pos - unused)
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _advance(self) -> str:
        """Makes one token, if there is room, and returns the text that it settles."""
        self.finish = self._limit()
        if self.finish is not None:
            return ""
        token = self._next_token()
        if token in self._ends:
            self.finish = "stop"
            return self._settle(None) if self.tokens else ""
        self.tokens.append(token)
        self.finish = self._limit()
        return self._settle(token)

    def _limit(self) -> Finish | None:
        if len(self.tokens) == self._max_tokens:
            return "length"
        return "context" if len(self.tokens) == self._room else None

    def _next_token(self) -> int:
        began = time.perf_counter()
        if self.tokens:
            token = self._decode()
            self.decode_seconds += time.perf_counter() - began
            self.decode_steps += 1
        else:
            token = self._sampler.sample(self._sequence.prefill(self._prompt))
            self.prefill_seconds = time.perf_counter() - began
        return token

    def _decode(self) -> int:
        if self._run_ahead and not self._chosen:
            most = min(self._room, self._max_tokens or self._room) - len(self.tokens)
            try:
                self._chosen = self._run_ahead.run_ahead(self.tokens[-1], most, self._sampler)
            except StepAheadError:  # it may lie past the end, so the host takes over and finds out
                self._run_ahead = None
        if not self._chosen:
            return self._sampler.sample(self._sequence.decode(self.tokens[-1]))
        self._sampler.saw(self._chosen[0])
        return self._chosen.pop(0)

    def _settle(self, token: int | None) -> str:
        if self._stream is None:
            return ""
        piece = "" if token is None else self._stream.push(token)
        if self.finish is not None:
            piece += self._stream.flush()
        if self._stream.stopped:
            self.finish = "stop"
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
