"""The loop from a prompt to streamed text: prefill, sample, decode."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from .answer import Answer, Finish
from .sampling import Sampler, Sampling

if TYPE_CHECKING:
    from .tokenizer import Tokenizer


class Stepper(Protocol):
    """What a generation needs of a sequence."""

    @property
    def pos(self) -> int: ...

    def prefill(self, tokens: list[int], /) -> np.ndarray: ...

    def decode(self, token: int, /) -> np.ndarray: ...


class Generation:
    """An iterator of text pieces. The model runs only while it is iterated.

    `tokens` holds the new ids, without the end token. `finish` says why it ended, and is None before that,
    or if it was closed or failed. `on_close` runs once: when it ends, fails, is refused, closed or dropped.

    `earlier` are the tokens of a sequence that the caller keeps. That sequence consumes each new token before the
    caller sees it, so it holds the prompt and `tokens` wherever the generation stops.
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
        run_ahead: Callable[[int, int, Sampler], list[int]] | None = None,
        on_start: Callable[[], object] = lambda: None,
        source_tokens: int = 0,
        earlier: list[int] | None = None,
    ) -> None:
        self._kept = earlier is not None
        self._logits: np.ndarray | None = None  # of a kept sequence
        self._on_start = on_start
        self._run_ahead = None if self._kept or (sampling and sampling.shifts) else run_ahead
        self._chosen: list[int] = []  # by the device, and not yet taken
        self._closer = weakref.finalize(self, on_close or (lambda: None))
        try:
            self._answer = Answer(
                prompt,
                sequence.pos,
                context,
                tokenizer,
                sampling or Sampling(),
                max_tokens=max_tokens,
                stop=stop,
                end_tokens=end_tokens,
                ignore_end=ignore_end,
                source_tokens=source_tokens,
                earlier=earlier or (),
            )
        except BaseException:
            self.close()
            raise
        self.tokens = self._answer.tokens
        self.prompt_tokens = self._answer.prompt_tokens
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0  # of `decode_steps` steps, each with its sampling
        self.decode_steps = 0
        self._sequence = sequence
        self._sampler = self._answer.sampler
        self._pieces: list[str] = []

    @property
    def finish(self) -> Finish | None:
        return self._answer.finish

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
        self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _advance(self) -> str:
        """Makes one token, if there is room, and returns the text that it settles."""
        answer = self._answer
        if not answer.left:
            if self._kept:
                self._prefill()
            return answer.end()
        token = self._next_token()
        if self._kept and token not in answer.ends:
            began = time.perf_counter()
            self._logits = self._sequence.decode(token)
            self.decode_seconds += time.perf_counter() - began
            self.decode_steps += 1
        return answer.add(token)

    def _next_token(self) -> int:
        began = time.perf_counter()
        if self.tokens:
            token = self._decode() if self._logits is None else self._sampler.sample(self._logits)
            self.decode_seconds += time.perf_counter() - began
            self.decode_steps += not self._kept
        else:
            token = self._first_token(self._prefill())
            self.prefill_seconds = time.perf_counter() - began
        return token

    def _prefill(self) -> np.ndarray:
        self._on_start()
        return self._sequence.prefill(self._answer.prompt)

    def _first_token(self, logits: np.ndarray) -> int:
        return self._sampler.sample(logits)

    def _decode(self) -> int:
        if self._run_ahead and not self._chosen:
            self._chosen = self._run_ahead(self.tokens[-1], self._answer.left, self._sampler)
            if not self._chosen:  # the step that failed may lie past the end, so the host takes over and finds out
                self._run_ahead = None
        if not self._chosen:
            return self._sampler.sample(self._sequence.decode(self.tokens[-1]))
        self._sampler.saw(self._chosen[0])
        return self._chosen.pop(0)
