"""The prefix cache: finished sequences, from which a request can start where one of them agrees with it.

Tokens are compared only by the hashes of whole blocks. So nothing that a client can see or time depends on how much
of a block it has right, and it cannot find out another's prompt token by token.
"""

from __future__ import annotations

import bisect
import hashlib
import sys
from array import array
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ..state.sequence import Sequence

MOST_PREFIXES = 64
MOST_BYTES = 1 << 30  # where the lane has no budget
BLOCK = 16  # tokens
PROMPT_TAIL = 8  # tokens at a prompt's end that a chat template may write otherwise on the next turn
SNAPSHOT_STRIDE = 2 * BLOCK  # tokens of an answer; each snapshot copies the recurrent state once


def whole_blocks(count: int) -> int:
    """How many of `count` tokens lie in whole blocks."""
    return count - count % BLOCK


def with_new_blocks(hashes: list[bytes], tokens: list[int]) -> list[bytes]:
    """Extends `hashes` in place. Hash `n` stands for hash 0, which is the request's key, and the first `n` blocks."""
    for end in range(len(hashes) * BLOCK, len(tokens) + 1, BLOCK):
        hashes.append(hashlib.sha256(hashes[-1] + array("i", tokens[end - BLOCK : end]).tobytes()).digest())
    return hashes


class Hashed(Protocol):
    """A cached prefix, or a running task."""

    @property
    def hashes(self) -> list[bytes]:
        """Of at least the blocks that the sequence has consumed."""

    @property
    def sequence(self) -> Sequence: ...


class Prefix(NamedTuple):
    hashes: list[bytes]
    sequence: Sequence


class Snapshots:
    """Of a running request whose state truncation cannot undo, at the positions where later ones may start."""

    def __init__(self, pos: int, agreed: int, prompt_end: int, new_turn: bool = False) -> None:
        """The snapshot before a `new_turn` outlasts the tool calls that follow, however many they are. At the user's
        next message, templates and clients drop the reasoning of all of them, so the prompt changes from there on."""
        before_answer = whole_blocks(prompt_end - PROMPT_TAIL)
        self._marks = sorted(mark for mark in {agreed, before_answer} if mark > pos or mark == before_answer)
        self._lasting = before_answer if new_turn else None
        self.due = prompt_end + -prompt_end % SNAPSHOT_STRIDE  # the next in the answer; a forward pass must end there
        self._latest: Sequence | None = None  # in the answer

    def take_due(self, sequence: Sequence, end: int) -> int:
        """Takes any that is due before a forward pass up to `end`. Gives where that pass must end."""
        pos = sequence.pos
        while self._marks and self._marks[0] <= pos:
            if self._marks.pop(0) == pos:
                sequence.checkpoint(lasting=pos == self._lasting)
        if pos >= self.due:
            if pos == self.due:
                self._latest = sequence.fork()
            self.due = pos - pos % SNAPSHOT_STRIDE + SNAPSHOT_STRIDE
        return min([end, *self._marks[:1]])

    def furthest(self, sequence: Sequence) -> Sequence:
        """The sequence or the latest snapshot, whichever can start a later request further on."""
        usable = sequence.cheap_rollback(whole_blocks(sequence.pos), sequence.pos)
        return self._latest if self._latest and self._latest.pos > usable else sequence

    def shed(self) -> bool:
        """Frees the latest, and then takes no more. Tells whether there was one."""
        latest, self._latest = self._latest, None
        if latest:
            self.due = sys.maxsize
        return latest is not None


class PrefixCache:
    """`has_work` says that calls came before a prompt, so that its state is worth having even at position 0."""

    def __init__(self, budgeted: bool) -> None:
        self._budgeted = budgeted
        self._kept: list[Prefix] = []  # the least recently used first

    def __len__(self) -> int:
        return len(self._kept)

    def match(
        self, hashes: list[bytes], reusable: int, length: int, running: Iterable[Hashed], has_work: bool
    ) -> tuple[Sequence | None, int]:
        """A fork that holds as many as possible of the first `reusable` of `length` tokens.

        Also the most tokens that any prefix shares, which may be more than its state can return to.
        """
        best, usable, agreed, most = None, -1, 0, reusable // BLOCK
        place, needed = slice(1), hashes[:1]  # a hash that a better prefix must have: most fail on it at once
        candidates: list[Hashed] = [*self._kept, *running]
        for index, prefix in enumerate(candidates):
            if prefix.hashes[place] == needed:
                common = BLOCK * _common_blocks(prefix.hashes, hashes, min(prefix.sequence.pos // BLOCK, most))
                agreed = max(agreed, common)
                if (pos := prefix.sequence.cheap_rollback(common, length)) > usable:
                    best, usable, place = (index, prefix), pos, slice(pos // BLOCK + 1, pos // BLOCK + 2)
                    needed = hashes[place]
                    if usable == most * BLOCK:
                        break
        if best is None or not (usable or has_work):
            return None, agreed
        if best[0] < len(self._kept):
            self._kept.append(self._kept.pop(best[0]))
        sequence = best[1].sequence.fork()
        sequence.rollback(usable)  # which also lets go of pages that a running request has reserved
        return sequence, agreed

    def add(self, hashes: list[bytes], sequence: Sequence, has_work: bool) -> None:
        """Takes the sequence's state over. A new prefix replaces the cached prefixes that it extends."""
        hashes = hashes[: sequence.pos // BLOCK + 1]
        if len(hashes) == 1 and not has_work:
            return
        moved = Sequence(sequence.lane)
        moved.swap(sequence)
        kept = [x for x in self._kept if hashes[len(x.hashes) - 1 : len(x.hashes)] != x.hashes[-1:]]
        self._kept = [*kept, Prefix(hashes, moved)][-MOST_PREFIXES:]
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
