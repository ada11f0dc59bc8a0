"""Independent calls of one step, packed into batches with no padding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.ir.affine import evaluate
from lanec.ir.interpreter import row_counts
from lanec.ir.plan import Signature

from ..backends.base import Segment
from .arguments import as_arguments
from .executor import Executor

Arguments = tuple[np.ndarray, ...]
MOST_STATES = 16  # in one batch of a step that writes state


def call_batch(lane: Executor, step: str, calls: Iterable[Sequence[Any]]) -> list[Any]:
    signature = lane.signature(step)
    lane.backend.refuse_draft(step)
    if step in ("decode", "prefill"):
        raise Error(f"`{step}` needs a sequence to continue", "use `lane.decode`, or a sequence's own methods")
    listed = list(calls) if isinstance(calls, Iterable) else [calls]
    if not all(isinstance(values, tuple) for values in listed):
        raise Error("each call must be a tuple of arguments", f'such as `lane.call("{step}", [(x,), (y,)])`')
    with lane.lock:
        checked = [as_arguments(step, signature.params, values, lane.adopt) for values in listed]
    results = list[Any]()
    for group in batches_of(lane, step, checked):
        with lane.lock:  # other threads may run between batches
            results += _apart(signature, group, lane.widening(partial(_run, lane, step, group)))
    return results


def _run(lane: Executor, step: str, group: list[Arguments]) -> list[np.ndarray]:
    shared = lane.backend.new_state() if lane.written[step] == "none" else None
    segments = [Segment(shared or lane.backend.new_state(), args) for args in group]
    results = lane.abortable(partial(lane.backend.run, step, segments))
    lane.underflow.after(step, segments[0].state, 0)
    return results


def batches_of(lane: Executor, step: str, calls: list[Arguments]) -> Iterator[list[Arguments]]:
    """A call with more rows than a batch should have runs alone."""
    signature, most_calls = lane.signature(step), lane.chunk if lane.written[step] == "none" else MOST_STATES
    group: list[Arguments] = []
    rows = 0
    for args in calls:
        own = max(row_counts(signature.params, args).values(), default=1)
        if group and (rows + own > lane.chunk or len(group) == most_calls):
            yield group
            group, rows = [], 0
        group.append(args)
        rows += own
    if group:
        yield group


def _apart(signature: Signature, calls: list[Arguments], results: list[np.ndarray]) -> Iterator[Any]:
    """Each call's part of a batch's results."""
    ports = signature.results[: len(signature.results) - len(signature.captured)]
    starts = [0] * len(ports)
    for index, args in enumerate(calls):
        own = []
        for number, port in enumerate(ports):
            if not port.shape or isinstance(port.shape[0], int):
                own.append(results[number][index, ...])
                continue
            start = starts[number]
            starts[number] += max(0, evaluate(port.shape[0], row_counts(signature.params, args)))
            own.append(results[number][start : starts[number], ...])
        yield tuple(own) if len(own) > 1 else own[0] if own else None
