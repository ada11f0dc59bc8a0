"""The prefix cache: finished sequences, from which a request can start where one of them agrees with it.

Tokens are compared only by the hashes of whole blocks. So nothing that a client can see or time depends on how much
of a block it has right, and it cannot find out another's prompt token by token.
"""

from __future__ import annotations

import bisect
import hashlib
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ..state.sequence import Sequence

if TYPE_CHECKING:
    from .task import Task

MOST_PREFIXES = 64
MOST_BYTES = 1 << 30  # where the lane has no budget
BLOCK = 16  # tokens


def whole_blocks(count: int) -> int:
    """How many of `count` tokens lie in whole blocks."""
    return count - count % BLOCK


def with_new_blocks(hashes: list[bytes], tokens: list[int]) -> list[bytes]:
    """Extends `hashes` in place. Hash `n` stands for hash 0, which is the request's key, and the first `n` blocks."""
    for end in range(len(hashes) * BLOCK, len(tokens) + 1, BLOCK):
        hashes.append(hashlib.sha256(hashes[-1] + array("i", tokens[end - BLOCK : end]).tobytes()).digest())
    return hashes


class Prefix(NamedTuple):
    hashes: list[bytes]  # of at least the blocks that the sequence has consumed
    sequence: Sequence
    has_state: bool = True  # as a running task may not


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
        ours, most = task.hashes, task.reusable // BLOCK
        place, wanted = slice(1), ours[:1]  # a hash that a better prefix must have: most fail on it at once
        candidates: list[Prefix | Task] = [*self._kept, *running]
        for index, prefix in enumerate(candidates):
            if prefix.hashes[place] == wanted and prefix.has_state:
                common = BLOCK * _common_blocks(prefix.hashes, ours, min(prefix.sequence.pos // BLOCK, most))
                agreed = max(agreed, common)
                if (pos := prefix.sequence.cheap_rollback(common, len(task.tokens))) > usable:
                    best, usable, place = (index, prefix), pos, slice(pos // BLOCK + 1, pos // BLOCK + 2)
                    wanted = ours[place]
                    if usable == most * BLOCK:
                        break
        if best is None or not (usable or task.start.calls or task.start.adapter):
            return Match(None, agreed)
        if best[0] < len(self._kept):
            self._kept.append(self._kept.pop(best[0]))
        sequence = best[1].sequence.fork()
        sequence.rollback(usable)  # which also lets go of pages that a running request has reserved
        return Match(sequence, agreed)

    def add(self, task: Task) -> None:
        """A new prefix replaces the cached prefixes that it extends."""
        sequence = task.furthest_state()
        hashes = task.hashes[: sequence.pos // BLOCK + 1]
        if len(hashes) == 1 and not (task.start.calls or task.start.adapter):
            return
        kept = [x for x in self._kept if hashes[len(x.hashes) - 1 : len(x.hashes)] != x.hashes[-1:]]
        self._kept = [*kept, Prefix(hashes, sequence)][-MOST_PREFIXES:]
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


def _common_blocks(first: list[bytes], second: list[bytes], most: int) -> int:
    return bisect.bisect(range(1, most + 1), False, key=lambda block: first[block] != second[block])
