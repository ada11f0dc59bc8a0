"""Runs whole texts through a decoder that embeds or reranks, packed into batches, and pools each one's states."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from ..engine.text_lane import TextLane
from ..state.batched import MOST_STATES
from ..state.sequence import Sequence as TokenSequence
from ..state.sequence import feed


@dataclass
class _Running:
    sequence: TokenSequence
    tokens: list[int]
    rest: tuple[Any, ...]  # the pooling step's other arguments
    states: list[np.ndarray] = field(default_factory=list)

    @property
    def left(self) -> int:
        return len(self.tokens) - self.sequence.pos


def pooled_results(lane: TextLane, step: str, calls: Sequence[tuple[Any, ...]], only_last: bool) -> Iterator[Any]:
    """`step` for each call, with the states of its tokens, or of the last one, in place of the tokens."""
    waiting = deque((np.asarray(tokens).tolist(), tuple(rest)) for tokens, *rest in calls)
    running: list[_Running] = []
    with ExitStack() as stack:
        stack.callback(_close, running)
        start = stack.enter_context(lane.sequence())
        if only_last and len(waiting) > 1 and not lane.thresholds:  # a reranker's pairs begin alike
            columns = zip(*(tokens[:-1] for tokens, _ in waiting), strict=False)
            if shared := [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]:
                start.prefill(shared)
        while waiting or running:
            while waiting and len(running) < MOST_STATES and sum(text.left for text in running) < lane.chunk:
                running.append(_Running(start.fork(), *waiting.popleft()))
                running[-1].sequence.expect(len(running[-1].tokens))
            _advance(running, lane.chunk, only_last)
            done = [text for text in running if not text.left]
            results = lane.call(step, [(np.concatenate(text.states), *text.rest) for text in done])
            _close(done)
            del running[: len(done)]
            yield from results


def _close(texts: list[_Running]) -> None:
    for text in texts:
        text.sequence.close()


def _advance(running: list[_Running], room: int, only_last: bool) -> None:
    """One forward pass. Only the last text can be left unfinished, since it is the one that filled the batch."""
    pieces, rows = [], []
    for text in running:
        count = min(text.left, room)
        room -= count
        pieces.append(text.tokens[text.sequence.pos :][:count])
        rows.append(int(count == text.left) if only_last else count)
    states = np.asarray(feed([text.sequence for text in running], pieces, rows))
    for text, own in zip(running, np.split(states, np.cumsum(rows)[:-1]), strict=True):
        text.states.append(own)
