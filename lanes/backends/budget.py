"""Counts the bytes that a lane's sequences hold, against a limit."""

from __future__ import annotations

from lanec.base.errors import Error


class OutOfMemory(Error):
    """State needs more than the lane's budget, or than the machine will give."""


class Budget:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0


class Charge:
    """Some bytes of a budget, which has them back when this is dropped."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: Budget, size: int) -> None:
        self._budget, self.size = budget, 0
        if budget.limit is not None and budget.used + size > budget.limit:
            used = f"{budget.used:,} of the budget of {budget.limit:,}"
            message = f"state needs {size:,} more bytes, and {used} are in use"
            raise OutOfMemory(message, "raise `memory`, close some sequences, or shorten them")
        self.size = size
        budget.used += size

    def refund(self, size: int) -> None:
        self.size -= size
        self._budget.used -= size

    def __del__(self) -> None:
        self.refund(self.size)
