"""What every ASGI application here has: routing, access, errors, the list of models, health and metrics."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import nullcontext

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lanec.base.checks import whole
from lanec.base.errors import Error

from ..engine.request import QueueFull
from .access import HEALTH, Access, path_of
from .exchange import Exchange
from .metrics import Metrics
from .refusals import Refusal, as_refusal, known_model
from .wire import CLIENT_LEFT, json_response, refused

MODELS = "/v1/models"
Handler = Callable[[HttpRequest], Awaitable[Response | Exchange]]


class Service:
    """A subclass adds its own paths to `_routes`."""

    def __init__(
        self, name: str, context: int, metrics: Metrics, api_key: str | None, max_body: int, max_queue: int
    ) -> None:
        self.name, self.max_queue = name, whole("max_queue", max_queue, 1, 1 << 40)
        self._context, self._metrics = context, metrics
        self.access = Access(api_key)
        self._max_body = whole("max_body", max_body, 1, 1 << 40)
        self._created = int(time.time())
        self._routes: dict[str, tuple[str, Handler]] = {
            MODELS: ("GET", self._models),
            HEALTH: ("GET", self._health),
            "/metrics": ("GET", self._scrape),
        }

    def close(self) -> None:
        """Ends the requests that are still running."""
        raise NotImplementedError

    def _model_names(self) -> Collection[str]:
        return [self.name]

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
            self.access.check(request)
            if route not in self._routes:
                raise Refusal(f"there is nothing at {route}", f"the paths are {', '.join(self._routes)}", status=404)
            method, handler = self._routes[route]
            if request.method.replace("HEAD", "GET") != method:
                return json_response(Refusal(f"{route} takes only {method}").body, 405, {"allow": method})
            return await handler(request)
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        except QueueFull:
            message = f"the queue is full: it holds {self.max_queue:,} requests"
            return refused(Refusal(message, "try again later, or raise `--max-queue`", status=429, code="queue_full"))
        except Error as error:
            return refused(as_refusal(error))
        except Exception:
            logging.getLogger(__name__).exception("a request to %s failed", route)
            return refused(Refusal("the server failed on this request", "its log says why", status=500))

    async def _models(self, request: HttpRequest) -> Response:
        cards = {
            name: {"id": name, "object": "model", "created": self._created, "owned_by": "lanec"}
            | {"max_model_len": self._context}
            for name in self._model_names()
        }
        if name := path_of(request.scope)[len(MODELS) + 1 :]:
            return json_response(cards[known_model(name, cards)])
        return json_response({"object": "list", "data": list(cards.values())})

    async def _health(self, _: HttpRequest) -> Response:
        return json_response({"status": "ok"})

    async def _scrape(self, _: HttpRequest) -> Response:
        page = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return Response(page, headers={"content-type": CONTENT_TYPE_LATEST})
