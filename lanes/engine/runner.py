"""Takes checked requests through passes to their end, whichever threads add, step and cancel them."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from lanec.base.errors import Error

from ..backends.budget import OutOfMemory
from ..state.sequence import feed
from .masks import Parked
from .outbox import Outbox
from .request import Finish, QueueFull, Request, Update
from .scheduler import Scheduler
from .task import Share, Task

if TYPE_CHECKING:
    from ..lane import Lane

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
LONGEST_IDLE = 0.05  # seconds that a step waits when every request is waiting for its grammar


class Runner:
    def __init__(self, lane: Lane, scheduler: Scheduler, max_queue: int, counts: Counter[str]) -> None:
        self.lane, self._scheduler, self._max_queue, self._counts = lane, scheduler, max_queue, counts
        self._tasks: dict[Request, Task] = {}  # the unfinished
        self.outbox = Outbox(max_queue + scheduler.max_batch)
        self._cancelled: list[Task] = []
        self._wake = threading.Event()  # something has happened that may give a step work
        self._parked = Parked(self._wake)
        self._closed = False
        self._entering = threading.RLock()  # guards `_tasks` and `_closed`; never held for long
        self._stepping = threading.Lock()  # guards the scheduler

    @property
    def unfinished(self) -> bool:
        with self._entering:
            return bool(self._tasks)

    @property
    def busy(self) -> bool:
        with self._entering:
            return bool(self._tasks or self.outbox)

    def has(self, request: Request) -> bool:
        return request in self._tasks

    def check_room(self) -> None:
        if self._closed:
            raise Error("this engine is closed", "make another with `lanec.Engine(lane)`")
        if max(len(self._scheduler.waiting), len(self._tasks) - self._scheduler.max_batch) >= self._max_queue:
            raise QueueFull(
                f"{self._max_queue:,} requests are already waiting", "try again later, or raise `max_queue`"
            )

    def add(self, task: Task) -> None:
        with self._entering:
            self.check_room()
            self._tasks[task.request] = task
            self._counts["requests"] += 1
            self._scheduler.waiting.add(task)
        if self._parked:
            self._wake.set()

    def step(self) -> list[Update]:
        self._advance()
        return self.outbox.take()

    def _advance(self) -> None:
        with self._stepping, self.lane.lock:
            self._reap()
            if self._parked:
                self._wake.clear()
                self._resume(0)
            if shares := self._scheduler.plan(self._fail):
                self._run(shares)
                if self._parked:
                    self._resume(self._scheduler.pass_seconds)
            idle = self._parked and not shares
            del shares  # they may hold forks
        self._reap_if_idle()
        if idle:
            self._wake.wait(LONGEST_IDLE)

    def cancel(self, request: Request) -> None:
        if task := self._tasks.get(request):
            self._cancelled.append(task)
            self._reap_if_idle()
        self.outbox.discard(request)

    def stats(self) -> dict[str, int]:
        scheduler, usage = self._scheduler, self.lane.backend.usage()
        held = {"running": len(scheduler.running), "waiting": len(scheduler.waiting)}
        held |= {"prefixes": len(scheduler.prefixes), "pages": usage.pages, "state_bytes": usage.bytes}
        return held | self._counts

    def clear_prefixes(self) -> None:
        with self._stepping:
            self._scheduler.prefixes.clear()
        self._reap_if_idle()

    def close(self) -> None:
        with self._entering:
            self._closed = True
            self._cancelled += self._tasks.values()
        with self._stepping:
            self._reap()
            self._scheduler.prefixes.clear()
            self.outbox.clear()

    def step_or_fail(self) -> None:
        """Nobody would see the background thread die, so a fault in the engine itself goes to the requests."""
        try:
            self._advance()
        except Exception as fault:
            with self._stepping:
                for task in [*self._scheduler.running] or [*self._tasks.values()]:
                    self._fail(task, fault)
        except BaseException:  # such as a constraint's `SystemExit`, which has ended its own request
            pass

    def _run(self, shares: list[Share]) -> None:
        began = time.perf_counter()
        try:
            sequences, tokens = [s.task.sequence for s in shares], [s.known + s.guess for s in shares]
            logits = feed(sequences, tokens, [share.wanted for share in shares])
        except Error as error:
            self._run_apart(shares, error)
            return
        self._scheduler.pass_seconds = min(1.05 * self._scheduler.pass_seconds, time.perf_counter() - began)
        self._counts["passes"] += 1
        interrupt = None
        for share, end in zip(shares, itertools.accumulate(share.wanted for share in shares), strict=True):
            try:
                if share.wanted:
                    self._take(share.task, partial(share.task.take, share, logits[end - share.wanted : end]))
            except (KeyboardInterrupt, SystemExit) as raised:  # the others have consumed their tokens, and need these
                interrupt = raised
        if interrupt:
            raise interrupt

    def _resume(self, patience: float) -> None:
        for task, error in self._parked.take_done(patience):
            if error:
                self._fail(task, error)
            else:
                self._take(task, task.resume)

    def _run_apart(self, shares: list[Share], error: Error) -> None:
        """A failed pass changed nothing. Halves of it find the request at fault, and a guess is never its fault."""
        if len(shares) > 1:
            self._run(shares[: len(shares) // 2])
            self._run(shares[len(shares) // 2 :])
        elif shares[0].guess:
            self._run([Share(shares[0].task, shares[0].known, [], 1)])
        elif not isinstance(error, OutOfMemory):  # the next plan finds it memory, or ends it
            self._fail(shares[0].task, error)

    def _take(self, task: Task, new_text: Callable[[], str]) -> None:
        answer = task.answer
        before = len(answer.tokens)
        try:
            piece = new_text()
        except BaseException as error:  # it may have stopped anywhere, so the request cannot go on
            self._fail(task, error)
            if not isinstance(error, Exception):
                raise
            return
        self._counts["generated_tokens"] += len(answer.tokens) - before
        if answer.finish:
            self._end(task, piece, answer.finish)
        elif len(answer.tokens) > before:
            self.outbox.publish(task.request, piece, None)
        if task.late:
            self._parked.add(task, task.late.constraint)

    def _fail(self, task: Task, error: BaseException) -> None:
        if not isinstance(error, Error):
            error = Error(f"the request failed with {error!r}")
        error.__traceback__ = error.__context__ = None  # their frames would keep state alive
        task.request.error = error
        self._end(task, "", "error")

    def _end(self, task: Task, piece: str, finish: Finish) -> None:
        self._parked.discard(task)
        self._scheduler.remove(task, keep=finish != "error")
        with self._entering:  # whoever sees it finished must also see it gone
            self.outbox.publish(task.request, piece, finish)
            del self._tasks[task.request]

    def _reap(self) -> None:
        while self._cancelled:
            if (task := self._cancelled.pop()).request in self._tasks:
                self._end(task, "", "cancelled")

    def _reap_if_idle(self) -> None:
        while self._cancelled and self._stepping.acquire(blocking=False):
            try:
                self._reap()
            finally:
                self._stepping.release()
