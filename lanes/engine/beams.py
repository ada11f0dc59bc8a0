"""Beam search. Each beam is a fork of its parent, and a row of the loop's forward passes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lanec.base.errors import Error

from ..backends.optional import RowSampling, Sampled
from ..state.sequence import Sequence
from ..text.answer import Answer
from ..text.constraints import DeadEnd
from ..text.logprobs import log_total, top_logits
from .chooser import Choice, Chooser
from .prompts import Start
from .task import Task, expect

MOST_BEAMS = 256


class Beam(NamedTuple):
    score: float  # the sum of its tokens' log-probabilities
    tokens: tuple[int, ...]
    sequence: Sequence  # its parent's, until it has consumed its last token


class BeamSearch(Task):
    """The task's own sequence stays at the prompt's end, and no token is chosen until the search is over.

    A finished beam's score is divided by its length, to the power `length_penalty`.
    """

    def __init__(self, answer: Answer, chooser: Chooser, start: Start, width: int, length_penalty: float) -> None:
        super().__init__(answer, chooser, start)
        self._width, self._length_penalty = width, length_penalty
        self._children_each = width + len(answer.ends)  # enough that `width` of one beam's go on
        self._beams: list[Beam] = []  # those that have yet to consume their last token
        self._candidates: list[Beam] = []  # the children of the others
        self._finished: list[tuple[float, tuple[int, ...]]] = []

    def plan(self, most: int) -> int:
        if not self._beams:
            return super().plan(most)
        self.rows, self._known = [(beam.sequence, [beam.tokens[-1]], 1) for beam in self._beams[:most]], 0
        for beam in self._beams[:most]:
            if beam.sequence.pos == (length := self.pos + len(beam.tokens)):  # its step was interrupted
                beam.sequence.rollback(length - 1)
            expect(beam.sequence, length)
        return len(self.rows)

    def sampling(self) -> list[RowSampling | None]:
        row = RowSampling(token=0, size=self.chooser.sampler.size, top=self._children_each, ranks_padding=False)
        return [None if self.chooser.needs_logits else row] * sum(count for *_, count in self.rows)

    def choose(self, rows: Iterable[np.ndarray | Sampled]) -> Iterator[Choice]:
        if not (logits := list(rows)) or not self.answer.left:
            return
        parents = self._beams[: len(logits)] or [Beam(0.0, (), self.sequence.fork())]
        del self._beams[: len(logits)]
        for parent, row in zip(parents, logits, strict=True):
            self._candidates += self._children(parent, row)
        if not self._beams and not self._select():
            yield from ((token, None) for token in self._finished[0][1])

    def release(self) -> None:
        """A search that is preempted starts again."""
        self._beams, self._candidates, self._finished = [], [], []
        super().release()

    def _children(self, parent: Beam, row: np.ndarray | Sampled) -> Iterator[Beam]:
        """As in transformers, processors get log-probabilities."""
        if not math.isfinite(total := row.largest + math.log(row.sum) if isinstance(row, Sampled) else log_total(row)):
            raise Error("the model gave logits that are not finite", "check the weights, or use a wider format")
        if isinstance(row, Sampled):
            likeliest = row.top
        else:
            if self.chooser.processors:
                row = self.chooser.processed([*self.tokens, *parent.tokens], row - total, may_forbid_all=True)
                total = 0.0
            likeliest = top_logits(row[: self.chooser.sampler.size], self._children_each)
        for token, logit in likeliest:
            if logit > -math.inf:
                yield Beam(parent.score + logit - total, (*parent.tokens, token), parent.sequence)

    def _select(self) -> bool:
        """Makes the best candidates the next beams. Tells whether the search goes on."""
        candidates, self._candidates = sorted(self._candidates, key=lambda beam: -beam.score), []
        if not candidates and not self._finished:
            raise DeadEnd("`logits_processors` forbid every token of every beam", "allow one, such as an end token")
        if not candidates:
            return False
        width, ends, length = self._width, self.answer.ends, len(candidates[0].tokens)
        scale, last = length**-self._length_penalty, length == self.answer.left
        over = [(beam.score * scale, beam.tokens) for beam in candidates[:width] if last or beam.tokens[-1] in ends]
        self._finished = finished = sorted(self._finished + over, key=lambda entry: -entry[0])[:width]
        beams = [] if last else [beam for beam in candidates if beam.tokens[-1] not in ends][:width]
        if not beams or (len(finished) == width and beams[0].score * scale <= finished[-1][0]):
            return False
        taken = set()
        for beam in beams:  # a parent's first child takes its sequence over, which spares the copy of a page
            self._beams.append(beam._replace(sequence=beam.sequence.fork()) if beam.sequence in taken else beam)
            taken.add(beam.sequence)
        return True
