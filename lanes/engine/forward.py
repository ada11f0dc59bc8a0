"""One forward pass with its sampling: tasks go in, and tokens come out, wherever they are chosen."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..backends.budget import OutOfMemory
from ..backends.optional import DeviceSampling
from ..state.sequence import feed
from .chooser import Choice
from .task import Task


def forward(batch: list[Task]) -> list[Iterable[Choice]]:
    """Runs the tasks' rows together. If it raises, no sequence has changed."""
    logits = np.asarray(feed(*zip(*(rows for task in batch for rows in task.rows), strict=True)))
    choices, end = list[Iterable[Choice]](), 0
    for task in batch:
        start, end = end, end + sum(count for _, _, count in task.rows)
        choices.append(task.choose(logits[start:end]))
    return choices


def forward_alone(task: Task, prefill: bool, burst: bool) -> Iterable[Choice]:
    """A task that has the forward pass to itself may use the program's own `prefill`, or let the device run ahead."""
    sequence, tokens, logits_rows = task.rows[0]
    if prefill:
        return task.choose(np.asarray(sequence.prefill(tokens))[None])
    if burst and task.on_device and (most := task.room_ahead()) and (choices := _run_ahead(task, most)):
        return choices
    if len(tokens) == len(task.rows) == 1:  # the quickest call
        return task.choose(np.asarray(sequence.decode(tokens[0]))[None][:logits_rows])
    return forward([task])[0]


def _run_ahead(task: Task, most: int) -> list[Choice]:
    """The tokens that the device fed back to itself are a draft that is all accepted, up to the text's end."""
    sampler = task.chooser.sampler
    try:
        chosen = task.sequence.run_ahead(task.tokens[-1], most, DeviceSampling(**sampler.hand_over()))
    except OutOfMemory:
        chosen = []
    for token in chosen:
        sampler.saw(token)
    # A step that failed may lie past the text's end, so the host takes over and finds out.
    task.on_device, task.draft = bool(chosen), chosen[:-1]
    return [(token, None) for token in chosen]
