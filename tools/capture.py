"""One step's intermediates, by name."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lanec.base.checks import names, whole
from lanec.lanes.lane import Lane
from lanec.lanes.model.model import Model

from .step_calls import TIMED_ROWS, StepCalls
from .workload import random_tokens


def capturing(model: Model, patterns: str | Iterable[str]) -> Lane:
    return Lane(replace(model, options=replace(model.options, capture=names("capture", patterns))))


def capture(
    model: Model, patterns: str | Iterable[str], tokens: Sequence[int] | None = None, depth: int = 0
) -> dict[str, np.ndarray]:
    """The intermediates of the last token's step. Without `tokens`, of the step after `depth` seeded tokens."""
    lane = capturing(model, patterns)
    *before, last = tokens or random_tokens(lane, whole("depth", depth, 0, lane.context - 1) + 1)
    with lane.sequence() as sequence:
        if before:
            sequence.prefill(before)
        sequence.decode(last)
        return sequence.captured


def capture_step(model: Model, patterns: str | Iterable[str], calls: StepCalls) -> dict[str, np.ndarray]:
    """The intermediates of one call of a step other than `decode`."""
    lane = capturing(model, patterns)
    step = calls.chosen(lane)
    with lane.sequence() as sequence:
        sequence.call(step, *calls.arguments(lane, step, TIMED_ROWS))
        return sequence.captured


def summary(array: np.ndarray) -> dict[str, Any]:
    """The statistics are of the finite elements."""
    finite = array[np.isfinite(array)].astype(np.float64)
    values = finite if finite.size else np.array(math.nan)
    return {
        "type": f"{array.dtype}{list(array.shape)}",
        "min": float(values.min()),
        "max": float(values.max()),
        "mean": float(values.mean()),
        "rms": math.sqrt(np.square(values).mean()),
        "not_finite": array.size - finite.size,
    }
