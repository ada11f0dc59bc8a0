"""Runs a program's `draft` step ahead of a sequence."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from lanec.ir.drafts import DRAFT_STEP

from ..backends.base import Segment
from .timeline import Timeline


def drafts_after(timeline: Timeline, token: int, count: int) -> Iterator[list[np.ndarray]]:
    """Each call's results: its token, and any captured values. The calls write a fork, so there is nothing to undo."""
    lane, state = timeline.lane, timeline.present().fork()
    lane.backend.require_draft()
    for ahead, pos in enumerate(range(timeline.pos, min(timeline.pos + count, lane.context))):
        args = tuple(np.array(value, np.int32) for value in (token, pos, ahead))
        ran = lane.abortable(partial(lane.backend.run, DRAFT_STEP, [Segment(state, args, pos)]))
        results = [np.asarray(result) for result in ran]
        token = int(results[0][0])
        yield results
