"""Decides which requests run, how many rows each gets, and who gives way when memory is short."""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Container
from typing import TYPE_CHECKING

from ..backends.budget import OutOfMemory
from .prefixes import BLOCK, Prefixes, whole_blocks
from .speculation import LONGEST_GUESS, Guesser
from .task import SNAPSHOT_STRIDE, Share, Task

if TYPE_CHECKING:
    from ..lane import Lane

PROMPT_TAIL = 8  # tokens at a prompt's end that a template may spell otherwise on the next turn
WORTH_A_WAIT = 2 * BLOCK  # tokens that a request can reuse if it enters one pass later
GUESSING_ROWS = 1 + LONGEST_GUESS  # in a pass of more, a row is no longer nearly free


class Waiting:
    """A queue that any thread may join, and any task may leave in constant time."""

    def __init__(self) -> None:
        self._tasks: OrderedDict[Task, None] = OrderedDict()
        self._lock = threading.RLock()  # the collector may drop a stream, and so cancel its request, at any time

    def __len__(self) -> int:
        return len(self._tasks)

    def first(self, but: Container[object] = ()) -> Task | None:
        """It passes over tasks whose grammars are of these families."""
        with self._lock:
            return next((task for task in self._tasks if task.family not in but), None)

    def add(self, task: Task, last: bool = True) -> None:
        with self._lock:
            self._tasks[task] = None
            self._tasks.move_to_end(task, last)

    def remove(self, task: Task) -> None:
        with self._lock:
            del self._tasks[task]


class Scheduler:
    """The oldest request always makes progress. Other threads may only add to `waiting`."""

    def __init__(
        self,
        lane: Lane,
        max_batch: int,
        prefix_cache: bool,
        new_guesser: Callable[[], Guesser] | None,
        counts: Counter[str],
    ) -> None:
        self.waiting = Waiting()
        self.running: list[Task] = []  # the oldest first
        self._batch: list[Task] = []  # those of them that are in the pass being planned
        self.prefixes = Prefixes(budgeted=lane.model.options.memory is not None)
        self.pass_seconds = float("inf")  # of the fastest recent pass
        self.max_batch = min(max_batch, lane.chunk)
        self._lane, self._prefix_cache = lane, prefix_cache
        self._new_guesser, self._counts = new_guesser, counts
        self._full = False  # memory ran short, so nobody enters until somebody leaves

    def plan(self, fail: Callable[[Task, Exception], None]) -> list[Share]:
        """Each running request gets a row. What is left of the chunk goes to prompts, the oldest first."""
        shares: list[Share] = []
        rows = self._lane.chunk
        # A task that waits for its grammar gives up its place, or a few costly ones would keep everybody out.
        self._batch = batch = [task for task in self.running if not task.late][: self.max_batch]
        while True:
            if len(shares) == len(batch):
                if rows <= 0 or (task := self._next_to_enter()) is None or self._should_wait(task, shares):
                    break
                self.running.append(task)  # first, so that other threads always find it somewhere
                self.waiting.remove(task)
                if task.late:
                    continue
                batch.append(task)
            task = batch[len(shares)]
            try:
                share = self._with_memory(task, rows - (len(batch) - len(shares) - 1))
            except Exception as error:
                fail(task, error)
                continue
            if share is not None:
                shares.append(share)
                rows -= len(share.known)
        spare = min(rows, GUESSING_ROWS - (self._lane.chunk - rows))
        if self._new_guesser and shares and spare >= len(shares):
            return [self._with_guess(share, spare // len(shares)) for share in shares]
        return shares

    def remove(self, task: Task, keep: bool) -> None:
        """With `keep`, its state stays for later requests."""
        if task in self.running:
            if keep and self._prefix_cache and task.has_state:
                self.prefixes.add(task)
            self._leave(task)
            self._full = False
        else:
            self.waiting.remove(task)
        task.release()

    def _leave(self, task: Task) -> None:
        self.running.remove(task)
        if task in self._batch:
            self._batch.remove(task)

    def _next_to_enter(self) -> Task | None:
        if not self.waiting or len(self._batch) >= self.max_batch or (self._full and self.running):
            return None
        if len(self.running) < 2 * self.max_batch:
            return self.waiting.first()
        # Many are waiting for their grammars. Each copy of one grows by megabytes once it runs, so copies take turns.
        return self.waiting.first(but={task.family for task in self.running} - {None})

    def _should_wait(self, task: Task, shares: list[Share]) -> bool:
        """Whether this pass is about to compute much of what the next request begins with."""
        return self._prefix_cache and any(
            (block := (other.sequence.pos + WORTH_A_WAIT) // BLOCK) <= task.reusable // BLOCK
            and other.hashes[block] == task.hashes[block]
            for other in (share.task for share in shares if len(share.known) >= WORTH_A_WAIT)
        )

    def _with_memory(self, task: Task, rows: int) -> Share | None:
        """None if the task had to give way itself."""
        while True:
            try:
                if not task.has_state:
                    self._begin(task)
                share = task.share(rows)
                task.sequence.reserve(len(share.known))
                return share
            except OutOfMemory:
                if self.prefixes.evict() or any(t.shed() for t in self.running if t.has_state):
                    continue
                if len(self.running) > 1:
                    if self._preempt() is task:
                        return None
                elif rows > 1 and self._lane.backend.windowed and task.has_state:  # fewer rows hold fewer pages
                    rows //= 2
                    task.sequence.rollback(task.sequence.pos)
                else:
                    raise

    def _preempt(self) -> Task:
        """The youngest goes back to the head of the queue, and will consume its tokens again."""
        task = self.running[-1]
        self.waiting.add(task, last=False)
        self._leave(task)
        task.release()
        self._full = True
        self._counts["preemptions"] += 1
        return task

    def _begin(self, task: Task) -> None:
        sequence, agreed = self.prefixes.match(task, self.running) if self._prefix_cache else (None, 0)
        task.sequence = sequence = sequence or task.start.sequence(self._lane)
        task.guesser = self._new_guesser() if self._new_guesser else None
        request, backend = task.request, self._lane.backend
        if not task.begun:
            task.begun, request.cached_tokens = True, sequence.pos
            self._counts.update(
                prompt_tokens=request.prompt_tokens, cached_tokens=sequence.pos, prefix_hits=int(sequence.pos > 0)
            )
        if self._prefix_cache and (backend.windowed or not backend.truncates):
            prompt = len(task.answer.prompt)
            task.marks = sorted(mark for mark in {agreed, whole_blocks(prompt - PROMPT_TAIL)} if mark > sequence.pos)
            task.next_snapshot = prompt + -prompt % SNAPSHOT_STRIDE

    def _with_guess(self, share: Share, most: int) -> Share:
        """Only for a task that has consumed all but its last token, so one that was set back catches up first."""
        task = share.task
        if task.guesser is None or task.pending > 1 or not task.answer.tokens:
            return share
        most = min(most, task.answer.left - 1, self._lane.steady_tokens(len(task.tokens)))
        if task.next_snapshot is not None:  # a pass must end there
            most = min(most, task.next_snapshot - task.sequence.pos - 1)
        guess = task.guesser.guess(task.tokens, most, self.pass_seconds)
        if not guess:
            return share
        before = None if self._lane.backend.truncates else task.sequence.fork()
        try:
            task.sequence.reserve(1 + len(guess))
        except OutOfMemory:
            return share
        return Share(task, share.known, guess, 1 + len(guess), before)
