"""Drafts of a request's next tokens, and the chances that they are right."""

from __future__ import annotations

import sys
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from itertools import chain, count, islice, repeat

import numpy as np

from ..backends.optional import RowSampling, Sampled
from ..state.executor import Executor
from ..state.sampled import feed_and_sample
from ..state.sequence import Sequence, feed
from .costs import Timings

PRIOR_TRIALS = 3  # what a prior is worth
MEMORY = 0.97  # the weight of all earlier trials, at each new one
MATCHES = (1, 2, 3, 4, 6, 10, 20, 21)  # the longest match of each class, in tokens; longer ones count as the last
MATCH_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.93)
MODEL_PRIOR = 0.7
LONGEST_PAUSE = 256  # tokens between the trials of a model whose drafts do not pay


class Acceptance:
    """The chance that a drafted token of some kind is right, from the latest trials and a prior."""

    def __init__(self, prior: float) -> None:
        self.chance = prior
        self._right, self._trials = PRIOR_TRIALS * prior, float(PRIOR_TRIALS)

    def count(self, right: bool) -> None:
        self._right, self._trials = MEMORY * self._right + right, MEMORY * self._trials + 1
        self.chance = self._right / self._trials


class Drafter(ABC):
    """One request's. `sequence` has consumed all of `tokens` but the last, and must stay as it is."""

    token_seconds = 0.0  # to draft one

    @abstractmethod
    def chances(self, sequence: Sequence, tokens: list[int]) -> Iterator[float]:
        """For each token that it could draft, the chance that it is right if those before it are."""

    @abstractmethod
    def draft(self, sequence: Sequence, tokens: list[int], length: int) -> list[int]:
        """Up to `length` tokens. It follows a call of `chances`."""


class LookupDrafter(Drafter):
    """What followed the longest match of the last tokens, where that last occurred.

    Each new token shows whether a draft would have been right, so it learns without any being checked.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `rfind` searches them
        self._next = self._matched = 0  # where the match ends, and its length
        classes = [*map(Acceptance, MATCH_PRIORS)]
        self._by_length = [classes[bisect_left(MATCHES, length)] for length in range(MATCHES[-1] + 1)]

    def chances(self, sequence: Sequence, tokens: list[int]) -> Iterator[float]:
        known = len(self._text)
        if not known:
            self._text = "".join([chr(token % sys.maxunicode) for token in tokens])
            self._search()
        for token in tokens[known:] if known else ():
            self._follow(chr(token % sys.maxunicode))
        lengths = count(self._matched) if self._matched else ()
        return (self._by_length[min(length, MATCHES[-1])].chance for length in lengths)

    def draft(self, sequence: Sequence, tokens: list[int], length: int) -> list[int]:
        return (tokens[self._next : self._next + length] * length)[:length]  # if it runs out, the text is repeating

    def _follow(self, character: str) -> None:
        self._text += character
        if matched := self._matched:
            self._by_length[matched].count(right := self._text[self._next] == character)
            if right:
                self._next, self._matched = self._next + 1, min(matched + 1, MATCHES[-1])
                return
        self._search()

    def _search(self) -> None:
        """A longer match cannot end later than a shorter one, so the text is read at most once."""
        text, matched, end = self._text, 0, len(self._text) - 1
        while matched < MATCHES[-1] and (start := text.rfind(text[-1 - matched :], 0, end)) >= 0:
            matched += 1
            end = start + matched
        self._next, self._matched = end, matched


class LearnedDrafter(Drafter):
    """A model's drafts, which take time. While none is asked for, it tries one token after ever longer pauses."""

    longest = sys.maxsize  # tokens in a draft

    def __init__(self) -> None:
        self._first, self._later = Acceptance(MODEL_PRIOR), Acceptance(MODEL_PRIOR)
        self._seconds = Timings()
        self._last: list[int] = []
        self._at, self._pause = -1, 1  # where the last draft began, and how soon after that a trial is due

    def catch_up(self, sequence: Sequence, tokens: list[int]) -> None:
        """Work that is done once, such as reading the prompt. It is no part of a draft's cost."""
        return

    @abstractmethod
    def predict(self, sequence: Sequence, tokens: list[int], count: int) -> list[int]:
        """Up to `count` tokens. Any number may have been added to `tokens` since the last call."""

    def chances(self, sequence: Sequence, tokens: list[int]) -> Iterator[float]:
        if len(tokens) == self._at:  # the forward pass after its draft did not run
            return iter(())
        last, self._last = self._last, []
        for depth, (drafted, token) in enumerate(zip(last, tokens[self._at :], strict=False)):
            (self._later if depth else self._first).count(drafted == token)
            if drafted != token:
                break
        if not last and len(tokens) > self._at + self._pause:
            pause = min(LONGEST_PAUSE, 2 * self._pause)
            self.draft(sequence, tokens, 1)
            self._pause = pause
            return iter(())
        return islice(chain([self._first.chance], repeat(self._later.chance)), self.longest)

    def draft(self, sequence: Sequence, tokens: list[int], length: int) -> list[int]:
        self.catch_up(sequence, tokens)
        began = time.perf_counter()
        self._last, self._at, self._pause = self.predict(sequence, tokens, length), len(tokens), 1
        self.token_seconds = self._seconds.add((time.perf_counter() - began) / length)
        return self._last


class ModelDrafter(LearnedDrafter):
    """A smaller model's likeliest tokens. Its sequence consumes only accepted ones, and a fork runs ahead."""

    def __init__(self, lane: Executor, vocab_size: int) -> None:
        super().__init__()
        self._lane, self._vocab_size = lane, vocab_size
        self._own: Sequence | None = None
        self._drafted = 0  # last time

    def catch_up(self, sequence: Sequence, tokens: list[int]) -> None:
        """The tokens that the last forward pass gave are left to `predict`, where they need no pass of their own."""
        own = self._own = self._own or Sequence(self._lane)
        while len(tokens) - own.pos > min(self._lane.chunk, 1 + self._drafted):
            feed([own], [tokens[own.pos : min(own.pos + self._lane.chunk, len(tokens) - 1)]], [0])

    def predict(self, sequence: Sequence, tokens: list[int], count: int) -> list[int]:
        assert self._own is not None
        draft, self._drafted = [self._likeliest(self._own, tokens[self._own.pos :])], count
        with self._own.fork() as ahead:
            while len(draft) < count:
                draft.append(self._likeliest(ahead, draft[-1:]))
        return draft

    def _likeliest(self, sequence: Sequence, tokens: list[int]) -> int:
        if self._lane.burst:
            (row,) = feed_and_sample([sequence], [tokens], [1], [RowSampling(size=self._vocab_size)])
            assert isinstance(row, Sampled)
            return row.token
        return int(np.asarray(feed([sequence], [tokens], [1]))[0, : self._vocab_size].argmax())
