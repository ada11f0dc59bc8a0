"""A request at work: its sequence, the tokens that it has yet to consume, and what it makes of logits."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lanec.weights.adapters import Adapter

from ..state.sequence import Sequence
from ..text import constraints
from ..text.answer import Answer
from ..text.logprobs import TokenLogprobs, token_logprobs
from .masks import Constraint, masked
from .prefixes import BLOCK, whole_blocks, with_new_blocks
from .request import Request

if TYPE_CHECKING:
    from ..lane import Lane
    from .speculation import Guesser

MOST_SCORED_ROWS = 64  # of a prompt in one pass, since each brings a row of logits
SNAPSHOT_STRIDE = 2 * BLOCK  # tokens of an answer; each snapshot copies the recurrent state once


class Start(NamedTuple):
    """What comes before a prompt. Requests with equal keys have equal state here, and may share it."""

    adapter: Adapter | None
    calls: tuple[tuple[str, tuple[Any, ...]], ...]
    key: bytes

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


class LateToken(NamedTuple):
    """A token that joins the answer once its grammar has caught up, since it may be the last."""

    constraint: constraints.Constraint
    scores: TokenLogprobs | None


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
        size: int | None,
    ) -> None:
        """Ids from `size` on pad the vocabulary."""
        self.request, self.answer, self.start = request, answer, start
        self.marks: list[int] = []  # positions ahead that other requests may want to start from, in order
        self.next_snapshot: int | None = None  # a position in its answer, for state that truncation cannot undo
        self.late: LateToken | None = None  # while it has one, it sits out the passes
        self.guesser: Guesser | None = None
        self.begun = False
        self._constraint, self._logprobs, self._prompt_logprobs = constraint, logprobs, prompt_logprobs
        self.family = constraint.family if isinstance(constraint, constraints.Constraint) else None
        self._size = size
        self._snapshot: Sequence | None = None
        request.tokens = answer.tokens
        if prompt_logprobs is not None:
            request.prompt_logprobs.append(None)

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt's, and then the answer's. A task that waits holds no second copy of its prompt."""
        return list(self.answer.prompt)

    @cached_property
    def hashes(self) -> list[bytes]:
        return with_new_blocks([self.start.key], self.tokens)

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
        if self.sequence.lane.thresholds:
            self.sequence.expect(len(self.tokens))
        pos = self.sequence.pos
        while self.marks and self.marks[0] <= pos:
            if self.marks.pop(0) == pos:
                self.sequence.checkpoint()
        end = min(len(self.tokens), pos + rows, *self.marks[:1])
        if self.next_snapshot is not None and pos >= self.next_snapshot:
            if pos == self.next_snapshot:
                self._snapshot = self.sequence.fork()
            self.next_snapshot = pos - pos % SNAPSHOT_STRIDE + SNAPSHOT_STRIDE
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
            if answer.finish or self.late or right == len(share.guess) or self.tokens[-1] != share.guess[right]:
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

    def resume(self) -> str:
        """Gives the text of its late token."""
        assert self.late is not None
        scores, self.late = self.late.scores, None
        return self._add(scores)

    def furthest_state(self) -> Sequence:
        """The sequence or its snapshot, whichever can start a later request further on."""
        sequence, snapshot = self.sequence, self._snapshot
        usable = sequence.cheap_rollback(whole_blocks(sequence.pos), sequence.pos)
        return snapshot if snapshot and snapshot.pos > usable else sequence

    def shed(self) -> bool:
        """Frees its snapshots, and takes no more. Tells whether there were any."""
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            self.next_snapshot = None
        return self.sequence.shed() or snapshot is not None

    def release(self) -> None:
        """Gives up its state. It can run again, from its tokens."""
        vars(self).pop("sequence", None)
        self.guesser = self._snapshot = None

    def _choose(self, logits: np.ndarray) -> str:
        answer, constraint = self.answer, self._constraint
        token = answer.sampler.sample(logits if constraint is None else masked(constraint, logits, self._size))
        if token in answer.ends:
            return answer.add(token)
        scores = None if self._logprobs is None else token_logprobs(logits, token, self._logprobs)
        self.tokens.append(token)
        if not len(self.tokens) % BLOCK:
            with_new_blocks(self.hashes, self.tokens)
        if type(constraint) is constraints.Constraint:
            if not constraint.accept_if_quick(token):
                self.late = LateToken(constraint, scores)
                return ""
        elif constraint is not None:
            constraint.accept(token)
        return self._add(scores)

    def _add(self, scores: TokenLogprobs | None) -> str:
        if scores:
            self.request.logprobs.append(scores)
        return self.answer.add(self.tokens[-1], last=self._constraint is not None and self._constraint.finished)
