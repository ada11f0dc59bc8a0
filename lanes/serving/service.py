"""The Starlette application that every kind of model is served by: access, limits, /v1/models, health and metrics."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lanec.base.checks import whole

from ..engine.request import QueueFull
from .access import HEALTH, Access, path_of
from .bodies import error_response, json_response
from .errors import HttpError, known_model
from .metrics import Metrics
from .middleware import CLIENT_LEFT, ERROR_HANDLERS, STATUS, guards, on_http


class Service(Starlette):
    """A subclass adds its own routes."""

    def __init__(
        self, name: str, context: int, metrics: Metrics, access: Access | None, max_body: int, max_queue: int
    ) -> None:
        super().__init__(
            routes=[
                Route("/v1/models", self._list_models),
                Route("/v1/models/{name:path}", self._list_models),
                Route(HEALTH, self._health),
                Route("/metrics", self._scrape),
            ],
            middleware=[on_http(self._measure), *guards((access or Access()).check)],
            exception_handlers={**ERROR_HANDLERS, 404: self._no_path, 405: _wrong_method, QueueFull: self._queue_full},
        )
        self.router.redirect_slashes = False
        self.name, self._context, self._metrics = name, context, metrics
        self._max_queue = whole("max_queue", max_queue, 1, 1 << 40)
        self._max_body = whole("max_body", max_body, 1, 1 << 40)
        self._created, self._queued = int(time.time()), 0

    def close(self) -> None:
        """Ends the requests that are still running."""
        raise NotImplementedError

    def _model_names(self) -> Collection[str]:
        return [self.name]

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self._queued >= self._max_queue:
            raise QueueFull("too many requests are open")
        self._queued += 1
        try:
            yield
        finally:
            self._queued -= 1

    async def _list_models(self, request: Request) -> Response:
        card = {"object": "model", "created": self._created, "owned_by": "lanec", "max_model_len": self._context}
        cards = {name: {"id": name} | card for name in self._model_names()}
        if name := request.path_params.get("name"):
            return json_response(cards[known_model(name, cards)])
        return json_response({"object": "list", "data": list(cards.values())})

    async def _health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def _scrape(self, _: Request) -> Response:
        page = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return Response(page, headers={"content-type": CONTENT_TYPE_LATEST})

    async def _measure(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        status = CLIENT_LEFT

        async def record(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                scope[STATUS] = message["status"]
            elif not message.get("more_body"):
                status = scope[STATUS]
            await send(message)

        try:
            with self._metrics.open.track_inprogress() if scope["method"] == "POST" else nullcontext():
                await app(scope, receive, record)
        except Exception:
            status = 500
            raise
        finally:
            paths = (_path(route) for route in self.routes if route.matches(scope)[0] != Match.NONE)
            self._metrics.responses.labels(next(paths, "other"), status).inc()

    async def _no_path(self, request: Request, _: Exception) -> Response:
        hint = f"the paths are {', '.join(dict.fromkeys(map(_path, self.routes)))}"
        return error_response(HttpError(f"there is nothing at {path_of(request.scope)}", hint, status=404))

    async def _queue_full(self, _: Request, __: Exception) -> Response:
        message = f"the queue is full: it holds {self._max_queue:,} requests"
        hint = "try again later, or raise `--max-queue`"
        return error_response(HttpError(message, hint, status=429, code="queue_full"))


async def _wrong_method(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    headers = dict(error.headers or {})
    return json_response(HttpError(f"{path_of(request.scope)} takes only {headers['Allow']}").body, 405, headers)


def _path(route: object) -> str:
    """A route's path, up to its first parameter."""
    return getattr(route, "path", "other").partition("/{")[0]
