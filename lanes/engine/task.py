"""A request inside the loop: its sequence, the tokens that it has yet to consume, and those chosen for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from lanec.base.errors import Error

from ..backends.budget import OutOfMemory
from ..backends.optional import RowSampling, Sampled
from ..state import drafts
from ..state.sequence import Sequence
from ..state.unsplit import run_end
from ..text import constraints
from ..text.answer import Answer
from .chooser import Choice, Chooser, logprobs_in
from .drafters import Drafter
from .prefixes import BLOCK, Snapshots, with_new_blocks
from .prompts import Start
from .request import Finish, Request

NewDrafters = tuple[Callable[[], Drafter], ...]
MOST_SCORED_ROWS = 64  # of a prompt in one forward pass, since each makes a row of logits
Rows = tuple[Sequence, list[int], int]  # a sequence, the tokens that it consumes, and how many of the last give logits


class Task:
    """Each forward pass takes it through `plan`, `choose`, `take` and `commit`.

    After a draft, `confirm` stands in for further passes, until `reject`.
    """

    sequence: Sequence  # while it has state

    def __init__(
        self,
        answer: Answer,
        chooser: Chooser,
        start: Start,
        prompt_logprobs: int | None = None,
        new_drafters: NewDrafters = (),
    ) -> None:
        self.request = Request(answer.prompt_tokens)
        self.answer, self.chooser, self.start = answer, chooser, start
        self.finish: Finish | None = None
        self.tokens: list[int] = []  # from its start on: a borrowed sequence's, the prompt's, and then those chosen
        self.hashes: list[bytes] = []  # of their blocks, if it uses the prefix cache
        self.pos = 0  # how many of them the sequence has consumed
        self.prompt_end = 0
        self.begun = False
        self.snapshots: Snapshots | None = None
        self.drafters: list[Drafter] = []
        self.prefills = False  # whether its next forward pass is `Sequence.prefill`, of the whole prompt
        self.unsplit = False  # whether it is `Sequence.prefill` of one run of the lane's `unsplit_token`
        self.runs_ahead = False  # whether a device may choose several of its tokens in one forward pass
        self.shortages: list[OutOfMemory] = []  # of its forward passes since the last that ran
        self.late: constraints.Constraint | None = None  # a grammar that must catch up before the task can go on
        self._late_choice: Choice | None = None
        self.new_drafters, self._top = new_drafters, prompt_logprobs or 0
        self.unscored = 0  # the prompt's tokens whose log-probabilities are still to come
        self._unshown: deque[tuple[Choice | None, str]] = deque()  # each with its text; an end token is None
        if prompt_logprobs is not None:
            self.unscored = len(answer.prompt) - 1
            self.request.prompt_logprobs.append(None)

        # Its part in the next forward pass:
        self.rows: list[Rows] = []
        self.draft: list[int] = []  # what the state runs through after the known tokens
        self.burst = False  # whether the device chooses several tokens, and the sequence consumes all but the last
        self._known = 0
        self.checked: deque[np.ndarray | Sampled] = deque()  # the row after each drafted token that is yet to stand

    @property
    def reusable(self) -> int:
        """How many of its tokens need give no logits."""
        return len(self.tokens) - 1 - self.unscored

    def list_tokens(self, hashed: bool) -> None:
        """Not before they are needed, so that a task that waits holds no second copy of its prompt."""
        if not self.tokens:
            borrowed = self.start.borrowed
            self.tokens = [*(borrowed.tokens if borrowed else ()), *self.answer.prompt]
            self.prompt_end = len(self.tokens)
            if hashed and not borrowed:
                self.hashes = with_new_blocks([self.start.key], self.tokens)

    def begin(self, sequence: Sequence) -> None:
        self.sequence, self.pos = sequence, sequence.pos
        self.drafters = [new() for new in self.new_drafters]

    def plan(self, most: int) -> int:
        """Puts up to `most` of its known tokens in `rows`, or an unsplit run, and gives their number."""
        sequence, pos, end = self.sequence, self.pos, len(self.tokens)
        if sequence.pos != pos:
            del self.sequence  # so that nothing rolls it back
            raise Error("the sequence changed while a request was continuing it", "end the request first, or fork it")
        if sequence.lane.thresholds:
            expect(sequence, end)
        reusable = end - 1 - self.unscored
        if end > pos + most and not self.prefills:
            end = pos + most
        if self.snapshots:
            end = self.snapshots.take_due(sequence, end)
        if self.unscored:
            end = min(end, reusable + MOST_SCORED_ROWS)
        if (token := sequence.lane.unsplit_token) is not None:
            end = self._around_runs(token, end)
        logits_rows = end - reusable if end > reusable and not self.answer.finish else 0
        self.rows, self._known = [(sequence, self.tokens[pos:end], logits_rows)], end - pos
        return self._known

    def _around_runs(self, token: int, end: int) -> int:
        """Where the next forward pass ends. Each run of this token in the prompt has a pass to itself."""
        pos, tokens = self.pos, self.tokens
        in_prompt = pos < self.prompt_end and not (self.prefills or self.unscored)
        self.unsplit = in_prompt and tokens[pos] == token
        if self.unsplit:
            return run_end(tokens, pos + 1, token)
        return tokens.index(token, pos, end) if in_prompt and token in tokens[pos:end] else end

    def room_ahead(self) -> int:
        """The most tokens that the next forward pass may choose. A task that was set back catches up first."""
        answer = self.answer
        if answer.finish or not answer.tokens or len(self.tokens) - self.pos > 1:
            return 0
        most = min(answer.left, 1 + self.sequence.lane.steady_tokens(len(self.tokens)))
        return min(most, self.snapshots.due - self.pos) if self.snapshots else most

    def room_for_draft(self) -> int:
        """A caller's sequence shows the intermediates of its last token, which a draft's forward pass would not."""
        sequence = self.sequence
        if self.start.borrowed and (sequence.lane.signatures["decode"].captured or not drafts.takes_drafts(sequence)):
            return 0
        return max(0, self.room_ahead() - 1)

    def add_draft(self, draft: list[int]) -> None:
        self.rows, self.draft = [(self.sequence, [self.tokens[-1], *draft], 1 + len(draft))], draft

    def confirm(self) -> Iterator[Choice] | None:
        """If the last token chosen is the draft's next, the sequence consumes it. Gives what follows, for `take`."""
        if self.answer.finish or self.late or not drafts.confirm(self.sequence, self.pos, self.tokens[-1]):
            return None
        self.pos += 1
        return self.choose([self.checked.popleft()])

    def reject(self) -> None:
        """A sequence of its own may be set back, to consume the tokens that stood beside the next one."""
        self.checked.clear()
        drafts.reject(self.sequence, may_set_back=not self.start.borrowed)
        if not self.start.borrowed:
            self.pos = self.sequence.pos

    def sampling(self) -> list[RowSampling | None]:
        """What a device is to do with each of its logits rows. The draft ends where a grammar cannot follow it."""
        sequence, tokens, count = self.rows[0]
        first = len(self.tokens) - self.unscored
        scored = self.tokens[first : first + count]
        rows: list[RowSampling | None] = [RowSampling(token=token, top=self._top) for token in scored]
        if count > len(rows):
            rows += self.chooser.sampling(len(self.answer.tokens), self.draft, sequence.lane)
        if extra := count - len(rows):
            self.rows, self.draft = [(sequence, tokens[:-extra], len(rows))], self.draft[:-extra]
        return rows

    def choose(self, rows: Iterable[np.ndarray | Sampled]) -> Iterator[Choice]:
        """A token for each row, and none before the last has been taken."""
        for row in rows:
            if self.unscored:
                self.request.prompt_logprobs.append(logprobs_in(row, self.tokens[-self.unscored], self._top))
                self.unscored -= 1
            elif self.answer.left:
                yield self.chooser.choose(self.tokens, row)

    def take(self, choices: Iterable[Choice]) -> None:
        answer = self.answer
        self.pos, self._known, self.prefills, self.unsplit = self.pos + self._known, 0, False, False
        for choice in choices:
            token = choice[0]
            if self.burst:
                self.pos = len(self.tokens)
            if token in answer.ends:
                self._unshown.append((None, answer.end("stop")))
            elif self._append(choice):
                constraint = self.chooser.constraint
                self._unshown.append((choice, answer.add(token, constraint is not None and constraint.finished)))
            if answer.finish or self.late:
                break
        if not (answer.left or answer.finish) and self.pos == len(self.tokens):  # it was to make no token
            self._unshown.append((None, answer.end()))

    def resume(self) -> list[Choice]:
        """The token that waited for its grammar, for `take`. Only now is it known whether it is the last."""
        assert self._late_choice is not None
        self.late = None
        return [self._late_choice]

    def commit(self) -> None:
        """Takes back what the sequence consumed in vain, and moves the new tokens to the request.

        A borrowed sequence consumes each token before the caller sees it, so the two agree wherever the request stops.
        """
        if self.rows and self.sequence.pos != self.pos:
            self.sequence.rollback(self.pos)
        self.rows, self.draft, self.burst = [], [], False
        request, unshown = self.request, self._unshown
        while unshown:
            choice, text = unshown[0]
            if choice and self.start.borrowed and self.prompt_end + len(request.tokens) >= self.pos:
                return
            unshown.popleft()
            request.add(choice, text, last=not unshown and self.answer.finish is not None)
        self.finish, request.stop_string = self.finish or self.answer.finish, self.answer.stop_string

    def shed(self) -> bool:
        """Frees the snapshots that only save time. Tells whether there were any."""
        dropped = bool(self.snapshots and self.snapshots.shed())
        return self.sequence.shed() or dropped

    def release(self) -> None:
        """Gives up its own state, and can run again from its tokens. A borrowed sequence never keeps half a prompt."""
        sequence: Sequence | None = vars(self).pop("sequence", None)
        before, self.start.before = self.start.before, None
        self.rows, self.drafters, self.snapshots = [], [], None
        self.checked.clear()
        if sequence and not self.start.borrowed:
            sequence.close()  # a traceback may still hold it
        elif sequence and self.pos == sequence.pos < self.prompt_end:
            with suppress(Error):  # the caller has closed it
                sequence.rollback(self.prompt_end - len(self.answer.prompt))
                if before:
                    sequence.swap(before)
        elif sequence:
            with suppress(Error):
                drafts.reject(sequence)

    def _append(self, choice: Choice) -> bool:
        """Adds a token to those that the sequence will consume. Tells whether the constraint has caught up with it."""
        if self._late_choice:
            self._late_choice = None
            return True
        self.tokens.append(choice[0])
        if self.hashes and not len(self.tokens) % BLOCK:
            with_new_blocks(self.hashes, self.tokens)
        if (constraint := self.chooser.constraint) is not None:
            if not (grammar := self.chooser.grammar):
                constraint.accept(choice[0])
            elif not grammar.accept_if_quick(choice[0]):
                self.late, self._late_choice = grammar, choice
        return not self.late


def expect(sequence: Sequence, length: int) -> None:
    """If it is about to pass a threshold of `longer_than`, its tokens run again only once, when memory is reserved."""
    if sequence.lane.steady_tokens(sequence.pos) < length - sequence.pos:
        sequence.expect(length)
