"""A request at work: its sequence, the tokens that it has yet to consume, and what it makes of logits."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from ..adapters import Adapter
from ..sequence import Sequence
from ..text.answer import Answer
from ..text.logprobs import token_logprobs
from .request import Request

if TYPE_CHECKING:
    from ..lane import Lane
    from .speculation import Guesser

MOST_SCORED_ROWS = 64  # of a prompt in one pass, since each brings a row of logits


class Constraint(Protocol):
    @property
    def finished(self) -> bool: ...

    def mask(self, logits: np.ndarray, /) -> np.ndarray: ...

    def accept(self, token: int, /) -> None: ...


class Start(NamedTuple):
    """What comes before a prompt. Equal keys give equal state."""

    adapter: Adapter | None
    calls: tuple[tuple[str, tuple[Any, ...]], ...]
    key: Hashable

    def sequence(self, lane: Lane) -> Sequence:
        sequence = lane.sequence()
        if self.adapter:
            sequence.adapt(self.adapter)
        for step, args in self.calls:
            sequence.call(step, *args)
        sequence.checkpoint()
        return sequence


class Share(NamedTuple):
    """A task's rows in one pass."""

    task: Task
    known: list[int]
    guess: list[int]
    wanted: int  # how many of the last rows must give logits
    before: Sequence | None = None  # where to return if a guess is wrong, for state that truncation cannot undo


class Task:
    sequence: Sequence  # while it runs

    def __init__(
        self,
        request: Request,
        answer: Answer,
        start: Start,
        constraint: Constraint | None,
        logprobs: int | None,
        prompt_logprobs: int | None,
    ) -> None:
        self.request, self.answer, self.start, self.key = request, answer, start, start.key
        self.tokens = list(answer.prompt)  # then the answer's
        self.marks: list[int] = []  # positions ahead that other requests may want to start from, in order
        self.guesser: Guesser | None = None
        self.begun = False
        self._constraint, self._logprobs, self._prompt_logprobs = constraint, logprobs, prompt_logprobs
        request.tokens = answer.tokens
        if prompt_logprobs is not None:
            request.prompt_logprobs.append(None)

    @property
    def has_state(self) -> bool:
        return hasattr(self, "sequence")

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.sequence.pos

    @property
    def scoring(self) -> bool:
        """Whether some of the prompt's log-probabilities are still to come."""
        return 0 < len(self.request.prompt_logprobs) < self.request.prompt_tokens

    @property
    def reusable(self) -> int:
        """How many of its tokens need give no logits."""
        return len(self.request.prompt_logprobs if self.scoring else self.tokens) - 1

    def share(self, rows: int) -> Share:
        """Its next known tokens, up to `rows` of them."""
        pos = self.sequence.pos
        while self.marks and self.marks[0] <= pos:
            if self.marks.pop(0) == pos:
                self.sequence.checkpoint()
        end = min(len(self.tokens), pos + rows, *self.marks[:1])
        if self.scoring:
            end = min(end, self.reusable + MOST_SCORED_ROWS)
        return Share(self, self.tokens[pos:end], [], max(0, end - self.reusable))

    def take(self, share: Share, logits: np.ndarray) -> str:
        """Reads the logits of its share, and gives the new text. A guess stands only if the sampler chooses it."""
        answer, pieces, right = self.answer, [], 0
        for row in logits:
            if self.scoring:
                scores = self.request.prompt_logprobs
                scores.append(token_logprobs(row, self.tokens[len(scores)], self._prompt_logprobs or 0))
                continue
            pieces.append(self._choose(row) if answer.left else answer.end())
            if answer.finish or right == len(share.guess) or self.tokens[-1] != share.guess[right]:
                break
            right += 1
        if right < len(share.guess):
            if share.before:  # the tokens that stood are consumed again, beside the next one
                self.sequence = share.before
            else:
                self.sequence.rollback(self.sequence.pos - len(share.guess) + right)
        if share.guess and self.guesser:
            self.guesser.learn(len(share.guess), right)
        return "".join(pieces)

    def release(self) -> None:
        """Gives up its state. It can run again, from its tokens."""
        vars(self).pop("sequence", None)
        self.guesser = None

    def _choose(self, logits: np.ndarray) -> str:
        answer, constraint = self.answer, self._constraint
        token = answer.sampler.sample(constraint.mask(logits) if constraint else logits)
        if token in answer.ends:
            return answer.add(token)
        if constraint:
            constraint.accept(token)
        if self._logprobs is not None:
            self.request.logprobs.append(token_logprobs(logits, token, self._logprobs))
        self.tokens.append(token)
        return answer.add(token, last=constraint is not None and constraint.finished)
