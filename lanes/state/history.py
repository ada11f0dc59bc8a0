"""A sequence's calls and a few snapshots of its state: enough to return to any earlier point."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from lanec.base.errors import Error

from ..backends.base import State
from .calls import Call
from .executor import Executor

SNAPSHOT_EVERY = 256  # tokens or calls
MOST_SNAPSHOTS = 8
LARGEST_SNAPSHOT = 256 << 20  # bytes; with larger state, replays start from the beginning
SMALL_RUN = 32 << 10  # bytes of calls at one position that are not worth a snapshot


def checked_call(lane: Executor, step: str, args: tuple[np.ndarray, ...], at: int | None, pos: int) -> Call:
    if type(step) is not str or step not in lane.written:
        lane.signature(step)  # it refuses a step that the program lacks
    if at is None:
        lane.backend.refuse_draft(step)
    written, count = lane.written[step], 0 if at is None else len(args[0])
    if at is not None and not 0 <= at <= lane.context - count:
        message = f"{count} token(s) at position {at} do not fit the context of {lane.context}"
        raise Error(f"{message}: they need {at + count}" if at >= 0 else message, "raise `context`, or pass fewer")
    tokens = count if at == pos else 0
    return Call(step, args, at, pos, tokens, written == "none" or (written == "paged" and tokens > 0))


@dataclass
class HistorySegment:
    """A snapshot, and the calls that came after it."""

    state: State | None  # none: a new sequence's
    pos: int
    calls: list[Call] = field(default_factory=list)
    cost: int = 0  # of replaying those calls that truncation cannot undo
    size: int = 0  # the bytes that its calls are charged
    pinned: bool = False  # the calls that led to the snapshot are forgotten
    asked: bool = False  # someone expects to return here
    lasting: bool = False  # it is the last to give way to newer snapshots

    def pop(self) -> Call:
        call = self.calls.pop()
        self.cost, self.size = self.cost - call.cost, self.size - call.size
        return call


class History:
    def __init__(self, snapshot_bytes: int, forgets: bool) -> None:
        """Unless it `forgets`, a history keeps every call, so that all of them can run again."""
        self._segments = [HistorySegment(None, 0)]
        self._snapshots = snapshot_bytes <= LARGEST_SNAPSHOT
        self._forgets = forgets
        self._run = 0  # the bytes of the calls at the present position, after the first
        self.out_of_place = False  # a call has written rows at another position, which truncation would lose

    def fork(self) -> History:
        other = copy.copy(self)
        other._segments = [replace(segment, calls=list(segment.calls)) for segment in self._segments]
        return other

    def record(self, call: Call) -> None:
        last = self._segments[-1]
        if call.tokens:
            self._run = 0
        elif last.calls and not last.calls[-1].tokens:
            self._run += call.size
        last.calls.append(call)
        self.out_of_place |= call.at is not None and not call.tokens
        if not call.appends:
            last.cost, last.size = last.cost + call.cost, last.size + call.size

    def snapshot_if_due(self, state: State, pos: int) -> None:
        last = self._segments[-1]
        due = last.cost >= SNAPSHOT_EVERY and self._snapshots
        if self._forgets and ((due and last.pos == pos) or (self._run and self._run > SMALL_RUN + state.size)):
            self._pin(state, pos)
        elif due:
            self.snapshot(state, pos)

    def _pin(self, state: State, pos: int) -> None:
        """No rollback can land among the calls at one position, so a stream of them takes constant memory."""
        last, self._run = self._segments[-1], 0
        while last.calls and not last.calls[-1].tokens:
            last.pop()
        self._segments[len(self._segments) - (last.pos == pos) :] = [HistorySegment(state.fork(), pos, pinned=True)]

    def snapshot(self, state: State, pos: int, asked: bool = False) -> None:
        segments = self._segments
        if not segments[-1].calls:
            segments[-1].asked |= asked
            return
        segments[-1].calls, self._run = _joined(segments[-1].calls), 0
        segments.append(HistorySegment(state.fork(), pos, asked=asked))
        spare = [index for index in range(1, len(segments) - 1) if not segments[index].pinned]
        if len(spare) >= MOST_SNAPSHOTS:
            worth = {
                i: (segments[i].lasting, segments[i].asked, segments[i - 1].cost + segments[i].cost) for i in spare
            }
            self._drop(min(spare, key=worth.__getitem__))

    def prefer_last(self) -> None:
        for segment in self._segments:
            segment.lasting = segment is self._segments[-1]

    def shed(self) -> bool:
        """Drops the snapshots that a replay can make again, and takes no more. Tells whether there were any."""
        dropped = self._drop_spare()
        self._snapshots &= not dropped
        return dropped

    def start_over(self, convert: Callable[[State], State]) -> None:
        """For when the calls would now give other state. Only the snapshots that they cannot make again stay."""
        self._drop_spare()
        for segment in self._segments:
            segment.state = segment.state and convert(segment.state)

    def _drop_spare(self) -> bool:
        spare = [index for index, segment in enumerate(self._segments) if index and not segment.pinned]
        for index in reversed(spare):
            self._drop(index)
        return bool(spare)

    def tokens(self) -> list[int]:
        calls = (call for segment in self._segments for call in segment.calls if call.tokens)
        return [token for call in calls for token in call.args[0].tolist()]

    def call_across(self, pos: int) -> Call | None:
        """The call that consumed the tokens on both sides of `pos`, if one did."""
        calls = (call for segment in self._segments for call in segment.calls)
        return next((call for call in calls if call.pos < pos < call.pos + call.tokens), None)

    @property
    def size(self) -> int:
        """The bytes that the calls are charged."""
        return sum(segment.size for segment in self._segments)

    def has_run(self, step: str) -> bool:
        """The calls before a pinned snapshot are forgotten, so they may have been any."""
        return any(segment.pinned or any(call.step == step for call in segment.calls) for segment in self._segments)

    def last_snapshot(self, pos: int) -> int:
        """The position of the last snapshot that is not past `pos`."""
        return max(segment.pos for segment in self._segments if segment.pos <= pos)

    @property
    def snapshots(self) -> int:
        return sum(segment.state is not None for segment in self._segments)

    def essentials(self) -> list[HistorySegment]:
        """All calls, and only the snapshots that they cannot make again. Runs of `decode` are joined."""
        bare = self.fork()
        bare.shed()
        return [replace(segment, calls=_joined(segment.calls)) for segment in bare._segments]

    def load(self, essentials: list[HistorySegment]) -> None:
        self._segments = []
        for segment in essentials:
            self._segments.append(HistorySegment(segment.state, segment.pos, pinned=segment.state is not None))
            for call in segment.calls:
                self.record(call)

    def _drop(self, index: int) -> None:
        dropped = self._segments.pop(index)
        self._segments[index - 1].calls += dropped.calls
        self._segments[index - 1].cost += dropped.cost
        self._segments[index - 1].size += dropped.size

    def cut(self, pos: int) -> bool:
        """Forgets the tokens from `pos` on, and the calls after them. Tells whether truncation undoes all that."""
        appends = True
        while self._segments[-1].pos > pos:
            dropped = self._segments.pop()
            appends &= not dropped.pinned and all(call.appends for call in dropped.calls)
        last = self._segments[-1]
        while last.calls and last.calls[-1].pos + last.calls[-1].tokens > pos:
            call, self._run = last.pop(), 0
            appends &= call.appends
            if call.pos < pos:
                self.record(call.until(pos))
        return appends

    def replay(self) -> tuple[State | None, list[Call]]:
        """The last snapshot and the calls since, with runs of `decode` joined."""
        return self._segments[-1].state, _joined(self._segments[-1].calls)


def _joined(calls: list[Call]) -> list[Call]:
    runs: list[list[Call]] = []
    for call in calls:
        if runs and all(c.step == "decode" and c.tokens for c in (call, runs[-1][-1])):
            runs[-1].append(call)
        else:
            runs.append([call])
    return [
        run[0]._replace(args=(np.concatenate([c.args[0] for c in run]),), tokens=sum(c.tokens for c in run))
        if run[1:]
        else run[0]
        for run in runs
    ]
