"""Beam search. Each beam is a fork of its parent, and all of them decode in one pass."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error

from ..state.sequence import Sequence, decode_batch
from ..text.generation import Generation
from ..text.logprobs import log_total
from ..text.sampling import Sampling, check_between, largest

MOST_BEAMS = 256


class Beam(NamedTuple):
    score: float  # the sum of its tokens' log-probabilities
    tokens: tuple[int, ...]
    sequence: Sequence  # its parent's, until it has consumed its last token


class Search(NamedTuple):
    """A finished beam's score is divided by its length, to the power `length_penalty`."""

    width: int
    length_penalty: float

    @staticmethod
    def checked(beams: int, length_penalty: float, sampling: Sampling, stop: object) -> Search | None:
        """None for one beam, which needs no search."""
        check_between("length_penalty", length_penalty, -10, 10)
        if whole("beams", beams, 1, MOST_BEAMS) == 1:
            return None
        usual = vars(Sampling())
        changed = [name for name, value in vars(sampling).items() if name != "seed" and value != usual[name]]
        for name in changed + ["stop"] * bool(stop):
            raise Error(f"beam search cannot follow `{name}`", "leave one of them out")
        return Search(beams, length_penalty)

    def best(
        self, start: Sequence, logits: np.ndarray, most: int, ends: Collection[int], size: int | None
    ) -> tuple[int, ...]:
        """The best tokens after `start`, which gave `logits` and does not change. Ids from `size` on are padding."""
        lane, beams, rows = start.lane, [Beam(0.0, (), start.fork())], logits[None]
        finished: list[tuple[float, tuple[int, ...]]] = []
        for length in range(1, most + 1):
            candidates = sorted(self._children(beams, rows, len(ends), size), key=lambda beam: -beam.score)
            scale = length**-self.length_penalty
            over = [beam for beam in candidates[: self.width] if length == most or beam.tokens[-1] in ends]
            finished += [(beam.score * scale, beam.tokens) for beam in over]
            finished = sorted(finished, key=lambda entry: -entry[0])[: self.width]
            beams = [beam for beam in candidates if beam.tokens[-1] not in ends][: self.width * (length < most)]
            if not beams or (len(finished) == self.width and beams[0].score * scale <= finished[-1][0]):
                break
            del candidates, over  # they hold the sequences of beams that have lost
            beams = list(_with_own_sequences(beams))
            rows = np.asarray(
                decode_batch(lane, [beam.sequence for beam in beams], [beam.tokens[-1] for beam in beams])
            )
        return finished[0][1]

    def _children(self, beams: list[Beam], rows: np.ndarray, ends: int, size: int | None) -> Iterator[Beam]:
        """Enough of each beam's likeliest that `width` of them go on."""
        for beam, row in zip(beams, rows, strict=True):
            total, known = log_total(row), row[:size]
            if not np.isfinite(total):
                raise Error("the model gave logits that are not finite", "check the weights, or use a wider format")
            count = min(self.width + ends, len(known))
            ids = largest(known, count)
            for token in ids[np.argsort(-known[ids], kind="stable")[:count]].tolist():
                yield Beam(beam.score + float(known[token]) - total, (*beam.tokens, token), beam.sequence)


def _with_own_sequences(beams: list[Beam]) -> Iterator[Beam]:
    """A parent's first child takes its sequence over, which spares the copy of a page."""
    taken = set()
    for beam in beams:
        yield beam._replace(sequence=beam.sequence.fork()) if beam.sequence in taken else beam
        taken.add(beam.sequence)


class SearchedGeneration(Generation):
    """No token is known until the search ends, so the first piece takes all of the time."""

    def __init__(self, search: Search, sequence: Sequence, *arguments: Any, **options: Any) -> None:
        super().__init__(sequence, *arguments, **options)
        self._search, self._start = search, sequence
        self._found: Iterator[int] = iter(())

    def _first_token(self, logits: np.ndarray) -> int:
        tokenizer = self._start.lane.optional_tokenizer  # type: ignore[attr-defined]
        size = tokenizer.size if tokenizer else None
        best = self._search.best(self._start, np.asarray(logits), self._answer.left, self._answer.ends, size)
        self._found = iter(best)
        return next(self._found)

    def _next_token(self) -> int:
        return next(self._found) if self.tokens else super()._next_token()
