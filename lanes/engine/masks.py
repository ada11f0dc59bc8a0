"""Computes a grammar's costly masks off the thread that runs the loop."""

from __future__ import annotations

import threading
from concurrent.futures import Future, wait

from ..text.constraints import Constraint
from .task import Task
from .worker import Worker

SLOW_MASK = 0.01  # seconds; masks that take longer have a thread of their own


class LateMasks:
    """The tasks that sit out forward passes while their grammars catch up. `wake` is set whenever one has."""

    def __init__(self, wake: threading.Event) -> None:
        self._wake = wake
        self._jobs: dict[Task, Future[None]] = {}
        self._fresh: list[tuple[float, Future[None]]] = []  # of this step, with their expected seconds
        self._quick, self._slow = Worker("lanec-masks"), Worker("lanec-slow-masks")

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, task: Task, constraint: Constraint) -> None:
        seconds, wake = constraint.seconds, self._wake
        job = (self._slow if seconds > SLOW_MASK else self._quick).submit(seconds, constraint.catch_up_within_budget)
        job.add_done_callback(lambda _: wake.set())
        self._jobs[task] = job
        self._fresh.append((seconds, job))

    def discard(self, task: Task) -> None:
        if job := self._jobs.pop(task, None):
            job.cancel()

    def take_done(self, patience: float) -> list[tuple[Task, BaseException | None]]:
        """Waits up to `patience` seconds for the masks of this step that should take no longer."""
        fresh, self._fresh = self._fresh, []
        if awaited := [job for seconds, job in fresh if seconds <= patience]:
            wait(awaited, patience)
        done = [task for task, job in self._jobs.items() if job.done()]
        return [(task, self._jobs.pop(task).exception()) for task in done]
