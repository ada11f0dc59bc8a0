"""Lets many threads share one loop: any of them may add, step and cancel requests."""

from __future__ import annotations

import threading

from lanec.base.errors import Error

from ..state.executor import Executor
from ..state.sequence import Sequence
from .loop import Loop
from .masks import LateMasks
from .outbox import Outbox
from .request import QueueFull, Request, Update
from .task import Task

LONGEST_IDLE = 0.05  # seconds that a step waits when every request is waiting for its grammar


class Runner:
    def __init__(self, lane: Executor, loop: Loop, max_queue: int) -> None:
        self._lane, self._loop, self._max_queue = lane, loop, max_queue
        self._tasks: dict[Request, Task] = {}  # the unfinished
        self._borrowed: set[Sequence | None] = set()  # the sequences that they continue
        self.outbox = Outbox(max_queue + loop.scheduler.max_batch)
        self._cancelled: list[Task] = []
        self._wake = threading.Event()  # something has happened that may give a step work
        self._late = LateMasks(self._wake)
        self._closed = False
        self._entering = threading.RLock()  # guards `_tasks` and `_closed`; never held for long
        self._stepping = threading.Lock()  # guards the loop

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
        scheduler = self._loop.scheduler
        if max(len(scheduler.waiting), len(self._tasks) - scheduler.max_batch) >= self._max_queue:
            raise QueueFull(
                f"{self._max_queue:,} requests are already waiting", "try again later, or raise `max_queue`"
            )

    def add(self, task: Task) -> Request:
        with self._entering:
            self.check_room()
            if task.start.borrowed and task.start.borrowed in self._borrowed:
                raise Error("another request is continuing this sequence", "wait for it to end, or fork the sequence")
            self._borrowed.add(task.start.borrowed)
            self._tasks[task.request] = task
            self._loop.add(task)
        if self._late:
            self._wake.set()
        return task.request

    def step(self) -> list[Update]:
        self._advance()
        return self.outbox.take()

    def _advance(self) -> None:
        with self._stepping, self._lane.lock:
            try:
                self._reap()
                if self._late:
                    self._wake.clear()
                    self._resume(0)
                ran = self._loop.step()
            finally:
                self._publish()
            if ran and self._late:
                self._resume(self._loop.pass_seconds)
            idle = self._late and not ran
        self._reap_if_idle()
        if idle:
            self._wake.wait(LONGEST_IDLE)

    def cancel(self, request: Request) -> None:
        if task := self._tasks.get(request):
            self._cancelled.append(task)
            self._reap_if_idle()
        self.outbox.discard(request)

    def stats(self) -> dict[str, int]:
        loop, usage = self._loop, self._lane.usage()
        held = {"running": len(loop.scheduler.running), "waiting": len(loop.scheduler.waiting)}
        return held | {"prefixes": len(loop.prefixes), "pages": usage.pages, "state_bytes": usage.bytes} | loop.counts

    def clear_prefixes(self) -> None:
        with self._stepping:
            self._loop.prefixes.clear()
        self._reap_if_idle()

    def close(self) -> None:
        with self._entering:
            self._closed = True
            self._cancelled += self._tasks.values()
        with self._stepping:
            self._reap()
            self._loop.prefixes.clear()
            self.outbox.clear()

    def step_or_fail(self) -> None:
        """Nobody would see the background thread die, so a fault in the engine itself goes to the requests."""
        try:
            self._advance()
        except Exception as fault:
            with self._stepping:
                tasks = [*self._tasks.values()]
                for task in [task for task in tasks if task.request.id in self._loop.scheduler.running] or tasks:
                    self._loop.fail(task, fault)
                self._publish()
        except BaseException:  # such as a constraint's `SystemExit`, which has ended its own request
            pass

    def _resume(self, patience: float) -> None:
        for task, error in self._late.take_done(patience):
            if error:
                self._loop.fail(task, error)
            else:
                self._loop.resume(task)
        self._publish()

    def _publish(self) -> None:
        changed, self._loop.changed = self._loop.changed, {}
        for task in changed:
            request = task.request
            if task.finish:
                self._end(task)
                continue
            if len(request.tokens) > request.progress.tokens:
                self.outbox.publish(request, None)
            if task.late:
                self._late.add(task, task.late)

    def _end(self, task: Task) -> None:
        self._late.discard(task)
        with self._entering:  # whoever sees it finished must also see it gone
            self._borrowed.discard(task.start.borrowed)
            self.outbox.publish(task.request, task.finish)
            del self._tasks[task.request]

    def _reap(self) -> None:
        while self._cancelled:
            self._loop.end(self._cancelled.pop(), "cancelled")
        self._publish()

    def _reap_if_idle(self) -> None:
        while self._cancelled and self._stepping.acquire(blocking=False):
            try:
                self._reap()
            finally:
                self._stepping.release()
