"""One forward pass with its sampling: tasks go in, and tokens come out, wherever they are chosen."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

import numpy as np

from ..backends.optional import Sampled
from ..state.drafts import check_drafts
from ..state.sampled import feed_and_sample, prefill_and_sample, run_ahead
from ..state.sequence import Sequence, feed
from .chooser import Choice
from .task import Task

Choices = dict[Task, Iterable[Choice]]


def forward(batch: list[Task], alone: bool) -> Choices:
    """Runs the tasks' rows together. If it raises, no sequence has changed. `alone`: no other request is waiting."""
    task = batch[0]
    sequence, tokens, logits_rows = task.rows[0]
    if sequence.lane.burst:
        return _on_device(batch, alone)
    if task.prefills:
        return {task: task.choose([np.asarray(sequence.prefill(tokens))])}
    if task.unsplit:
        return {task: task.choose([np.asarray(sequence.prefill(tokens))] * logits_rows)}
    if len(batch) == len(task.rows) == len(tokens) == 1:  # the quickest call
        return {task: task.choose([np.asarray(sequence.decode(tokens[0]))] * logits_rows)}
    run = check_drafts if any(task.draft for task in batch) else feed
    return _shared_out(batch, np.asarray(run(*_columns(batch))))


def _on_device(batch: list[Task], alone: bool) -> Choices:
    task, rows = batch[0], [row for task in batch for row in task.sampling()]
    if task.prefills or task.unsplit:
        return {task: task.choose(prefill_and_sample(task.sequence, task.rows[0][1], rows))}
    if alone and task.runs_ahead and (most := task.room_ahead()) > 1 and rows[0]:
        if chosen := run_ahead(task.sequence, task.tokens[-1], most, rows[0]):
            task.burst = True
            return {task: task.choose(chosen)}
        task.runs_ahead = False
    run = check_drafts if any(task.draft for task in batch) else feed_and_sample
    return _shared_out(batch, run(*_columns(batch), rows))


def _columns(batch: list[Task]) -> tuple[tuple[Sequence, ...], tuple[list[int], ...], tuple[int, ...]]:
    sequences, tokens, logits_rows = zip(*(rows for task in batch for rows in task.rows), strict=True)
    return sequences, tokens, logits_rows


def _shared_out(batch: list[Task], results: Iterable[np.ndarray | Sampled]) -> Choices:
    rows, choices = iter(results), Choices()
    for task in batch:
        choices[task] = task.choose([*islice(rows, sum(count for *_, count in task.rows) - len(task.draft))])
        task.checked.extend(islice(rows, len(task.draft)))
    return choices
