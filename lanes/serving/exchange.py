"""Follows the choices of one HTTP request through the engine, until they end or the client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, TypeVar

from starlette.types import Receive, Scope, Send

from ..backends.budget import OutOfMemory
from ..engine.request import Progress, Request, Update
from ..text.constraints import DeadEnd
from .metrics import Metrics
from .orders import Order
from .refusals import Json, Refusal, as_refusal
from .replies import Reply
from .wire import CLIENT_LEFT, departure, event, json_response, refused

if TYPE_CHECKING:
    from ..engine.engine import Engine

# After its first chunk, a stream sends what it has at each tick. Every write takes a core from the model, and all of
# a pass's threads wait for the slowest, so the streams write together, and no more often than a reader can see.
TICK = 0.05  # seconds
EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
Result = TypeVar("Result")


class Exchange:
    """An ASGI response. However it ends, none of its requests stays in the engine."""

    def __init__(self, engine: Engine, order: Order, requests: Sequence[Request], metrics: Metrics, began: float):
        self.status_code = CLIENT_LEFT
        self._engine, self._order, self._requests = engine, order, requests
        self._metrics, self._began = metrics, began
        self._reply = Reply(order, engine.lane.tokenizer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streaming = self._order.fields.stream
        try:
            if streaming:
                await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
            if await self._follow_all(receive, send):
                await (self._end_stream(send) if streaming else self._send_whole(scope, receive, send))
                self.status_code = 200
        except Refusal as refusal:
            self.status_code = refusal.status
            if streaming:
                await send({"type": "http.response.body", "body": event(refusal.body)})
            else:
                await refused(refusal)(scope, receive, send)
        finally:
            for request in self._requests:
                self._engine.cancel(request)

    async def _follow_all(self, receive: Receive, send: Send) -> bool:
        """Returns whether the client is still there."""
        left = asyncio.create_task(departure(receive))
        pending = {left, *(asyncio.create_task(self._follow(index, send)) for index in self._order.choices)}
        try:
            while left in pending and len(pending) > 1:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for fault in [task.exception() for task in done]:
                    if fault:
                        raise fault
            return left in pending
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)

    async def _follow(self, index: int, send: Send) -> None:
        request, loop, due = self._requests[index], asyncio.get_running_loop(), asyncio.Event()

        def wake_at_end() -> None:
            if request.finish:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(due.set)

        request.listeners.append(wake_at_end)
        first = True
        try:
            async with aclosing(self._engine.stream(request)) as updates:
                async for update in updates:
                    self._check(update)
                    if first:
                        self._metrics.first_token.observe(loop.time() - self._began)
                        first = False
                    if self._order.fields.stream:
                        await write(send, self._reply.opening())
                        await write(send, await self._spell(lambda: self._reply.chunks(index, update)))  # noqa: B023
                        loop.call_later(TICK - loop.time() % TICK, due.set)
                    if not request.finish:
                        await due.wait()
                        due.clear()
        finally:
            request.listeners.remove(wake_at_end)  # it holds the request, which would then wait for the collector

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        updates = [request.between(Progress(), request.progress) for request in self._requests]
        response = await self._spell(lambda: json_response(self._reply.whole(updates)))
        await response(scope, receive, send)

    async def _end_stream(self, send: Send) -> None:
        events = b"".join(map(event, self._reply.last_chunks(self._requests)))
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})

    async def _spell(self, work: Callable[[], Result]) -> Result:
        """Log-probabilities spell up to 21 tokens for each one, which is too slow for the event loop."""
        return work() if self._order.options["logprobs"] is None else await asyncio.to_thread(work)

    def _check(self, update: Update) -> None:
        """A request that would fail again, by its grammar or by outgrowing the whole budget, is the client's fault."""
        if error := update.error:
            model = self._engine.lane.model  # by default, a device's state is bounded only by what happens to be free
            outgrown = isinstance(error, OutOfMemory) and (model.options.memory or not model.target.on_device)
            raise as_refusal(error, 400 if outgrown or isinstance(error, DeadEnd) else 500)
        if update.finish == "cancelled":
            raise Refusal("the server stopped before the answer was complete", "send the request again", status=503)


async def write(send: Send, chunks: list[Json]) -> None:
    if chunks:
        await send({"type": "http.response.body", "body": b"".join(map(event, chunks)), "more_body": True})
