"""Forward passes that check drafts. A sequence consumes a drafted token only when it is confirmed."""

from __future__ import annotations

from collections.abc import Sequence as Listed
from typing import cast

import numpy as np

from lanec.base.errors import CacheOverflow, Error

from ..backends.base import Segment, State
from ..backends.budget import OutOfMemory
from ..backends.optional import Rescans, RowSampling, Samples
from .calls import Call
from .lookahead import Lookahead
from .sampled import Rows
from .sequence import Sequence, consume


class DraftFailed(Error):
    """A draft may be the cause, so the forward pass must run without it before anything is widened or freed."""


def takes_drafts(sequence: Sequence) -> bool:
    """After a call at another position, rows run one at a time, and truncation undoes nothing."""
    return not sequence._timeline.history.out_of_place


def check_drafts(
    sequences: Listed[Sequence],
    tokens: Listed[list[int]],
    logits_rows: Listed[int],
    rows: Listed[RowSampling | None] | None = None,
) -> Rows | np.ndarray:
    """`feed`, or with `rows` `feed_and_sample`, in which each sequence consumes only its first token."""
    lane, timelines = sequences[0].lane, [sequence._timeline for sequence in sequences]
    fed = [np.array(some, np.int32) for some in tokens]
    aheads: list[Lookahead | None] = []

    def run(states: Listed[State], calls: Listed[Call]) -> Rows | np.ndarray:
        segments = []
        for timeline, ahead, state, some, count in zip(timelines, aheads, states, fed, logits_rows, strict=True):
            segments.append(Segment(ahead.state if ahead else state, (some,), timeline.pos, count))
            if ahead:
                timeline.run_ahead(ahead)
        records = [ahead.record if ahead else None for ahead in aheads]
        try:
            if rows is not None:
                return cast(Samples, lane.backend).sample("decode", segments, rows)
            if any(records):
                return cast(Rescans, lane.backend).run_recorded(segments, records)[0]
            return lane.backend.run("decode", segments)[0]
        except (CacheOverflow, OutOfMemory):
            raise DraftFailed("a draft overflowed the KV cache, or the device's memory") from None

    with lane.lock:
        lane.widening(lambda: [timeline.ready() for timeline in timelines])
        try:
            for timeline, some in zip(timelines, fed, strict=True):
                aheads.append(Lookahead(lane, timeline.ready(), timeline.pos, some) if len(some) > 1 else None)
        except OutOfMemory:
            for ahead in filter(None, aheads):
                ahead.cancel()
            raise DraftFailed("a draft does not fit the memory") from None
        return consume(sequences, "decode", [some[:1] for some in fed], run)


def confirm(sequence: Sequence, pos: int, token: int) -> bool:
    """Consumes a token at no cost, if the sequence is at `pos` and its state has run ahead through that token."""
    with sequence.lane.lock:
        return sequence._timeline.confirm(pos, token)


def reject(sequence: Sequence, may_set_back: bool = False) -> None:
    """Undoes the drafted tokens that were not confirmed.

    Where that would replay the confirmed ones, it may set the sequence back instead, so that they join a later pass.
    """
    with sequence.lane.lock:
        sequence._timeline.settle(may_set_back and sequence.lane.replays_drafts)
