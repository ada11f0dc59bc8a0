"""Keeps finished sequences, so that a request can start where one of them agrees with it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ..sequence import Sequence
from .task import Task

MOST_PREFIXES = 64
MOST_BYTES = 1 << 30  # where the lane has no budget
TAIL = 8  # tokens


class Prefix(NamedTuple):
    key: Hashable
    tokens: list[int]  # at least those that the sequence has consumed
    sequence: Sequence


class Match(NamedTuple):
    sequence: Sequence | None  # a fork, rolled back to where it is of use
    agreed: int  # the most tokens that any prefix shares, which may be more than its state can return to


class Prefixes:
    def __init__(self, budgeted: bool) -> None:
        self._budgeted = budgeted
        self._kept: list[Prefix] = []  # the least recently used first

    def __len__(self) -> int:
        return len(self._kept)

    def match(self, task: Task, running: Iterable[Task]) -> Match:
        best, usable, agreed = None, -1, 0
        tail, wanted = slice(0), list[int]()  # tokens that a better prefix must have: most fail on these at once
        candidates: list[Prefix | Task] = [*self._kept, *running]
        for index, prefix in enumerate(candidates):
            if prefix.tokens[tail] == wanted and prefix.key == task.key:
                common = common_length(prefix.tokens, task.tokens, min(prefix.sequence.pos, task.reusable))
                agreed = max(agreed, common)
                if common > usable and (pos := prefix.sequence.cheap_rollback(common)) > usable:
                    best, usable, tail = (index, prefix), pos, slice(max(0, pos + 1 - TAIL), pos + 1)
                    wanted = task.tokens[tail]
                    if usable == task.reusable:
                        break
        if best is None or not (usable or task.start.calls or task.start.adapter):
            return Match(None, agreed)
        if best[0] < len(self._kept):
            self._kept.append(self._kept.pop(best[0]))
        sequence = best[1].sequence.fork()
        sequence.rollback(usable)  # which also lets go of pages that a running request has reserved
        return Match(sequence, agreed)

    def add(self, task: Task) -> None:
        """It takes the place of those that it continues."""
        new = Prefix(task.key, task.tokens[: task.sequence.pos], task.sequence)
        kept = [x for x in self._kept if x.key != new.key or not begin_alike(new.tokens, x.tokens, len(x.tokens))]
        self._kept = [*kept, new][-MOST_PREFIXES:]
        if not self._budgeted:
            excess = sum(prefix.sequence.size for prefix in self._kept) - MOST_BYTES
            while excess > 0 and len(self._kept) > 1:
                excess -= self._kept.pop(0).sequence.size

    def evict(self) -> bool:
        """Drops the least recently used, if there is one."""
        found = bool(self._kept)
        del self._kept[:1]
        return found

    def clear(self) -> None:
        self._kept.clear()


def begin_alike(first: list[int], second: list[int], count: int) -> bool:
    """Whether both begin with the same `count` tokens. Lists that do not, nearly always differ in the last few."""
    tail = slice(max(0, count - TAIL), count)
    return len(first) >= count and first[tail] == second[tail] and first[:count] == second[:count]


def common_length(first: list[int], second: list[int], most: int) -> int:
    """By halving, since lists compare far faster than a loop runs."""
    low, high = 0, most
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
