"""Keeps a sequence's state in step with its history, through failed calls and rollbacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from lanec.ir.errors import Error

from .backends.base import OutOfMemory, State
from .history import Call, History, Stretch

if TYPE_CHECKING:
    from .lane import Lane

Result = TypeVar("Result")


class Timeline:
    """Whoever uses it holds the lane's lock."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.pos = 0
        self.state: State | None = None  # none: it must be rebuilt from the history
        self._history: History | None = History(lane.backend.snapshot_bytes)

    @property
    def history(self) -> History:
        if self._history is None:
            raise Error("this sequence is closed", "start another with `lane.sequence()`")
        return self._history

    def present(self) -> State:
        if self.state is None:
            snapshot, calls = self.history.replay()
            state = snapshot.fork() if snapshot else self.lane.backend.new_state()
            state.frees = not self.history.out_of_place
            for call in calls:
                self.lane.execute([state], [call])
            self.state = state
        return self.state

    def ready(self) -> State:
        """The present state, about to be written."""
        state = self.state or self.present()
        assert self._history is not None
        self._history.snapshot_if_due(state, self.pos)
        return state

    def copy(self, other: Timeline) -> None:
        self.state, self._history, self.pos = other.present().fork(), other.history.fork(), other.pos

    def essentials(self) -> list[Stretch]:
        """What `load` needs. The last is the present."""
        return [*self.history.essentials(), Stretch(self.present(), self.pos)]

    def load(self, stretches: list[Stretch]) -> None:
        *past, present = stretches
        self.history.load(past)
        self.state, self.pos = present.state, present.pos
        self.present().frees = not self.history.out_of_place

    def rollback(self, pos: int) -> None:
        by_truncation, self.pos = self.history.cut(pos), pos
        self._undo(by_truncation)

    def keep_all_rows(self) -> None:
        """A call at another position may read any row, so those behind a window are brought back, and kept."""
        if (self.lane.backend.windowed or self.present().floor) and not self.history.out_of_place:
            self.history.out_of_place, self.state = True, None
            self.history.shed()

    def close(self) -> None:
        self.state = self._history = None

    def _take_back(self, call: Call) -> None:
        self.pos = call.pos
        self.history.cut(call.pos)
        if self.lane.backend.written[call.step] != "none":
            self._undo(call.appends)

    def _undo(self, by_truncation: bool) -> None:
        """Other state is rebuilt when it is next needed, so that an interrupt takes effect at once."""
        state, self.state = self.state, None
        if state and by_truncation and self.pos >= state.floor and not self.history.out_of_place:
            state.truncate(self.pos)
            self.state = state


def advance(timelines: Sequence[Timeline], calls: Sequence[Call], run: Callable[..., Result], *more: object) -> Result:
    """Makes one call on each, by `run(states, calls, *more)`: all of them, or none. Snapshots give way to them."""
    while True:
        try:
            states = [*map(Timeline.ready, timelines)]
            try:
                results = timelines[0].lane.abortable(partial(run, states, calls, *more))
                for timeline, call in zip(timelines, calls, strict=True):
                    if timeline._history and (call.tokens or not call.appends):
                        timeline._history.record(call)
                    timeline.pos += call.tokens
                return results
            except BaseException:
                for timeline, call in zip(timelines, calls, strict=True):
                    timeline._take_back(call)
                states.clear()  # half-written state holds memory that the next try needs
                raise
        except OutOfMemory:
            if not sum(timeline.history.shed() for timeline in timelines):
                raise
