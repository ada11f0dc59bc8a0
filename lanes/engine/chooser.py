"""From a row of logits to a token: a request's logits processors, its constraint and its sampler, in that order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from lanec.base.errors import Error

from ..text import constraints
from ..text.logprobs import TokenLogprobs, token_logprobs
from ..text.sampling import Sampler

LogitsProcessor = Callable[[list[int], np.ndarray], Any]  # all ids so far and the next token's logits, giving logits
Choice = tuple[int, TokenLogprobs | None]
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

    @property
    def needs_logits(self) -> bool:
        """Whether a device's sampler would not do."""
        extras = self.constraint is not None or self.logprobs is not None
        return extras or bool(self.processors) or self.sampler.sampling.shifts

    @property
    def grammar(self) -> constraints.Constraint | None:
        """The constraint, if it is a schema's or a grammar's and not a caller's own."""
        return self.constraint if type(self.constraint) is constraints.Constraint else None

    def choose(self, ids: list[int], logits: np.ndarray) -> Choice:
        allowed = self.processed(ids, logits) if self.processors else logits
        if self.constraint is not None and self.grammar:
            allowed = self.constraint.mask(allowed)
        elif self.constraint is not None:
            allowed = self._checked("the constraint's `mask`", self.constraint.mask, allowed)
        token = self.sampler.sample(allowed)
        return token, None if self.logprobs is None else token_logprobs(logits, token, self.logprobs)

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
