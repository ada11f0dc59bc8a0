"""One call of a step, as a history keeps it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanec.ir.lora import LOAD_STEP

from ..backends.budget import Budget, Charge

CALL_BYTES = 512  # what Python takes for a call's record, and for each of its arrays


class Call(NamedTuple):
    step: str
    args: tuple[np.ndarray, ...]  # of `decode`: just the tokens
    at: int | None  # the position that `decode` or `prefill` was given
    pos: int  # the sequence's, before the call
    tokens: int  # how many the call consumed
    appends: bool  # the call wrote only paged rows from `pos` on, so that truncation undoes it
    charge: Charge | None = None

    @property
    def cost(self) -> int:
        """The cost of replaying the call, if truncation cannot undo it."""
        return 0 if self.appends else max(1, self.tokens)

    @property
    def size(self) -> int:
        return self.charge.size if self.charge else 0

    def charged(self, budget: Budget) -> Call:
        """The context bounds the calls that consume tokens, and only the budget those that a history keeps besides."""
        if self.tokens or self.appends:
            return self
        arrays = () if self.step == LOAD_STEP else self.args  # an adapter's are its own
        return self._replace(charge=Charge(budget, CALL_BYTES + sum(CALL_BYTES + x.nbytes for x in arrays)))

    def until(self, pos: int) -> Call:
        kept = min(self.tokens, pos - self.pos)
        return self._replace(args=(self.args[0][:kept], *self.args[1:]), tokens=kept) if kept < self.tokens else self
