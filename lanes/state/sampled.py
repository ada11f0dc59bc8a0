"""Forward passes whose logits the device samples. They are for a lane whose `burst` is not 0."""

from __future__ import annotations

from collections.abc import Sequence as Listed
from typing import cast

import numpy as np

from lanec.base.errors import Error

from ..backends.base import Aborted, Segment, State
from ..backends.budget import OutOfMemory
from ..backends.optional import RowSampling, Sampled, Samples
from .calls import Call
from .sequence import Sequence, consume, segments_of

Rows = list[Sampled | np.ndarray]


class _StepFailed(Exception):
    """Not an `Error`, so that an overflow in a burst does not widen the KV cache."""


def feed_and_sample(
    sequences: Listed[Sequence], tokens: Listed[Listed[int]], logits_rows: Listed[int], rows: Listed[RowSampling | None]
) -> Rows:
    """`feed`, with one of `rows` for each logits row."""

    def run(states: Listed[State], calls: Listed[Call]) -> Rows:
        return _backend(sequences[0]).sample("decode", segments_of(states, calls, logits_rows), rows)

    return consume(sequences, "decode", tokens, run)


def prefill_and_sample(sequence: Sequence, tokens: list[int], rows: Listed[RowSampling | None]) -> Rows:
    """`Sequence.prefill`, with at most one row."""
    step = "prefill" if "prefill" in sequence.lane.steps else "decode"

    def run(states: Listed[State], calls: Listed[Call]) -> Rows:
        *earlier, last = sequence.lane.batches(states, calls)
        for segments in earlier:
            _backend(sequence).sample(step, segments, [])
        return _backend(sequence).sample(step, last, rows)

    return consume([sequence], step, [tokens], run)


def run_ahead(sequence: Sequence, token: int, most: int, row: RowSampling) -> list[Sampled]:
    """A burst: consumes a token, and then each that the device chooses but the last. Gives up to `most` choices.

    If a step fails, it consumes and gives none. That step may lie past the text's end, so single steps should find out.
    """
    lane = sequence.lane
    fed = np.full(min(most, lane.burst, 1 + lane.steady_tokens(sequence.pos + 1)), token, np.int32)

    def run(states: Listed[State], calls: Listed[Call]) -> list[Sampled]:
        lane.backend.reserve(states[0], calls[0].pos, len(fed))
        try:
            rows = _backend(sequence).sample("decode", [Segment(states[0], (fed[:1],), calls[0].at)], [row], len(fed))
        except (Aborted, OutOfMemory):
            raise
        except Error:
            raise _StepFailed from None
        chosen = cast(list[Sampled], rows)
        fed[1:] = [step.token for step in chosen[:-1]]  # the sequence's history keeps this array
        return chosen

    try:
        return consume([sequence], "decode", [fed], run)
    except (_StepFailed, OutOfMemory):
        return []


def _backend(sequence: Sequence) -> Samples:
    backend = sequence.lane.backend
    assert isinstance(backend, Samples)
    return backend
