"""Lanes that share the cores take turns on them.

A forward pass's threads meet at a barrier after each wave. If another lane's threads compete for the cores, each
barrier waits for the system's next time slice, and a token with hundreds of barriers takes as many slices.
"""

from __future__ import annotations

import threading
import time
from collections import deque

SLICE = 0.09  # seconds; just under the time after which the runtime pauses a long batch
LINGER = 0.005  # seconds that the cores wait for their owner's next pass; or a decoder would get one token a turn


class Cores:
    """Its lanes get a time slice each, in the order in which they ask."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[object] = deque()
        self._owner: object = None
        self._running = False
        self._slice_end = self._free_at = 0.0

    def take(self, owner: object) -> None:
        with self._changed:
            if self._running or self._owner is not owner or time.monotonic() >= self._slice_end:
                self._wait_in_line()
                self._owner, self._slice_end = owner, time.monotonic() + SLICE
            self._running = True

    def give(self) -> None:
        with self._changed:
            self._running, self._free_at = False, min(time.monotonic() + LINGER, self._slice_end)
            self._changed.notify_all()

    def _wait_in_line(self) -> None:
        self._queue.append(ticket := object())
        try:
            while True:
                if self._running or self._queue[0] is not ticket:
                    self._changed.wait()
                elif (lingering := self._free_at - time.monotonic()) > 0:
                    self._changed.wait(lingering)
                else:
                    return
        finally:
            self._queue.remove(ticket)
            self._changed.notify_all()


class Turn:
    """One model's hold on the cores, for a block of code. Its draft lane has the same one."""

    def __init__(self, cores: Cores) -> None:
        self._cores = cores

    def __enter__(self) -> None:
        self._cores.take(self)

    def __exit__(self, *_: object) -> None:
        self._cores.give()
