"""Takes checked requests through passes to their end, whichever threads add, step and cancel them."""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from lanec.ir.errors import Error

from ..backends.base import OutOfMemory
from ..sequence import feed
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


class Runner:
    def __init__(self, lane: Lane, scheduler: Scheduler, max_queue: int, counts: Counter[str]) -> None:
        self.lane, self._scheduler, self._max_queue, self._counts = lane, scheduler, max_queue, counts
        self._tasks: dict[Request, Task] = {}  # the unfinished
        self._updates: list[Update] = []  # for `step` to return
        self._cancelled: list[Task] = []
        self._closed = False
        self._entering = threading.RLock()  # guards `_tasks` and `_closed`; never held for long
        self._stepping = threading.Lock()  # guards the scheduler

    @property
    def busy(self) -> bool:
        with self._entering:
            return bool(self._tasks)

    def has(self, request: Request) -> bool:
        return request in self._tasks

    def check_room(self) -> None:
        if self._closed:
            raise Error("this engine is closed", "make another with `lanec.Engine(lane)`")
        if len(self._scheduler.waiting) >= self._max_queue:
            raise QueueFull(
                f"{self._max_queue:,} requests are already waiting", "try again later, or raise `max_queue`"
            )

    def add(self, task: Task) -> None:
        with self._entering:
            self.check_room()
            self._tasks[task.request] = task
            self._counts["requests"] += 1
            self._scheduler.waiting.add(task)

    def step(self) -> list[Update]:
        with self._stepping, self.lane.lock:
            self._reap()
            if shares := self._scheduler.plan(self._fail):
                self._run(shares)
            del shares  # they may hold forks
            updates, self._updates = self._updates, []
        self._reap_if_idle()
        return updates

    def cancel(self, request: Request) -> None:
        if task := self._tasks.get(request):
            self._cancelled.append(task)
            self._reap_if_idle()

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

    def step_or_fail(self) -> None:
        """Nobody would see the background thread die, so a fault in the engine itself goes to the requests."""
        try:
            self.step()
        except Exception as fault:
            with self._stepping:
                for task in [*self._scheduler.running] or [*self._tasks.values()]:
                    self._fail(task, fault)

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
        for share, end in zip(shares, itertools.accumulate(share.wanted for share in shares), strict=True):
            if share.wanted:
                self._take(share, logits[end - share.wanted : end])

    def _run_apart(self, shares: list[Share], error: Error) -> None:
        """A failed pass changed nothing. Halves of it find the request at fault, and a guess is never its fault."""
        if len(shares) > 1:
            self._run(shares[: len(shares) // 2])
            self._run(shares[len(shares) // 2 :])
        elif shares[0].guess:
            self._run([Share(shares[0].task, shares[0].known, [], 1)])
        elif not isinstance(error, OutOfMemory):  # the next plan finds it memory, or ends it
            self._fail(shares[0].task, error)

    def _take(self, share: Share, logits: Any) -> None:
        task, answer = share.task, share.task.answer
        before = len(answer.tokens)
        try:
            piece = task.take(share, logits)
        except BaseException as error:  # it may have stopped anywhere, so the request cannot go on
            self._fail(task, error)
            if not isinstance(error, Exception):
                raise
            return
        self._counts["generated_tokens"] += len(answer.tokens) - before
        if answer.finish:
            self._updates.append(self._end(task, piece, answer.finish))
        elif len(answer.tokens) > before:
            self._updates.append(task.request.publish(piece, None))

    def _fail(self, task: Task, error: BaseException) -> None:
        if not isinstance(error, Error):
            error = Error(f"the request failed with {error!r}")
        error.__traceback__ = error.__context__ = None  # their frames would keep state alive
        task.request.error = error
        self._updates.append(self._end(task, "", "error"))

    def _end(self, task: Task, piece: str, finish: Finish) -> Update:
        self._scheduler.remove(task, keep=finish != "error")
        with self._entering:  # whoever sees it finished must also see it gone
            update = task.request.publish(piece, finish)
            del self._tasks[task.request]
        return update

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
