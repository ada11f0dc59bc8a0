"""The one decode loop. Each step schedules a batch, runs it, and gives each request its tokens."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from lanec.base.errors import Error

from ..backends.base import Aborted
from ..backends.budget import Crowded, OutOfMemory
from ..state.executor import Executor
from .chooser import Choice
from .forward import forward
from .prefixes import BLOCK, PrefixCache, Snapshots
from .request import Finish
from .scheduler import Batch, Scheduler
from .speculation import Speculation
from .task import Task

COUNTS = (
    "requests",
    "passes",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "prefix_hits",
    "preemptions",
    "guessed_tokens",
    "accepted_tokens",
    "draft_failures",
)
WORTH_A_WAIT = 2 * BLOCK  # tokens that a request can reuse if it enters one step later


class Loop:
    """One thread at a time uses it, but any may `add`. One request's failure never harms the others.

    An `exclusive` loop serves one request in all. Nobody waits behind its prompt, which is therefore one call, and
    nobody could make room for it, so it reserves no memory. Each of its steps gives one token, even of a draft, so its
    caller can stop anywhere.
    """

    def __init__(self, lane: Executor, max_batch: int = 1, prefix_cache: bool = False, exclusive: bool = False) -> None:
        self.scheduler = Scheduler(lane.chunk, max_batch)
        self.prefixes = PrefixCache(budgeted=lane.model.options.memory is not None)
        self.counts = dict.fromkeys(COUNTS, 0)
        self.changed: dict[Task, None] = {}  # those that have run or ended, until the loop's owner removes them
        self.pass_seconds = float("inf")  # of the fastest recent forward pass
        self._lane, self._prefix_cache, self._exclusive = lane, prefix_cache, exclusive
        self._speculation = Speculation(lane, self.counts)
        self._tasks: dict[int, Task] = {}  # the unfinished
        self._holding: dict[int, Task] = {}  # those of them that have state
        self._caching = threading.RLock()  # guards the prefixes, which a lane that shares the budget may evict
        self._crowded: Task | None = None  # it has a claim on the budget, until it has made its next token

    def add(self, task: Task) -> None:
        chooser, id = task.chooser, self.counts["requests"]
        # A grammar, a drafter or a caller must see each token before the sequence consumes it.
        task.runs_ahead = not (chooser.needs_logits or chooser.grammar or task.new_drafters or task.start.borrowed)
        task.prefills = self._exclusive and not task.request.prompt_logprobs
        task.request.id, self._tasks[id] = id, task
        self.counts["requests"] += 1
        self.scheduler.add(id, hash(chooser.grammar.family) if chooser.grammar else None)

    def step(self) -> bool:
        """Runs one forward pass. Tells whether there was anything to run."""
        if self._exclusive and self._holding:  # there is nothing to schedule, and its caller resumes it at once
            if (task := self._holding[0]).checked and self._follow_draft(task):
                return True
            rows = self.allocate(0, self._lane.chunk)
            batch = [task] if rows else []
        else:
            granted = self.scheduler.schedule(self)
            rows, batch = sum(granted.values()), [self._tasks[id] for id in granted]
        try:
            together, drafting = [], False
            for task in batch:
                if task.unsplit:
                    self._run([task])
                else:
                    together.append(task)
                    drafting = drafting or (rows == len(batch) and bool(task.drafters))
            if drafting:
                self._speculation.draft(together)
            if together:
                self._run(together, drafting)
        except BaseException:
            for task in batch:
                if task.rows:  # an interrupt came first, so the next step runs these rows again
                    task.commit()
            raise
        return bool(batch)

    def resume(self, task: Task) -> None:
        """Lets a task go on whose grammar has caught up."""
        self.scheduler.paused.discard(task.request.id)
        self._take(task, task.resume())

    def end(self, task: Task, finish: Finish) -> None:
        """A request that has ended already is left alone."""
        if self._tasks.pop(task.request.id, None):
            self.scheduler.remove(task.request.id)
            if self._holding.pop(task.request.id, None) and task.hashes and finish != "error":
                with suppress(Error), self._caching:  # the lane may be closed
                    task.reject()
                    sequence = task.snapshots.furthest(task.sequence) if task.snapshots else task.sequence
                    self.prefixes.add(task.hashes, sequence, task.start.has_work)
            task.release()
            task.finish, self.changed[task] = finish, None
            if task is self._crowded:
                self._withdraw()

    def evict(self) -> bool:
        """Drops a cached prefix, if there is one and the cache is not in use. Any thread may call it."""
        if not self._caching.acquire(blocking=False):
            return False
        try:
            return self.prefixes.evict()
        finally:
            self._caching.release()

    def _withdraw(self) -> None:
        self._lane.budget.withdraw(self)
        self._crowded = None

    def fail(self, task: Task, error: BaseException) -> None:
        if not isinstance(error, Error):
            cause, error = error, Error(f"the request failed with {error!r}")
            error.__cause__ = cause
        if not self._exclusive:
            error.__traceback__ = error.__context__ = error.__cause__ = None  # their frames would keep state alive
        task.request.error = error
        self.end(task, "error")

    def _run(self, batch: list[Task], drafting: bool = False) -> None:
        began = time.perf_counter()
        try:
            choices = forward(batch, len(self._tasks) == 1)
        except Error as error:
            self._run_apart(batch, error)
            return
        seconds, slower = time.perf_counter() - began, 1.05 * self.pass_seconds
        self.pass_seconds = seconds if seconds < slower else slower
        self.counts["passes"] += 1
        if drafting:
            self._speculation.timed(batch, seconds)
        for task in batch:
            self._take(task, choices[task])
            while task.checked and not self._exclusive:
                self._follow_draft(task)

    def _follow_draft(self, task: Task) -> bool:
        """Takes a token with no forward pass, if the last one was drafted. Else it undoes the rest of the draft."""
        try:
            if (choices := task.confirm()) is None:
                self._speculation.reject(task)
                return False
        except BaseException as error:
            self.fail(task, error)
            if not isinstance(error, Exception):
                raise
            return True
        self.counts["accepted_tokens"] += 1
        self._take(task, choices)
        return True

    def _run_apart(self, batch: list[Task], error: Error) -> None:
        """A failed forward pass changed nothing. Halving finds the request at fault, which a draft never is."""
        task, drafted = batch[0], [task for task in batch if task.draft]
        for other in drafted:
            other.add_draft([])
        if drafted and not isinstance(error, Aborted):
            self._speculation.failed()
            self._run(batch)
        elif len(batch) > 1:
            self._run(batch[: len(batch) // 2])
            self._run(batch[len(batch) // 2 :])
        elif self._exclusive or not isinstance(error, OutOfMemory):
            self.fail(task, error)
        else:  # the next steps find it memory, or end it
            error.__traceback__ = error.__context__ = None  # their frames would keep state alive
            task.shortages.append(error)

    def _take(self, task: Task, choices: Iterable[Choice]) -> None:
        counts, before = self.counts, len(task.answer.tokens)
        try:
            try:
                task.take(choices)
            finally:
                task.commit()
        except BaseException as error:  # it may have stopped anywhere, so the request cannot go on
            self.fail(task, error)
            if not isinstance(error, Exception):
                raise
            return
        counts["generated_tokens"] += len(task.answer.tokens) - before
        self.changed[task] = None
        if task is self._crowded and len(task.answer.tokens) > before:
            self._withdraw()
        if task.shortages:
            task.shortages.clear()
        if task.finish:
            self.end(task, task.finish)
        elif task.late:
            self.scheduler.paused.add(task.request.id)

    # What the scheduler asks:

    def allocate(self, request: int, most: int) -> int:
        task = self._tasks[request]
        while True:
            try:
                if request not in self._holding:
                    self._begin(task)
                count = task.plan(most)
                if len(task.shortages) > 1:  # what it lacks is a device's working memory, which nothing reserves
                    raise task.shortages.pop()
                if not self._exclusive:
                    for sequence, tokens, _ in task.rows:
                        sequence.reserve(len(tokens))
                return min(count, most) if task.unsplit else count  # which runs apart from the batch
            except OutOfMemory as error:
                if self.evict() or any(other.shed() for other in self._holding.values()):
                    continue
                if len(self.scheduler.running) > 1:
                    return 0
                if isinstance(error, Crowded) and not self._exclusive:  # it is preempted, and waits for other lanes
                    self._crowded = task
                    self._lane.budget.claim(self, error.needed)
                    return 0
                if most > 1 and self._lane.windowed and request in self._holding:  # fewer rows hold fewer pages
                    most //= 2
                    task.sequence.rollback(task.pos)
                    continue
                self.fail(task, error)
            except Exception as error:
                self.fail(task, error)
            return 0

    def preempt(self, request: int) -> None:
        self.counts["preemptions"] += 1
        if not (task := self._tasks[request]).start.borrowed:  # that state is the caller's, so the request only waits
            self._holding.pop(request, None)
            task.release()

    def should_wait(self, request: int, batch: Batch) -> bool:
        if self._lane.budget.others and not self._exclusive and not self._lane.budget.admits(self):
            return True
        if not self._prefix_cache or (task := self._tasks[request]).start.borrowed:
            return False
        task.list_tokens(hashed=True)
        return any(
            (block := (other.pos + WORTH_A_WAIT) // BLOCK) <= task.reusable // BLOCK
            and other.hashes[block : block + 1] == task.hashes[block : block + 1]
            for other in (self._tasks[id] for id, rows in batch.items() if rows >= WORTH_A_WAIT)
        )

    def _begin(self, task: Task) -> None:
        request, sequence, has_work = task.request, None, task.start.has_work
        task.list_tokens(self._prefix_cache)
        if task.hashes:
            running = self._holding.values()
            with self._caching:
                sequence, agreed = self.prefixes.match(task.hashes, task.reusable, len(task.tokens), running, has_work)
        task.begin(sequence or task.start.sequence(self._lane))
        if task.hashes and not sequence:
            task.sequence.checkpoint()
        self._holding[request.id] = task
        if task.hashes and self._lane.needs_snapshots:
            task.snapshots = Snapshots(task.pos, agreed, task.prompt_end, task.start.new_turn)
        if not task.begun:
            task.begun, request.cached_tokens = True, sequence.pos if sequence else 0
            self.counts["prompt_tokens"] += request.prompt_tokens
            self.counts["cached_tokens"] += request.cached_tokens
            self.counts["prefix_hits"] += request.cached_tokens > 0
