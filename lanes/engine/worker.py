"""A thread for jobs whose cost a client chooses."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue
from typing import Any, TypeVar

YIELDING = 100  # a job lets cheaper ones pass for this many times its own cost, so none waits for ever
Result = TypeVar("Result")


class Worker:
    """Runs one job at a time, the cheapest first. A job that is cancelled while it waits costs nothing."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._jobs: PriorityQueue[tuple[float, int, Future[Any], Callable[[], Any]]] = PriorityQueue()
        self._order = itertools.count()

    def submit(self, seconds: float, work: Callable[[], Result]) -> Future[Result]:
        """`seconds` is what the job is expected to take."""
        future: Future[Result] = Future()
        self._jobs.put((time.monotonic() + YIELDING * seconds, next(self._order), future, work))
        self._thread.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        *_, future, work = self._jobs.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as fault:
                future.set_exception(fault)
                del future  # the traceback holds this frame
