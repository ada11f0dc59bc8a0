"""The ASGI application of a model that generates: the way from a body to the engine."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest

from lanec.base.json_values import parse_object

from ..engine.request import QueueFull, Request
from ..engine.worker import Worker
from ..text.constraints import NotQuick
from .access import Access
from .exchange import Exchange
from .metrics import Metrics
from .orders import Order, Orders
from .refusals import Json
from .service import Service
from .wire import MAX_BODY, departure, read_body

if TYPE_CHECKING:
    from ..engine.engine import Engine

PREPARING_THREADS = 4  # so that one long prompt does not hold up the short ones
LARGE_BODY = 1 << 20  # bytes; one may take a second to read, and 25 times its size in memory
Reader = Callable[[Json, bool], Order]
Submitted = tuple[Order, list[Request]]


class App(Service):
    """Serves an engine, which stays its caller's to close. `adapters` are offered as models, by name."""

    def __init__(
        self,
        engine: Engine,
        *,
        name: str | None = None,
        adapters: Mapping[str, Any] | None = None,
        api_key: str | None = None,
        max_body: int = MAX_BODY,
        allow_hosts: Iterable[str] = (),
        allow_origins: Iterable[str] = (),
    ) -> None:
        name = name or engine.lane.model.checkpoint.label
        super().__init__(name, engine.lane.context, Metrics(engine), api_key, max_body, engine.max_queue)
        self.engine, self.access = engine, Access(api_key, allow_hosts, allow_origins)
        self._orders = Orders(engine.lane, name, adapters or {}, engine.max_queue)
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "lanec-prepare")
        self._slow = Worker("lanec-prepare-slowly")  # for large bodies and costly grammars, one at a time
        self._preparing = 0
        self._routes["/v1/chat/completions"] = ("POST", partial(self._generate, self._orders.chat))
        self._routes["/v1/completions"] = ("POST", partial(self._generate, self._orders.completion))

    def close(self) -> None:
        self.engine.close()

    def _model_names(self) -> Collection[str]:
        return self._orders.models

    async def _generate(self, read: Reader, request: HttpRequest) -> Exchange:
        loop = asyncio.get_running_loop()
        began = loop.time()
        body = await read_body(request, self._max_body)
        if self._preparing >= self.engine.max_queue:
            raise QueueFull("too many requests are being prepared")
        self._preparing += 1
        try:
            order, requests = await self._prepare(read, body, request)
        finally:
            self._preparing -= 1
        return Exchange(self.engine, order, requests, self._metrics, began)

    async def _prepare(self, read: Reader, body: bytes, request: HttpRequest) -> Submitted:
        """Slow work starts again from the bytes, so that only they wait for their turn."""
        seconds = len(body) / LARGE_BODY
        if len(body) <= LARGE_BODY:
            try:
                return await self._outcome(self._threads.submit(self._submit, read, body, True), request)
            except NotQuick as slow:
                seconds = slow.seconds
        return await self._outcome(self._slow.submit(seconds, partial(self._submit, read, body, False)), request)

    async def _outcome(self, job: Future[Submitted], request: HttpRequest) -> Submitted:
        """If the client leaves first, the job is dropped, or what it submits is cancelled."""
        work, left = asyncio.wrap_future(job), asyncio.create_task(departure(request.receive))
        try:
            await asyncio.wait((work, left), return_when=asyncio.FIRST_COMPLETED)
            if left.done():
                raise ClientDisconnect
            return work.result()
        except BaseException:
            work.cancel()
            job.add_done_callback(self._abandon)
            raise
        finally:
            left.cancel()
            del job, work  # they hold the error, whose traceback holds this frame and the parsed body

    def _abandon(self, job: Future[Submitted]) -> None:
        for request in [] if job.cancelled() or job.exception() else job.result()[1]:
            self.engine.cancel(request)

    def _submit(self, read: Reader, body: bytes, quick: bool) -> Submitted:
        """All of an order's choices are queued, or none."""
        order = read(parse_object(body, "the body"), quick)
        requests: list[Request] = []
        try:
            for choice in order.choices:
                requests.append(self.engine.submit(order.prompt(choice), **order.options_of(choice)))
        except BaseException:
            for request in requests:
                self.engine.cancel(request)
            raise
        return order, requests
