"""Keeps a sequence's state in step with its history, through failed calls and rollbacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from lanec.base.errors import CacheOverflow, Error

from ..backends.base import State
from ..backends.budget import OutOfMemory
from .calls import Call
from .executor import Executor, Variant
from .history import History, HistorySegment, checked_call
from .lookahead import Lookahead

Result = TypeVar("Result")


class Timeline:
    """Whoever uses a timeline holds the lane's lock."""

    def __init__(self, lane: Executor) -> None:
        self.lane = lane
        self.pos = 0
        self.state: State | None = None  # none: it must be brought back from `_ahead`, or rebuilt from the history
        self._ahead: Lookahead | None = None
        self._history: History | None = History(lane.snapshot_bytes, forgets=not lane.thresholds)
        self.expected = 0  # the length that it is on its way to, if that is past `pos`
        self.variant = lane.variant(0)  # of its state and snapshots
        lane.close_with(self)

    @property
    def history(self) -> History:
        if self._history is None:
            self.lane.check_open()
            raise Error("this sequence is closed", "start another with `lane.sequence()`")
        return self._history

    @property
    def held(self) -> State | None:
        """The state that takes its memory now, which may have run ahead."""
        return ahead.state if (ahead := self._ahead) else self.state

    def present(self) -> State:
        return self.lane.widening(partial(self._state_for, 0))

    def _state_for(self, length: int) -> State:
        """The present state, as it is on the way to `length` tokens."""
        lane = self.lane
        if (variant := lane.variant(max(length, self.pos, self.expected))) != self.variant:
            self.state = self._ahead = None
            self.history.start_over(partial(lane.converted, variant=variant))
            self.variant = variant
        self.settle()
        if self.state is None:
            snapshot, calls = self.history.replay()
            state = snapshot.fork() if snapshot else lane.new_state(variant)
            state.in_order = not self.history.out_of_place
            for call in calls:
                lane.abortable(partial(lane.execute, [state], [call]))
            self.state = state
        return self.state

    def ready(self, call: Call | None = None) -> State:
        """The present state, about to be written."""
        state = self.state
        if state is None or self.lane.thresholds or self.lane.widened:
            state = self._state_for(self.pos + call.tokens if call else 0)
        assert self._history is not None
        self._history.snapshot_if_due(state, self.pos)
        return state

    def run_ahead(self, ahead: Lookahead) -> None:
        """The state is about to consume a draft."""
        self.state, self._ahead = None, ahead
        self.lane.ahead.add(self)

    def confirm(self, pos: int, token: int) -> bool:
        lane, ahead = self.lane, self._ahead
        if not ahead or pos != self.pos or self.variant.widened != lane.widened:
            return False
        if (rest := ahead.tokens[pos - ahead.start :])[0] != token:
            return False
        try:
            self.history.record(checked_call(lane, "decode", (rest[:1],), pos, pos))
            self.pos += 1
            if len(rest) == 1:
                self.state, self._ahead = ahead.state, None
        except BaseException:
            self.state, self._ahead, self.pos = None, None, pos
            self.history.cut(pos)
            raise
        return True

    def settle(self, set_back: bool = False) -> bool:
        """Undoes the rest of a draft, or with `set_back` its whole forward pass. Tells whether there was one."""
        ahead, self._ahead = self._ahead, None
        if ahead and self.variant.widened == self.lane.widened:
            if set_back:
                self.pos = ahead.start
                self.history.cut(ahead.start)
            with suppress(OutOfMemory):  # the history can rebuild it
                self.state = ahead.state_at(self.lane, self.pos)
        return ahead is not None

    def copy(self, other: Timeline) -> None:
        self.state, self._history = other.present().fork(), other.history.fork()
        self.pos, self.expected, self.variant = other.pos, other.expected, other.variant

    def essentials(self) -> list[HistorySegment]:
        """What `load` needs. The last is the present."""
        present = HistorySegment(self.present(), self.pos)
        return [*self.history.essentials(), present]

    def load(self, segments: list[HistorySegment], variant: Variant) -> None:
        """Without a state in the last, the calls make it."""
        *past, present = segments
        self.history.load(past)
        self.state, self.pos, self.variant = present.state, present.pos, variant
        self.present().in_order = not self.history.out_of_place

    def rollback(self, pos: int) -> None:
        self.settle()
        by_truncation, self.pos, self.expected = self.history.cut(pos), pos, 0
        self._undo(by_truncation)

    def keep_all_rows(self) -> None:
        """A call at another position may read any row, so those behind a window are brought back, and kept."""
        self.settle()
        if (self.lane.windowed or self.present().floor) and not self.history.out_of_place:
            self.history.out_of_place, self.state = True, None
            self.history.shed()
        self.present().in_order = False

    def close(self) -> None:
        self.state = self._ahead = self._history = None

    def _take_back(self, call: Call) -> None:
        if self._history is None:
            return
        self.pos = call.pos
        self._history.cut(call.pos)
        if self.lane.written[call.step] != "none":
            self._undo(call.appends)

    def _undo(self, by_truncation: bool) -> None:
        """Other state is rebuilt when it is next needed, so that an interrupt takes effect at once."""
        state, self.state = self.state, None
        if state and by_truncation and self.pos >= state.floor and not self.history.out_of_place:
            state.truncate(self.pos)
            self.state = state


def advance(timelines: Sequence[Timeline], calls: Sequence[Call], run: Callable[..., Result], *more: object) -> Result:
    """Makes one call on each, by `run(states, calls, *more)`: all of them, or none. Snapshots give way to them."""
    lane = timelines[0].lane
    while True:
        try:
            states = [*map(Timeline.ready, timelines, calls)]
            kept = calls if calls[0].tokens else [call.charged(lane.budget) for call in calls]
            try:
                results = lane.abortable(partial(run, states, calls, *more))
                if lane.underflow.unseen and not timelines[0]._ahead:
                    lane.underflow.after(calls[0].step, states[0], calls[0].pos + calls[0].tokens)
                for timeline, call in zip(timelines, kept, strict=True):
                    if timeline._history and (call.tokens or not call.appends):
                        timeline._history.record(call)
                    timeline.pos += call.tokens
                return results
            except BaseException:
                for timeline, call in zip(timelines, calls, strict=True):
                    timeline._take_back(call)
                del states[:], kept  # they hold memory that the next try needs
                raise
        except CacheOverflow as overflow:
            lane.widen(overflow)
        except OutOfMemory:
            if not (lane.drop_drafts() or sum(timeline.history.shed() for timeline in timelines)):
                raise
