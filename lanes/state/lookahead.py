"""State that has run ahead of its sequence, through a draft, and the ways back from there."""

from __future__ import annotations

from functools import partial
from typing import cast

import numpy as np

from ..backends.base import Segment, State
from ..backends.budget import OutOfMemory
from ..backends.optional import Rescans, ScanRecord
from .executor import Executor


class Lookahead:
    """`state` consumes `tokens` from `start` on. All but the first are drafted, and may not stand.

    Pages return by truncation. Recurrent state returns by running its scans again, or else the whole of `decode`.
    """

    def __init__(self, lane: Executor, state: State, start: int, tokens: np.ndarray) -> None:
        """Takes all the memory that the forward pass and the return need. After `OutOfMemory`, nothing is lost."""
        self.start, self.tokens = start, tokens
        self._before = state if lane.replays_drafts else None
        self.state = state.fork() if lane.replays_drafts else state
        self.record: ScanRecord | None = None
        if not (lane.truncates or lane.replays_drafts):
            self.record = cast(Rescans, lane.backend).new_record(len(tokens))
        try:
            lane.backend.reserve(self.state, start, len(tokens))
        except OutOfMemory:
            self.cancel()
            raise

    def cancel(self) -> None:
        """Before the forward pass: gives back the pages that only the draft needs."""
        if not self._before:
            self.state.truncate(self.start + 1)

    def state_at(self, lane: Executor, pos: int) -> State:
        """The state after the tokens before `pos`, once only. At `start`, the forward pass may have failed."""
        state, record = self._before or self.state, self.record
        segment = Segment(state, (self.tokens[: pos - self.start],), self.start, 0)
        if self._before:
            self.state = state  # a replay needs the memory
            if pos > self.start:
                lane.abortable(partial(lane.backend.run, "decode", [segment]))
            return state
        state.truncate(pos)
        if record:
            lane.abortable(partial(cast(Rescans, lane.backend).rescan, segment, record))
        return state
