"""The ASGI application of a model that generates: the way from a body to the engine."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.requests import Request as HttpRequest

from ..engine.request import QueueFull, Request
from .exchange import Exchange
from .metrics import Metrics
from .orders import Order, Orders
from .refusals import Json
from .service import Service
from .wire import MAX_BODY, parse_object, read_body

if TYPE_CHECKING:
    from ..engine.engine import Engine

PREPARING_THREADS = 4  # so that one long prompt does not hold up the short ones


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
    ) -> None:
        name = name or engine.lane.model.checkpoint.label
        super().__init__(name, engine.lane.context, Metrics(engine), api_key, max_body, engine.max_queue)
        self.engine = engine
        self._orders = Orders(engine.lane, name, adapters or {}, engine.max_queue)
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "lanec-prepare")
        self._preparing = 0
        self._routes["/v1/chat/completions"] = ("POST", partial(self._generate, self._orders.chat))
        self._routes["/v1/completions"] = ("POST", partial(self._generate, self._orders.completion))

    def close(self) -> None:
        self.engine.close()

    def _model_names(self) -> Collection[str]:
        return self._orders.models

    async def _generate(self, read: Callable[[Json], Order], request: HttpRequest) -> Exchange:
        loop = asyncio.get_running_loop()
        began = loop.time()
        body = await read_body(request, self._max_body)
        if self._preparing >= self.engine.max_queue:
            raise QueueFull("too many requests are being prepared")
        self._preparing += 1
        try:
            order, requests = await loop.run_in_executor(self._threads, self._submit, read, body)
        finally:
            self._preparing -= 1
        return Exchange(self.engine, order, requests, self._metrics, began)

    def _submit(self, read: Callable[[Json], Order], body: bytes) -> tuple[Order, list[Request]]:
        """All of an order's choices are queued, or none."""
        order = read(parse_object(body))
        requests: list[Request] = []
        try:
            for choice in order.choices:
                requests.append(self.engine.submit(order.prompt(choice), **order.options_of(choice)))
        except BaseException:
            for request in requests:
                self.engine.cancel(request)
            raise
        return order, requests
