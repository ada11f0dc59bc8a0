"""From a row of logits to a token: a request's logits processors, its constraint and its sampler, in that order.

Where a device samples, it gets the constraint's mask and the sampler's settings, and the host only checks its answer.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from lanec.base.errors import Error

from ..backends.optional import DrawsTokens, Penalties, RowSampling, Sampled
from ..state.executor import Executor
from ..text import constraints
from ..text.logprobs import TokenLogprobs, token_logprobs
from ..text.sampling import Sampler, Sampling, not_finite

LogitsProcessor = Callable[[list[int], np.ndarray], Any]  # all ids so far and the next token's logits, giving logits
Choice = tuple[int, TokenLogprobs | None]
MOST_RECENT = 128  # tokens that go to a device with each row, before its table of penalties is made anew
FORM = "return the logits, with -inf for each forbidden token: `np.where(allowed, logits, -np.inf)`"


class Constraint(Protocol):
    @property
    def finished(self) -> bool: ...

    def mask(self, logits: np.ndarray, /) -> np.ndarray: ...

    def accept(self, token: int, /) -> None: ...


@dataclass
class Chooser:
    sampler: Sampler
    processors: tuple[LogitsProcessor, ...] = ()
    constraint: Constraint | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report
    _settings: RowSampling | None = field(default=None, init=False)  # once a device has sampled
    _recent: list[int] = field(default_factory=list, init=False)  # what was written since the settings' penalties

    @property
    def needs_logits(self) -> bool:
        """Whether a caller's code must see them."""
        return bool(self.processors) or (self.constraint is not None and not self.grammar)

    @property
    def grammar(self) -> constraints.Constraint | None:
        """The constraint, if it is a schema's or a grammar's and not a caller's own."""
        return self.constraint if type(self.constraint) is constraints.Constraint else None

    def sampling(self, written: int, draft: list[int], lane: Executor) -> list[RowSampling | None]:
        """For a device: the row of the next token, and one after each drafted token that a grammar can follow."""
        if self.needs_logits:
            return [None] * (1 + len(draft))
        if self._settings is None or len(self._recent) > MOST_RECENT:
            self._settings, self._recent = self._new_settings(), []
        masks: list[np.ndarray] | list[None] = [None] * (1 + len(draft))
        if grammar := self.grammar:
            try:
                masks = grammar.bitmasks_along(draft, lane.vocab_size)
            except constraints.DeadEnd:
                return [None]  # `choose` meets it again, and fails this request alone
        return [
            self._settings._replace(position=written + at, recent=self._recent + draft[:at], mask=mask)
            for at, mask in enumerate(masks)
        ]

    def _new_settings(self) -> RowSampling:
        sampler, x, penalties = self.sampler, self.sampler.sampling, None
        if x.shifts or x.repetition_penalty != 1:
            penalties = Penalties(x.repetition_penalty, x.presence_penalty, x.frequency_penalty, *sampler.history())
        seed = self._settings.seed if self._settings else sampler.draw_seed()
        filters = (0.0 if x.greedy else x.temperature), x.top_k, x.top_p, x.min_p
        return RowSampling(*filters, seed=seed, size=sampler.size, top=self.logprobs, penalties=penalties)

    def choose(self, ids: list[int], logits: np.ndarray | Sampled) -> Choice:
        if isinstance(logits, Sampled):
            return self._accept(logits)
        allowed = self.processed(ids, logits) if self.processors else logits
        if self.constraint is not None and self.grammar:
            allowed = self.constraint.mask(allowed)
        elif self.constraint is not None:
            allowed = self._checked("the constraint's `mask`", self.constraint.mask, allowed)
        token = self.sampler.sample(allowed)
        return token, None if self.logprobs is None else token_logprobs(logits, token, self.logprobs)

    def _accept(self, row: Sampled) -> Choice:
        if not math.isfinite(row.peak):
            raise not_finite(row.token, row.peak)
        self.sampler.saw(row.token)
        if self._settings and self._settings.penalties:
            self._recent.append(row.token)
        return row.token, None if self.logprobs is None else logprobs_in(row, row.token, self.logprobs)

    def processed(self, ids: list[int], logits: np.ndarray, may_forbid_all: bool = False) -> np.ndarray:
        for index, processor in enumerate(self.processors):
            name = f"`logits_processors[{index}]` ({getattr(processor, '__name__', type(processor).__name__)})"
            logits = self._checked(name, partial(processor, list(ids)), logits, may_forbid_all)
        return logits

    def _checked(
        self, name: str, function: Callable[[np.ndarray], Any], logits: np.ndarray, may_forbid_all: bool = False
    ) -> np.ndarray:
        """What a caller's function makes of the logits."""
        try:
            given = function(logits.copy())  # the row is read again, and is a view of the whole batch's logits
        except Error:
            raise
        except Exception as fault:
            raise Error(f"{name} raised {fault!r}") from fault
        try:
            result = np.asarray(given)
        except (TypeError, ValueError, RuntimeError):
            result = np.asarray(None)
        size = self.sampler.size
        if not result.ndim or isinstance(given, np.ma.MaskedArray):
            found = "None" if given is None else f"{type(given).__name__}, not an array of logits"
        elif result.dtype.kind != "f":
            found = f"{result.dtype} values"
        elif result.shape not in (logits.shape, logits[:size].shape):
            found = f"the shape {list(result.shape)} for {len(logits)} logits"
        elif (peak := result[:size].max()) == -np.inf and not may_forbid_all:
            raise constraints.DeadEnd(f"{name} forbids every token", "allow one, such as an end token")
        elif peak < np.inf or not logits[:size].max() < np.inf:  # in the second case, the sampler blames the model
            return result.astype(np.promote_types(result.dtype, np.float32), copy=False)
        else:
            found = f"{peak} for token {result[:size].argmax()}"
        raise Error(f"{name} gave {found}", FORM)


def new_sampler(lane: Executor, sampling: Sampling, prompt: list[int], size: int | None = None) -> Sampler:
    return Sampler(sampling, prompt, size, lane.backend.drawer if isinstance(lane.backend, DrawsTokens) else None)


def logprobs_in(row: np.ndarray | Sampled, token: int, top: int) -> TokenLogprobs:
    if not isinstance(row, Sampled):
        return token_logprobs(row, token, top)
    if not math.isfinite(row.largest):
        raise not_finite(row.likeliest, row.largest)
    total = row.largest + math.log(row.sum)
    return TokenLogprobs(token, row.logit - total, tuple((other, logit - total) for other, logit in row.top))
