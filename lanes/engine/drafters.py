"""Speculative decoding: drafts of a request's next tokens, for one forward pass to check. They change no token."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod

import numpy as np

from ..backends.optional import RowSampling, Sampled
from ..state.executor import Executor
from ..state.sampled import feed_and_sample
from ..state.sequence import Sequence, feed

FIRST_DRAFT, LONGEST_DRAFT = 2, 15  # tokens
LONGEST_PAUSE = 256  # tokens
ROW_COST = 0.2  # of checking one more token, as a fraction of a forward pass
MEMORY = 0.7  # the weight of earlier drafts in judging whether drafting pays
LOOKED_UP = (6, 3)  # how many of the last tokens must have occurred before; the longer is tried first


class Drafter(ABC):
    """One request's. It drafts further while it is right, and pauses for ever longer while it does not pay."""

    def __init__(self) -> None:
        self._length, self._pause, self._resume = FIRST_DRAFT, 1, 0
        self._gain = 0.0  # forward passes saved, lately
        self._cost = 0.0  # of making the last draft, in forward passes
        self._at = 0

    def draft(self, tokens: list[int], most: int, pass_seconds: float) -> list[int]:
        if len(tokens) < self._resume or most < 1:
            return []
        self._at = len(tokens)
        draft, seconds = self._propose(tokens, min(most, self._length))
        self._cost = seconds / pass_seconds
        return draft

    def learn(self, drafted: int, right: int) -> None:
        self._gain = MEMORY * self._gain + right - ROW_COST * drafted - self._cost
        self._length = min(LONGEST_DRAFT, 2 * self._length + 1) if right == drafted else max(1, (drafted + right) // 2)
        if self._gain < 0:
            self._gain, self._pause = 0.0, min(LONGEST_PAUSE, 2 * self._pause)
            self._resume = self._at + right + 1 + self._pause
        else:
            self._pause = max(1, self._pause // 2)

    @abstractmethod
    def _propose(self, tokens: list[int], count: int) -> tuple[list[int], float]:
        """Up to `count` tokens, and the seconds that a model spent on them."""


class NgramDrafter(Drafter):
    """What followed the last few tokens when they last occurred."""

    def __init__(self) -> None:
        super().__init__()
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def _propose(self, tokens: list[int], count: int) -> tuple[list[int], float]:
        for size in LOOKED_UP:
            ends = range(max(size, self._indexed), len(tokens))
            self._after.update((tuple(tokens[end - size : end]), end) for end in ends)
        self._indexed = len(tokens)
        for size in LOOKED_UP:
            if start := self._after.get(tuple(tokens[-size:])):
                return (tokens[start : start + count] * count)[:count], 0.0  # if it runs out, the text is repeating
        return [], 0.0


class ModelDrafter(Drafter):
    """A smaller model's likeliest tokens. Its sequence consumes only accepted ones, and a fork runs ahead."""

    def __init__(self, lane: Executor, vocab_size: int) -> None:
        super().__init__()
        self._lane, self._vocab_size = lane, vocab_size
        self._sequence: Sequence | None = None

    def _propose(self, tokens: list[int], count: int) -> tuple[list[int], float]:
        sequence = self._sequence = self._sequence or Sequence(self._lane)
        while len(tokens) - sequence.pos > 1 + LONGEST_DRAFT:  # catching up is no part of this draft's cost
            feed([sequence], [tokens[sequence.pos : min(sequence.pos + sequence.lane.chunk, len(tokens) - 1)]], [0])
        began = time.perf_counter()
        draft = [self._likeliest(sequence, tokens[sequence.pos :])]
        with sequence.fork() as ahead:
            while len(draft) < count:
                draft.append(self._likeliest(ahead, draft[-1:]))
        return draft, time.perf_counter() - began

    def _likeliest(self, sequence: Sequence, tokens: list[int]) -> int:
        if self._lane.burst:
            (row,) = feed_and_sample([sequence], [tokens], [1], [RowSampling(size=self._vocab_size)])
            assert isinstance(row, Sampled)
            return row.token
        return int(np.asarray(feed([sequence], [tokens], [1]))[0, : self._vocab_size].argmax())
