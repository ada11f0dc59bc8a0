"""Output streams: a request's updates, for a thread or for asyncio, while a background thread steps."""

from __future__ import annotations

import threading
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


class _Leaving:
    """A generator that has not started runs no `finally`. This calls `leave` when it is closed or dropped."""

    def __init__(self, leave: Callable[[], object]) -> None:
        self._leave = leave

    def __del__(self) -> None:
        self._leave()


class Updates(_Leaving, Generator[Update, None, None]):
    def __init__(self, inner: Generator[Update, None, None], leave: Callable[[], object]) -> None:
        super().__init__(leave)
        self._inner = inner

    def send(self, value: None) -> Update:
        return self._inner.send(value)

    def throw(self, *error: Any) -> Update:
        self._leave()
        return self._inner.throw(*error)


class AsyncUpdates(_Leaving, AsyncGenerator[Update, None]):
    def __init__(self, inner: AsyncGenerator[Update, None], leave: Callable[[], object]) -> None:
        super().__init__(leave)
        self._inner = inner

    async def asend(self, value: None) -> Update:
        return await self._inner.asend(value)

    async def athrow(self, *error: Any) -> Update:
        self._leave()
        return await self._inner.athrow(*error)

    async def aclose(self) -> None:
        self._leave()
        await self._inner.aclose()


@contextmanager
def _listening(request: Request, listener: Callable[[], object]) -> Iterator[None]:
    request.listeners.append(listener)
    try:
        yield
    finally:
        request.listeners.remove(listener)


def follow(request: Request) -> Iterator[Update]:
    """From the request's start. A slow reader gets fewer, longer updates, so nothing piles up."""
    changed, seen = threading.Event(), Progress()
    with _listening(request, changed.set):
        while not seen.finish:
            changed.clear()
            if (now := request.progress) == seen:
                changed.wait()
                continue
            yield request.between(seen, now)
            seen = now


async def follow_async(request: Request) -> AsyncGenerator[Update, None]:
    import asyncio  # slow to import, and of no use to most callers

    changed, seen, loop = asyncio.Event(), Progress(), asyncio.get_running_loop()

    def wake() -> None:
        if not changed.is_set():  # a reader that is busy elsewhere costs the stepping thread nothing
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(changed.set)

    with _listening(request, wake):
        while not seen.finish:
            if (now := request.progress) == seen:
                changed.clear()
                if request.progress == seen:
                    await changed.wait()
                continue
            yield request.between(seen, now)
            seen = now
