"""The response to a request whose choices are running in the engine: whole, or as server-sent events."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, closing, suppress
from functools import partial
from typing import Protocol, TypeVar

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from lanec.base.json_values import Json

from ..backends.budget import OutOfMemory
from ..engine.engine import Engine
from ..engine.request import Progress, Request, Update
from ..text.constraints import DeadEnd
from .bodies import json_response
from .errors import HttpError, as_http_error, server_stopped
from .metrics import STATUS, Metrics
from .parsing import ParsedRequest

# After its first chunk, a stream sends what it has at each tick. Every write takes a core from the model, and all of a
# forward pass's threads wait for the slowest, so the streams write together, and no more often than a reader can see.
TICK = 0.05  # seconds
EVENT_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
QUIET_SECONDS = 10  # after which a stream shows that it is alive, since a long prompt can outlast a client's patience
Result = TypeVar("Result")


class Writer(Protocol):
    """One API's form of a response. A stream ends with `last_events` or with `failure`."""

    keep_alive: bytes

    def whole(self, updates: Sequence[Update], /) -> Json: ...

    def events(self, choice: int, update: Update, /) -> bytes: ...

    def last_events(self, requests: Sequence[Request], /) -> bytes: ...

    def failure(self, error: HttpError, /) -> bytes: ...


class Completion:
    """An ASGI response. However it ends, none of its requests stays in the engine."""

    def __init__(
        self,
        engine: Engine,
        parsed: ParsedRequest,
        requests: Sequence[Request],
        writer: Writer,
        metrics: Metrics,
        arrival: float,
    ) -> None:
        self._engine, self._parsed, self._requests = engine, parsed, requests
        self._writer, self._metrics, self._arrival = writer, metrics, arrival
        self._pending: dict[asyncio.Future[Update], int] = {}  # each unfinished choice's next update

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self):
            stream = self._parsed.fields.stream
            response = StreamingResponse(self._events(scope), headers=EVENT_HEADERS) if stream else await self._whole()
            await response(scope, receive, send)

    def close(self) -> None:
        for task in self._pending:
            task.cancel()
        for request in self._requests:
            self._engine.cancel(request)

    async def _whole(self) -> Response:
        async for _ in self._updates():
            pass
        updates = [request.between(Progress(), request.progress) for request in self._requests]
        return await self._written(lambda: json_response(self._writer.whole(updates)))

    async def _events(self, scope: Scope) -> AsyncIterator[bytes]:
        writer, sent = self._writer, time.monotonic()
        try:
            async for news in self._updates():
                data = await self._written(partial(writer.events, *news)) if news else b""
                if data := data or writer.keep_alive * (time.monotonic() - sent >= QUIET_SECONDS):
                    sent = time.monotonic()
                    yield data
            yield await self._written(partial(writer.last_events, self._requests))
        except HttpError as error:
            scope[STATUS] = error.status
            yield writer.failure(error)

    async def _updates(self) -> AsyncIterator[tuple[int, Update] | None]:
        """The updates of all choices as they come, each with its choice's index, and None while there are none."""
        streams, pending = list(map(self._paced, self._requests)), self._pending
        pending |= {asyncio.ensure_future(anext(stream)): index for index, stream in enumerate(streams)}
        while pending:
            done, _ = await asyncio.wait(pending, timeout=QUIET_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not done:
                yield None
            for task in sorted(done, key=pending.__getitem__):
                index, update = pending.pop(task), task.result()
                self._check(update)
                yield index, update
                if not update.finish:
                    pending[asyncio.ensure_future(anext(streams[index]))] = index
        self._metrics.duration.observe(time.monotonic() - self._arrival)

    async def _paced(self, request: Request) -> AsyncIterator[Update]:
        """A choice's first update and its last, at once. In a stream, there is also one for each tick."""
        loop, due = asyncio.get_running_loop(), asyncio.Event()

        def wake_at_end() -> None:
            if request.finish:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(due.set)

        request.listeners.append(wake_at_end)
        try:
            async with aclosing(self._engine.stream(request)) as updates:
                if (update := await anext(updates)).finish not in ("cancelled", "error"):
                    self._metrics.first_token.observe(time.monotonic() - self._arrival)
                while not update.finish:
                    yield update
                    if self._parsed.fields.stream:
                        loop.call_later(TICK - loop.time() % TICK, due.set)
                    if not request.finish:
                        await due.wait()
                        due.clear()
                    update = await anext(updates)
        finally:
            request.listeners.remove(wake_at_end)  # it holds the request, which would then wait for the collector
        yield update

    async def _written(self, write: Callable[[], Result]) -> Result:
        """With log-probabilities, up to 21 tokens are decoded for each one, which is too slow for the event loop."""
        return write() if self._parsed.options["logprobs"] is None else await asyncio.to_thread(write)

    def _check(self, update: Update) -> None:
        """A request that would fail again, by its grammar or by outgrowing the whole budget, is the client's fault."""
        if error := update.error:
            model = self._engine.lane.model  # by default, a device's state is bounded only by what happens to be free
            outgrown = isinstance(error, OutOfMemory) and (model.options.memory or not model.target.on_device)
            raise as_http_error(error, 400 if outgrown or isinstance(error, DeadEnd) else 500)
        if update.finish == "cancelled":
            raise server_stopped()
