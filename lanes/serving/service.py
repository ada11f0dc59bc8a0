"""The Starlette application that every kind of model is served by: access, limits, /v1/models, health and metrics."""

from __future__ import annotations

import asyncio
import json
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lanec.base.checks import whole
from lanec.base.errors import Error
from lanec.base.json_values import Json, parse_object

from ..engine.request import QueueFull
from ..engine.text_lane import TextLane
from ..engine.worker import Worker
from .access import HEALTH, Access, client_of, path_of
from .bodies import LARGE_BODY, json_response, read_body
from .errors import ERROR_HANDLERS, HttpError, as_http_error, known_model
from .metrics import STATUS, Metrics
from .middleware import MAX_BODY, Cors, Guard
from .tokens import Tokens

CLIENT_LEFT = 499  # a status for the metrics, which nobody receives
MODEL = "lanec.model"  # the key, in an ASGI scope, of the model's name for the access log
METHODS = ("GET", "HEAD", "POST", "OPTIONS")


class Service(Starlette):
    """A subclass adds its own routes. `name` is by default the checkpoint's."""

    def __init__(
        self,
        lane: TextLane | None,
        context: int,
        metrics: Metrics,
        *,
        name: str | None = None,
        api_key: str | None = None,
        allow_hosts: Iterable[str] = (),
        allow_origins: Iterable[str] = (),
        max_body: int = MAX_BODY,
        max_queue: int = 1024,
        cors: bool = False,
        access_log: bool = False,
    ) -> None:
        self.name = name or (lane.model.checkpoint.label if lane else "")
        self._context, self._metrics = context, metrics
        self._models: Collection[str] = [self.name]
        self._max_queue = whole("max_queue", max_queue, 1, 1 << 40)
        self._max_body = whole("max_body", max_body, 1, 1 << 40)
        self._created, self._queued, self._closed = int(time.time()), 0, False
        self._access = access = Access(api_key, allow_hosts, allow_origins)
        self._cors, self._access_log = cors, access_log
        self._reader = Worker("lanec-read")  # one body at a time, since a parsed one takes up to 25 times its size
        super().__init__(
            middleware=[Middleware(Guard, check=access.check, max_body=self._max_body)],
            exception_handlers={**ERROR_HANDLERS, 404: self._no_path, 405: _wrong_method, QueueFull: self._queue_full},
        )
        self.router.redirect_slashes = False
        self.add_route("/v1/models", self._list_models)
        self.add_route("/v1/models/{name:path}", self._list_models)
        self.add_route(HEALTH, self._health)
        self.add_route("/metrics", self._scrape)
        if lane and lane.optional_tokenizer:
            tokens = Tokens(lane.tokenizer, context)
            self.add_route("/tokenize", partial(self._on_reader, tokens.tokenize), ["POST"])
            self.add_route("/detokenize", partial(self._on_reader, tokens.detokenize), ["POST"])

    def build_middleware_stack(self) -> ASGIApp:
        """CORS goes outside all else, so that a page can read every error too."""
        stack = super().build_middleware_stack()
        return Cors(stack, self._access) if self._cors else stack

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Counts each request by its path and by how it ended."""
        if scope["type"] != "http":
            await super().__call__(scope, receive, send)
            return
        status, scope[STATUS], arrival = CLIENT_LEFT, None, time.monotonic()

        async def record(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                scope[STATUS] = message["status"]
            elif not message.get("more_body"):
                status = scope[STATUS]
            await send(message)

        try:
            with self._metrics.open.track_inprogress() if scope["method"] == "POST" else nullcontext():
                await super().__call__(scope, receive, record)
        finally:
            paths = (_path(route) for route in self.routes if route.matches(scope)[0] != Match.NONE)
            self._metrics.responses.labels(path := next(paths, "other"), status).inc()
            if self._access_log:
                _log(scope, path, status, time.monotonic() - arrival)
        if scope[STATUS] is None:  # a middleware of an application that mounts this one may insist on a response
            with suppress(OSError):
                await Response(status_code=CLIENT_LEFT)(scope, receive, send)

    @property
    def cards(self) -> dict[str, Json]:
        """What /v1/models says of each model, by its name."""
        card = {"object": "model", "created": self._created, "owned_by": "lanec", "max_model_len": self._context}
        return {name: {"id": name} | card for name in self._models}

    def close(self) -> None:
        """Ends the requests that are still running."""
        self._closed = True

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self._queued >= self._max_queue:
            raise QueueFull("too many requests are open")
        self._queued += 1
        try:
            yield
        finally:
            self._queued -= 1

    async def _on_reader(self, answer: Callable[[Json], Json], request: Request) -> Response:
        def work() -> Response:
            try:
                given = parse_object(body, "the body")
                if (model := given.pop("model", None)) and len(self._models) > 1:
                    known_model(str(model), self._models)
                return json_response(answer(given))
            except Error as error:  # its frames would keep the parsed body until the next collection
                return as_http_error(error).response()

        body = await read_body(request)
        with self._place_in_queue():
            return await asyncio.wrap_future(self._reader.submit(len(body) / LARGE_BODY, work))

    async def _list_models(self, request: Request) -> Response:
        cards = self.cards
        if name := request.path_params.get("name"):
            return json_response(cards[known_model(name, cards)])
        return json_response({"object": "list", "data": list(cards.values())})

    async def _health(self, _: Request) -> Response:
        return json_response({"status": "ok"})

    async def _scrape(self, _: Request) -> Response:
        page = await asyncio.to_thread(generate_latest, self._metrics.registry)
        return Response(page, headers={"content-type": CONTENT_TYPE_LATEST})

    async def _no_path(self, request: Request, _: Exception) -> Response:
        hint = f"the paths are {', '.join(dict.fromkeys(map(_path, self.routes)))}"
        return HttpError(f"there is nothing at {path_of(request.scope)}", hint, status=404).response()

    async def _queue_full(self, _: Request, __: Exception) -> Response:
        message = f"the queue is full: it holds {self._max_queue:,} requests"
        return HttpError(message, "try again later, or raise `--max-queue`", status=429, code="queue_full").response()


async def _wrong_method(request: Request, error: Any) -> Response:
    message = f"{path_of(request.scope)} takes only {error.headers['Allow']}"
    return HttpError(message, status=405).response(error.headers)


def _log(scope: Scope, path: str, status: int, seconds: float) -> None:
    """A client's own text may be a prompt or a key, wherever it stands. So a line holds only our own words."""
    line = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "client": client_of(scope),
        "method": scope["method"] if scope["method"] in METHODS else "other",
        "path": path,
        "model": scope.get(MODEL),
        "status": status,
        "seconds": round(seconds, 3),
    }
    with suppress(OSError):  # a full disk must not fail requests
        print(json.dumps({key: value for key, value in line.items() if value is not None}), file=sys.stderr, flush=True)


def _path(route: object) -> str:
    """A route's path, up to its first parameter."""
    return getattr(route, "path", "other").partition("/{")[0]
