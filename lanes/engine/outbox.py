"""Remembers which requests have updates that `step` has yet to give, whichever thread ran their forward passes."""

from __future__ import annotations

import threading
from weakref import WeakSet

from .request import Finish, Progress, Request, Update


class Outbox:
    """A request that ends with a reader of its own leaves, unless `step` has given a part of it.

    Of the others, it keeps `most` alive. The rest stay while their callers hold them, so nothing piles up.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._held: dict[Request, None] = {}  # in order
        self._loose: WeakSet[Request] = WeakSet()
        self._lock = threading.RLock()  # the collector may drop a stream, and so cancel its request, at any time

    def __bool__(self) -> bool:
        return bool(self._held or self._loose)

    def publish(self, request: Request, finish: Finish | None) -> None:
        with self._lock:
            request.publish(finish)
            if finish and (finish == "cancelled" or _read_elsewhere(request)):
                self.discard(request)
            elif len(self._held) < self._most:
                self._held[request] = None
            else:
                self._loose.add(request)

    def mark_streamed(self, request: Request) -> None:
        with self._lock:
            request.streamed = True
            if _read_elsewhere(request):
                self.discard(request)

    def discard(self, request: Request) -> None:
        with self._lock:
            self._held.pop(request, None)
            self._loose.discard(request)

    def clear(self) -> None:
        with self._lock:
            self._held.clear()
            self._loose.clear()

    def take(self) -> list[Update]:
        """One update for each request, with all that it has made since its last."""
        with self._lock:
            due, self._held, updates = self._held, {}, []
            if self._loose:
                due |= dict.fromkeys(self._loose)
                self._loose.clear()
            for request in due:
                before, request.stepped = request.stepped, request.progress
                updates.append(request.between(before, request.stepped))
            return updates


def _read_elsewhere(request: Request) -> bool:
    return request.streamed and request.finish is not None and request.stepped == Progress()
