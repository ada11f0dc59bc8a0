"""A sequence's calls and a few snapshots of its state: enough to return to any earlier point."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from .backends.base import State

SNAPSHOT_EVERY = 256  # tokens or calls
MOST_SNAPSHOTS = 8
LARGEST_SNAPSHOT = 256 << 20  # bytes; with larger state, replays start from the beginning


class Call(NamedTuple):
    step: str
    args: tuple[np.ndarray, ...]  # of `decode`: just the tokens
    at: int | None  # the position that `decode` or `prefill` was given
    pos: int  # the sequence's, before the call
    tokens: int  # how many it consumed
    appends: bool  # it wrote only paged rows from `pos` on, so that truncation undoes it

    def until(self, pos: int) -> Call:
        kept = min(self.tokens, pos - self.pos)
        return self._replace(args=(self.args[0][:kept], *self.args[1:]), tokens=kept) if kept < self.tokens else self


@dataclass
class Stretch:
    """A snapshot, and the calls that came after it."""

    state: State | None  # none: a new sequence's
    pos: int
    calls: list[Call] = field(default_factory=list)
    cost: int = 0  # of replaying those calls that truncation cannot undo
    pinned: bool = False  # the calls that led to the snapshot are forgotten


class History:
    def __init__(self, snapshot_bytes: int) -> None:
        self._stretches = [Stretch(None, 0)]
        self._snapshots = snapshot_bytes <= LARGEST_SNAPSHOT
        self.out_of_place = False  # a call has written rows at another position, which truncation would lose

    def fork(self) -> History:
        other = copy.copy(self)
        other._stretches = [replace(stretch, calls=list(stretch.calls)) for stretch in self._stretches]
        return other

    def record(self, call: Call) -> None:
        last = self._stretches[-1]
        last.calls.append(call)
        self.out_of_place |= call.at is not None and not call.tokens
        last.cost += 0 if call.appends else max(1, call.tokens)

    def snapshot_if_due(self, state: State, pos: int) -> None:
        stretches, last = self._stretches, self._stretches[-1]
        if last.cost < SNAPSHOT_EVERY or not self._snapshots:
            return
        if last.pos == pos:  # no rollback can land among these calls, so a stream of them takes constant memory
            stretches[-1] = Stretch(state.fork(), pos, pinned=True)
            return
        stretches.append(Stretch(state.fork(), pos))
        spare = [index for index in range(1, len(stretches) - 1) if not stretches[index].pinned]
        if len(spare) >= MOST_SNAPSHOTS:
            index = min(spare, key=lambda index: stretches[index - 1].cost + stretches[index].cost)
            dropped = stretches.pop(index)
            stretches[index - 1].calls += dropped.calls
            stretches[index - 1].cost += dropped.cost

    def cut(self, pos: int) -> bool:
        """Forgets the tokens from `pos` on, and the calls after them. Tells whether truncation undoes all that."""
        appends = True
        while self._stretches[-1].pos > pos:
            dropped = self._stretches.pop()
            appends &= not dropped.pinned and all(call.appends for call in dropped.calls)
        calls = self._stretches[-1].calls
        while calls and calls[-1].pos + calls[-1].tokens > pos:
            call = calls.pop()
            appends &= call.appends
            if call.pos < pos:
                calls.append(call.until(pos))
        return appends

    def replay(self) -> tuple[State | None, list[Call]]:
        """The last snapshot and the calls since, with runs of `decode` joined."""
        last = self._stretches[-1]
        runs: list[list[Call]] = []
        for call in last.calls:
            if runs and all(c.step == "decode" and c.tokens for c in (call, runs[-1][-1])):
                runs[-1].append(call)
            else:
                runs.append([call])
        joined = [
            run[0]._replace(args=(np.concatenate([c.args[0] for c in run]),)) if run[1:] else run[0] for run in runs
        ]
        return last.state, joined
