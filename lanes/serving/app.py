"""The ASGI application: its routes, and the way from a body to the engine."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lanec.ir.errors import Error

from ..engine.request import QueueFull, Request
from ..options import whole
from .exchange import Exchange
from .metrics import Metrics
from .orders import Order, Orders
from .refusals import Json, Refusal, as_refusal
from .wire import CLIENT_LEFT, MAX_BODY, Lock, json_response, parse_object, read_body, refused

if TYPE_CHECKING:
    from ..engine.engine import Engine

PREPARING_THREADS = 4  # so that one long prompt does not hold up the short ones
MODELS = "/v1/models"
Handler = Callable[[HttpRequest], Awaitable[Response | Exchange]]


class App:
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
        self.engine = engine
        self.name = name or engine.lane.model.checkpoint.label
        self._orders = Orders(engine.lane, self.name, adapters or {}, engine.max_queue)
        self._lock = Lock(api_key)
        self._max_body = whole("max_body", max_body, 1, 1 << 40)
        self._metrics = Metrics(engine)
        self._created = int(time.time())
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "lanec-prepare")
        self._preparing = 0
        self._routes: dict[str, tuple[str, Handler]] = {
            "/v1/chat/completions": ("POST", partial(self._generate, self._orders.chat)),
            "/v1/completions": ("POST", partial(self._generate, self._orders.completion)),
            MODELS: ("GET", self._models),
            "/health": ("GET", self._health),
            "/metrics": ("GET", self._scrape),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        began, path = time.monotonic(), path_of(scope)
        route = MODELS if path.startswith(MODELS + "/") else path
        with self._metrics.open.track_inprogress() if scope["method"] == "POST" else nullcontext():
            response = await self._respond(route, HttpRequest(scope, receive))
            await response(scope, receive, send)
        self._metrics.responses.labels(route if route in self._routes else "other", response.status_code).inc()
        if isinstance(response, Exchange) and response.status_code == 200:
            self._metrics.duration.observe(time.monotonic() - began)

    async def _respond(self, route: str, request: HttpRequest) -> Response | Exchange:
        try:
            if route != "/health":
                self._lock.check(request)
            if route not in self._routes:
                raise Refusal(f"there is nothing at {route}", f"the paths are {', '.join(self._routes)}", status=404)
            method, handler = self._routes[route]
            if request.method.replace("HEAD", "GET") != method:
                return json_response(Refusal(f"{route} takes only {method}").body, 405, {"allow": method})
            return await handler(request)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        except QueueFull:
            message = f"the queue is full: it holds {self.engine.max_queue:,} requests"
            return refused(Refusal(message, "try again later, or raise `--max-queue`", status=429, code="queue_full"))
        except Error as error:
            return refused(as_refusal(error))
        except Exception:
            logging.getLogger(__name__).exception("a request to %s failed", route)
            return refused(Refusal("the server failed on this request", "its log says why", status=500))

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

    async def _models(self, request: HttpRequest) -> Response:
        cards = {
            name: {"id": name, "object": "model", "created": self._created, "owned_by": "lanec"}
            | {"max_model_len": self.engine.lane.context}
            for name in self._orders.models
        }
        if name := path_of(request.scope)[len(MODELS) + 1 :]:
            return json_response(cards[self._orders.known(name)])
        return json_response({"object": "list", "data": list(cards.values())})

    async def _health(self, _: HttpRequest) -> Response:
        return json_response({"status": "ok"})

    async def _scrape(self, _: HttpRequest) -> Response:
        page = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return Response(page, headers={"content-type": CONTENT_TYPE_LATEST})


def path_of(scope: Scope) -> str:
    """Below the place where the application is mounted."""
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
