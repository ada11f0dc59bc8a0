"""Counts the bytes that a lane's sequences hold, against a limit that several lanes may share."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from lanec.base.errors import Error

POLL_SECONDS = 0.01  # between looks at memory that other lanes hold
Result = TypeVar("Result")


class OutOfMemory(Error):
    """State needs more than the lane's budget, or than the machine will give."""


class Crowded(OutOfMemory):
    """State would fit the budget, but for what other lanes hold. The lane needs `needed` bytes in all."""

    needed = 0


class Budget:
    """A lane that is crowded out frees its work's state, and claims room. Others start nothing until it has had it.

    So no lane waits for memory while it holds some that another is waiting for.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0
        self.others: Sequence[Budget] = ()  # those that count against the same limit
        self.evict: Callable[[], bool] = lambda: False  # frees some cached state, on any thread; tells whether it did
        self._claims: dict[object, int] = {}  # the bytes that each claimant needs, the earliest first

    def make_room(self, needed: int) -> bool:
        """Whether this lane may hold `needed` bytes. The lane that holds most gives up its cached state first."""
        while self.limit is not None and needed + sum(other.used for other in self.others) > self.limit:
            before = self.used
            if not any(one.evict() for one in sorted([self, *self.others], key=lambda one: -one.used)):
                return False
            needed -= before - self.used
        return True

    def claim(self, claimant: object, needed: int) -> None:
        self._claims[claimant] = needed

    def withdraw(self, claimant: object) -> None:
        self._claims.pop(claimant, None)

    def admits(self, claimant: object) -> bool:
        """Whether new work may start: nobody has a claim, or the earliest is this one's and has room."""
        first, needed = next(iter(self._claims.copy().items()), (claimant, 0))
        return first is claimant and self.make_room(needed)

    def patiently(self, work: Callable[[], Result], check: Callable[[], None]) -> Result:
        """Does the work again whenever it is crowded out. `check` raises to end the wait."""
        while True:
            try:
                while not self.admits(work):
                    check()
                    time.sleep(POLL_SECONDS)
            finally:
                self.withdraw(work)
            try:
                return work()
            except Crowded as error:
                self.claim(work, error.needed)


def share(budgets: Sequence[Budget], limit: int) -> None:
    claims: dict[object, int] = {}
    for budget in budgets:
        budget.limit, budget._claims = limit, claims
        budget.others = [other for other in budgets if other is not budget]


class Charge:
    """Some bytes of a budget, which has them back when this is dropped."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: Budget, size: int) -> None:
        self._budget, self.size = budget, 0
        if budget.limit is not None and budget.used + size > budget.limit:
            used = f"{budget.used:,} of the budget of {budget.limit:,}"
            message = f"state needs {size:,} more bytes, and {used} are in use"
            raise OutOfMemory(message, "raise `memory`, close some sequences, or shorten them")
        if budget.others and not budget.make_room(budget.used + size):
            raise _crowded(budget.used + size)
        self.size = size
        budget.used += size

    def refund(self, size: int) -> None:
        self.size -= size
        self._budget.used -= size

    def __del__(self) -> None:
        self.refund(self.size)


def _crowded(needed: int) -> Crowded:
    error = Crowded(f"state needs {needed:,} bytes, and other models hold too much of the budget", "raise `memory`")
    error.needed = needed
    return error
