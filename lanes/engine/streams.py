"""Output streams: a request's updates, for a thread or for asyncio, while a background thread steps."""

from __future__ import annotations

import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .request import Progress, Request, Update


class Stepper:
    """The background thread, which lives only while there is work."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self, step: Callable[[], object], busy: Callable[[], bool]) -> None:
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, args=(step, busy), name="lanec-engine", daemon=True)
                self._thread.start()

    def join(self) -> None:
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join()

    def _run(self, step: Callable[[], object], busy: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                if not busy():
                    self._thread = None
                    return
            step()


def blocking_stream(
    given: object, start: Callable[[], Request], leave: Callable[[object], None]
) -> Generator[Update, None, None]:
    """From the request's start. A slow reader gets fewer, longer updates, so nothing piles up.

    `start` gives the request for what was `given`, at the first read. `leave` runs however the stream ends.
    """

    def updates(request: Any) -> Generator[Any, None, None]:
        try:
            yield
            request, changed, seen = start(), threading.Event(), Progress()
            with _listening(request, changed.set):
                while not seen.finish:
                    changed.clear()
                    if (now := request.progress) == seen:
                        changed.wait()
                        continue
                    yield request.between(seen, now)
                    seen = now
        finally:
            leave(request)

    next(stream := updates(given))  # a generator that has not started runs no `finally`
    return stream


def async_stream(
    given: object, prepare: Callable[[], object] | None, start: Callable[..., Request], leave: Callable[[object], None]
) -> AsyncGenerator[Update, None]:
    """`blocking_stream`, for asyncio. `prepare` is slow, so it runs in a thread; `start` gets its result."""
    import asyncio  # slow to import, and of no use to most callers

    current = [given]

    async def updates() -> AsyncGenerator[Any, None]:
        def wake() -> None:
            if not changed.is_set():  # a reader that is busy elsewhere costs the stepping thread nothing
                with suppress(RuntimeError):  # the event loop has closed
                    loop.call_soon_threadsafe(changed.set)

        try:
            yield
            changed, seen, loop = asyncio.Event(), Progress(), asyncio.get_running_loop()
            request = current[0] = start(prepare and await asyncio.to_thread(prepare))
            with _listening(request, wake):
                while not seen.finish:
                    if (now := request.progress) == seen:
                        changed.clear()
                        if request.progress == seen:
                            await changed.wait()
                        continue
                    yield request.between(seen, now)
                    seen = now
        finally:
            leave(current[0])

    stream = updates()
    with suppress(StopIteration):
        stream.asend(None).send(None)  # up to the first `yield`, as above
    weakref.finalize(stream, lambda: leave(current[0]))  # asyncio closes a dropped stream only later, if at all
    return stream


@contextmanager
def _listening(request: Request, listener: Callable[[], object]) -> Iterator[None]:
    request.listeners.append(listener)
    try:
        yield
    finally:
        request.listeners.remove(listener)
