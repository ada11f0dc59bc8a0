"""Guesses a request's next tokens, so that one pass can check several. A guess never changes which are chosen."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import Counter
from typing import TYPE_CHECKING

from lanec.base.errors import Error

from ..state.sequence import feed

if TYPE_CHECKING:
    from ..lane import Lane

FIRST_GUESS, LONGEST_GUESS = 2, 15  # tokens
LONGEST_PAUSE = 256  # tokens
ROW_COST = 0.2  # of checking one more token, as a share of a pass
MEMORY = 0.7  # the weight of earlier guesses in judging whether guessing pays
LOOKED_UP = (6, 3)  # how many of the last tokens must have occurred before; the longer is tried first


class Guesser(ABC):
    """One request's. It guesses further while it is right, and pauses for ever longer while it does not pay."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._length, self._pause, self._resume = FIRST_GUESS, 1, 0
        self._gain = 0.0  # passes saved, lately
        self._cost = 0.0  # of making the last guess, in passes
        self._at = 0

    def guess(self, tokens: list[int], most: int, pass_seconds: float) -> list[int]:
        if len(tokens) < self._resume or most < 1:
            return []
        self._at = len(tokens)
        guess, seconds = self._propose(tokens, min(most, self._length))
        self._cost = seconds / pass_seconds
        return guess

    def learn(self, guessed: int, right: int) -> None:
        self._counts.update(guessed_tokens=guessed, accepted_tokens=right)
        self._gain = MEMORY * self._gain + right - ROW_COST * guessed - self._cost
        self._length = min(LONGEST_GUESS, 2 * self._length + 1) if right == guessed else max(1, (guessed + right) // 2)
        if self._gain < 0:
            self._gain, self._pause = 0.0, min(LONGEST_PAUSE, 2 * self._pause)
            self._resume = self._at + right + 1 + self._pause
        else:
            self._pause = max(1, self._pause // 2)

    @abstractmethod
    def _propose(self, tokens: list[int], count: int) -> tuple[list[int], float]:
        """Up to `count` tokens, and the seconds that a model spent on them."""


class Lookup(Guesser):
    """What followed the last few tokens when they last occurred."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__(counts)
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


class Draft(Guesser):
    """A smaller model's likeliest tokens. Its sequence consumes only settled ones, and a fork runs ahead."""

    def __init__(self, counts: Counter[str], lane: Lane, vocab_size: int) -> None:
        super().__init__(counts)
        self._sequence, self._vocab_size = lane.sequence(), vocab_size

    def _propose(self, tokens: list[int], count: int) -> tuple[list[int], float]:
        sequence, lane = self._sequence, self._sequence.lane
        try:
            while len(tokens) - sequence.pos > 1 + LONGEST_GUESS:  # catching up is no part of this guess's cost
                feed([sequence], [tokens[sequence.pos : min(sequence.pos + lane.chunk, len(tokens) - 1)]], [0])
            began = time.perf_counter()
            guess = [int(feed([sequence], [tokens[sequence.pos :]], [1])[0, : self._vocab_size].argmax())]
            with sequence.fork() as ahead:
                while len(guess) < count:
                    guess.append(int(feed([ahead], [guess[-1:]], [1])[0, : self._vocab_size].argmax()))
        except Error:  # its context or its memory is spent; the request goes on without it
            self._counts["draft_failures"] += 1
            self._resume = 1 << 62
            sequence.close()
            return [], 0.0
        return guess, time.perf_counter() - began
