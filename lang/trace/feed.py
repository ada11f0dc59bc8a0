"""What the host computes on each call, to make a graph's parameters from the call's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


class Feed:
    """Values are numbered in order. Each is the next argument, or a function of the list of earlier values."""

    def __init__(self) -> None:
        self._steps: list[Callable[[list[Any]], Any] | None] = []
        self.parameters: list[int] = []

    def add(self, step: Callable[[list[Any]], Any] | None = None) -> int:
        self._steps.append(step)
        return len(self._steps) - 1

    @property
    def is_identity(self) -> bool:
        return not any(self._steps) and len(self._steps) == len(self.parameters)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        given = iter(arguments)
        for step in self._steps:
            values.append(step(values) if step else next(given))
        return [values[number] for number in self.parameters]
