"""Chooses the next token from logits, without sorting the vocabulary."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from lanec.base.errors import Error

COLDEST = 1e-6  # below this temperature, the likeliest token is taken
HOTTEST = 1e6
BLOCK = 256  # weights in one partial sum of `draw`
COLUMNS = 1024  # running maxima in `largest`
# Given the random numbers, the temperature, top-k, top-p and min-p, it gives a faster `Sampler._choose` for f32 logits.
NewDrawer = Callable[["np.random.Generator", float, int, float, float], Callable[[np.ndarray], int]]


def check_whole(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise Error(f"`{name}` is {value!r}", "it must be a whole number, 0 or more")


def check_between(name: str, value: float, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= value <= high:
        raise Error(f"`{name}` is {value!r}", f"it must be a number from {low:,} to {high:,.0f}")


def not_finite(token: int, logit: float) -> Error:
    return Error(
        f"the model's logit for token {token} is {logit}",
        "the weights may be damaged, or a value overflowed; `lanec verify` compares with the interpreter",
    )


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The defaults take the likeliest, and leave every filter off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        check_between("temperature", self.temperature, 0, HOTTEST)
        check_whole("top_k", self.top_k)
        check_between("top_p", self.top_p, 0, 1)
        check_between("min_p", self.min_p, 0, 1)
        check_between("repetition_penalty", self.repetition_penalty, 0.01, 100)
        if self.seed is not None:
            check_whole("seed", self.seed)
        check_between("presence_penalty", self.presence_penalty, -2, 2)
        check_between("frequency_penalty", self.frequency_penalty, -2, 2)
        if not isinstance(self.logit_bias, Mapping | None):
            raise Error(f"`logit_bias` is {self.logit_bias!r}", "it must map token ids to numbers")
        for token, bias in (self.logit_bias or {}).items():
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= token < 2**31:
                raise Error(f"`logit_bias` has the key {token!r}", "its keys must be token ids")
            check_between(f"logit_bias[{token}]", bias, -100, 100)

    @property
    def shifts(self) -> bool:
        """Whether anything is added to the logits."""
        return bool(self.presence_penalty or self.frequency_penalty or self.logit_bias)

    @property
    def greedy(self) -> bool:
        return self.temperature < COLDEST or self.top_k == 1 or self.top_p == 0


class Shifts:
    """What the bias and the presence and frequency penalties add to the logits. The prompt does not count."""

    def __init__(self, sampling: Sampling, size: int | None) -> None:
        self._sampling = sampling
        self.amounts = dict(sampling.logit_bias or {})
        self.written: set[int] = set()
        if size is not None and (last := max(self.amounts, default=0)) >= size:
            raise Error(f"`logit_bias` names token {last}", f"this tokenizer's ids run from 0 to {size - 1}")

    def saw(self, token: int) -> None:
        penalty = self._sampling.frequency_penalty + self._sampling.presence_penalty * (token not in self.written)
        self.amounts[token] = self.amounts.get(token, 0) - penalty
        self.written.add(token)

    def added_to(self, logits: np.ndarray) -> np.ndarray:
        ids, amounts = np.fromiter(self.amounts, np.int64), np.fromiter(self.amounts.values(), np.float32)
        inside = ids < len(logits)
        logits = logits.copy()
        logits[ids[inside]] += amounts[inside]
        return logits


class Sampler:
    """The state of one generation: its random numbers, and the tokens that it has seen."""

    def __init__(
        self, sampling: Sampling, prompt: Iterable[int] = (), size: int | None = None, drawer: NewDrawer | None = None
    ) -> None:
        """Ids from `size` on pad the vocabulary, and are never chosen."""
        self.sampling = sampling
        self.size = size
        # Greedy decoding does not pay for importing numpy.random.
        self._random = None if sampling.greedy else np.random.default_rng(sampling.seed)
        filters = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        self._draw = drawer(self._random, *filters) if drawer and self._random else None
        self._penalised = sampling.repetition_penalty != 1
        self._seen = np.fromiter(set(prompt) if self._penalised else (), np.int64)
        self._shifts = Shifts(sampling, size) if sampling.shifts else None

    def sample(self, logits: np.ndarray) -> int:
        """Applies penalties, the bias, the temperature, top-k, top-p and min-p, in order, to a copy of `logits`."""
        logits = np.asarray(logits)[: self.size]
        if self._penalised:
            logits = self._penalise(logits)
        if self._shifts:
            logits = self._shifts.added_to(logits)
        if not (self._draw and logits.dtype == np.float32) or (token := self._draw(np.ascontiguousarray(logits))) < 0:
            token = int(logits.argmax())  # the first NaN, if there is one
            if not math.isfinite(peak := logits.item(token)):
                raise not_finite(token, peak)
            if self._random is not None:
                token = self._choose(logits, peak, self._random)
        self.saw(token)
        return token

    def draw_seed(self) -> int:
        """For a device, whose own generator then gives all the random numbers."""
        return int(self._random.integers(2**63)) if self._random else 0

    def history(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The ids that have been seen, those that have been written, those that are shifted, and their shifts."""
        amounts, written = (self._shifts.amounts, self._shifts.written) if self._shifts else ({}, set())
        shifts = np.fromiter(amounts.values(), np.float64)
        return self._seen, np.fromiter(written, np.int64), np.fromiter(amounts, np.int64), shifts

    def saw(self, token: int) -> None:
        if self._penalised and token not in self._seen:
            self._seen = np.append(self._seen, token)
        if self._shifts:
            self._shifts.saw(token)

    def _penalise(self, logits: np.ndarray) -> np.ndarray:
        penalty = self.sampling.repetition_penalty
        seen = self._seen[self._seen < len(logits)]
        logits = logits.copy()
        values = logits[seen]
        with np.errstate(over="ignore"):
            logits[seen] = np.where(values > 0, values / penalty, values * penalty)
        return logits

    def _choose(self, logits: np.ndarray, peak: float, random: np.random.Generator) -> int:
        sampling = self.sampling
        ids = None  # all of them, until a filter applies
        if 0 < sampling.top_k < len(logits):
            ids = largest(logits, sampling.top_k)
            logits = logits[ids]
        with np.errstate(over="ignore", under="ignore"):
            weights = logits - peak
            if sampling.temperature != 1:
                weights *= 1 / sampling.temperature
            np.exp(weights, out=weights)
        nucleus = sampling.top_p * float(weights.sum()) if sampling.top_p < 1 else None
        if sampling.min_p > 0:  # the likeliest token's weight is 1
            ids, weights = narrow(ids, weights, weights >= sampling.min_p)

        # A token is inside top-p if the likelier ones weigh less than the nucleus. Drawing until one is inside
        # needs no sort, and a miss rules out every token that is no likelier: half of the weight, on average.
        while True:
            index = draw(weights, random)
            token = index if ids is None else int(ids[index])
            if nucleus is None:
                return token
            ids, weights = narrow(ids, weights, weights > weights[index])
            if float(weights.sum()) < nucleus:
                return token


def narrow(ids: np.ndarray | None, weights: np.ndarray, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept = np.flatnonzero(keep)
    return kept if ids is None else ids[kept], weights[kept]


def largest(logits: np.ndarray, count: int) -> np.ndarray:
    """The ids of the `count` largest logits, and of any that tie with the last."""
    some = logits
    if count <= COLUMNS <= len(logits):
        # The count-th largest of any subset is a floor. Column maxima give a tight one, in one vector pass.
        some = logits[: len(logits) // COLUMNS * COLUMNS].reshape(-1, COLUMNS).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(some, -count)[-count])
    values = logits[ids]
    return ids[values >= np.partition(values, -count)[-count]]


def draw(weights: np.ndarray, random: np.random.Generator) -> int:
    """An index, in proportion to its weight. A running sum is serial, so a long one goes by blocks."""
    if len(weights) > 4 * BLOCK:
        start = BLOCK * draw(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), random)
        return start + draw(weights[start : start + BLOCK], random)
    running = weights.cumsum(dtype=np.float64)
    return int(running.searchsorted(random.random() * running[-1], side="right"))
