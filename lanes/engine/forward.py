"""One forward pass with its sampling: tasks go in, and tokens come out, wherever they are chosen."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..backends.budget import OutOfMemory
from ..backends.optional import DeviceSampling
from ..state.sequence import feed
from .chooser import Choice
from .task import Task


def forward(batch: list[Task], alone: bool) -> dict[Task, Iterable[Choice]]:
    """Runs the tasks' rows together. If it raises, no sequence has changed. `alone`: no other request is waiting."""
    task = batch[0]
    if len(batch) == len(task.rows) == 1:
        sequence, tokens, logits_rows = task.rows[0]
        if task.prefills:
            return {task: task.choose([np.asarray(sequence.prefill(tokens))])}
        if task.on_device and alone and (most := task.room_ahead()) and (chosen := _run_ahead(task, most)):
            return {task: chosen}
        if len(tokens) == 1:  # the quickest call
            return {task: task.choose([np.asarray(sequence.decode(tokens[0]))] * logits_rows)}
    logits = iter(np.asarray(feed(*zip(*(rows for task in batch for rows in task.rows), strict=True))))
    return {task: task.choose([next(logits) for *_, count in task.rows for _ in range(count)]) for task in batch}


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
