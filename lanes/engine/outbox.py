"""Remembers which requests have updates that `step` has yet to give, whichever thread ran their passes."""

from __future__ import annotations

import threading
from weakref import WeakKeyDictionary

from .request import Finish, Progress, Request, Update


class Outbox:
    """A request that ends with a reader of its own leaves, unless `step` has given a part of it.

    Of the others, it keeps `most` alive. The rest stay while their callers hold them, so nothing piles up.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._due: WeakKeyDictionary[Request, None] = WeakKeyDictionary()
        self._held: set[Request] = set()
        self._lock = threading.RLock()  # the collector may drop a stream, and so cancel its request, at any time

    def __bool__(self) -> bool:
        return bool(self._due)

    def publish(self, request: Request, piece: str, finish: Finish | None) -> None:
        with self._lock:
            request.publish(piece, finish)
            if request.finish == "cancelled" or _read_elsewhere(request):
                self.discard(request)
            elif request not in self._due:
                self._due[request] = None
                if len(self._held) < self._most:
                    self._held.add(request)

    def follow(self, request: Request) -> None:
        with self._lock:
            request.followed = True
            if _read_elsewhere(request):
                self.discard(request)

    def discard(self, request: Request) -> None:
        with self._lock:
            self._due.pop(request, None)
            self._held.discard(request)

    def clear(self) -> None:
        with self._lock:
            self._due, self._held = WeakKeyDictionary(), set()

    def take(self) -> list[Update]:
        """One update for each request, with all that it has made since its last."""
        with self._lock:
            due, held, updates = self._due, self._held, []
            self.clear()
            for request in due:
                before, request.stepped = request.stepped, request.progress
                updates.append(request.between(before, request.stepped))
            held.clear()
            return updates


def _read_elsewhere(request: Request) -> bool:
    return request.followed and request.finish is not None and request.stepped == Progress()
