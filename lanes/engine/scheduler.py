"""Decides which requests run, how many rows each gets, and which is preempted. It knows only their ids."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Protocol

Batch = dict[int, int]  # the rows of each request in one forward pass


class Allocator(Protocol):
    """What the scheduler asks of whoever holds the requests' state."""

    def allocate(self, request: int, most: int) -> int:
        """Takes the memory for up to `most` rows, and gives their number: 0 if it is short, or the request ended."""

    def preempt(self, request: int) -> None:
        """Frees its state, to be computed again."""

    def should_wait(self, request: int, batch: Batch) -> bool:
        """Whether this batch is about to compute much of what the request begins with, or memory is spoken for."""


class Scheduler:
    """The oldest request always makes progress. Other threads may only call `add`.

    Requests whose grammars are copies of one have the same `family`.
    """

    def __init__(self, max_rows: int, max_batch: int) -> None:
        self.max_rows, self.max_batch = max_rows, min(max_batch, max_rows)
        self.waiting: OrderedDict[int, int | None] = OrderedDict()  # each one's family
        self.running: dict[int, int | None] = {}  # likewise; the oldest first
        self.paused: set[int] = set()  # they give up their places, or a few costly grammars would keep everybody out
        self._full = False  # memory ran short, so nobody enters until somebody leaves
        self._lock = threading.RLock()  # the collector may drop a stream, and so cancel its request, at any time

    def add(self, request: int, family: int | None) -> None:
        with self._lock:
            self.waiting[request] = family

    def remove(self, request: int) -> None:
        self.paused.discard(request)
        if request in self.running:
            del self.running[request]
            self._full = False
        else:
            with self._lock:
                del self.waiting[request]

    def schedule(self, allocator: Allocator) -> Batch:
        """Each running request gets a row. The other rows go to prompts, the oldest first."""
        batch: Batch = {}
        rows = self.max_rows
        ready = [request for request in self.running if request not in self.paused] if self.paused else [*self.running]
        due = ready[self.max_batch - 1 :: -1]  # the oldest last
        while due or (self.waiting and rows > 0 and (due := self._admit(allocator, batch))):
            request = due[-1]
            if granted := allocator.allocate(request, rows - len(due) + 1):
                batch[due.pop()] = granted
                rows -= granted
            else:
                if request in self.running:
                    self._preempt_youngest(allocator)
                due = [request for request in due if request in self.running]
        return batch

    def _admit(self, allocator: Allocator, batch: Batch) -> list[int]:
        """The request that enters the batch next, if one may."""
        while len(batch) < self.max_batch and not (self._full and self.running):
            # When many are paused, copies of a grammar run one at a time, since each grows by megabytes once it runs.
            busy = set(self.running.values()) - {None} if len(self.running) >= 2 * self.max_batch else ()
            with self._lock:
                request = next((request for request, family in self.waiting.items() if family not in busy), None)
            if request is None or allocator.should_wait(request, batch):
                break
            with self._lock:
                self.running[request] = self.waiting[request]  # first, so that other threads always find it somewhere
                del self.waiting[request]
            if request not in self.paused:
                return [request]
        return []

    def _preempt_youngest(self, allocator: Allocator) -> None:
        request, family = next(reversed(self.running.items()))
        with self._lock:
            self.waiting[request] = family
            self.waiting.move_to_end(request, last=False)
        del self.running[request]
        self._full = True
        allocator.preempt(request)
