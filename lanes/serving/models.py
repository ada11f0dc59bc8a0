"""Several models on one port. Each keeps its own application, whose handlers this one calls."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from lanec.base.errors import Error
from lanec.base.json_values import Json, parse_object

from .access import path_of
from .bodies import AUDIO_PATHS, LARGE_BODY, peek_body, read_form
from .errors import HttpError, known_model
from .metrics import SharedMetrics
from .service import MODEL, Service

SMALL_BODY = 1 << 14  # bytes; it is parsed sooner than a thread could be woken
Handlers = dict[Service, Callable[[Request], Awaitable[Any]]]


class Models(Service):
    """A request that names no model goes to the first that serves its path. `settings` are those of `Service`."""

    def __init__(self, members: Sequence[Service], **settings: Any) -> None:
        self.members, self._owners = members, dict[str, Service]()
        for member in members:
            for name in member.cards:
                if self._owners.setdefault(name, member) is not member:
                    raise Error(f"two models are named `{name}`", "give each a name of its own, with `--name`")
        metrics = SharedMetrics({member.name: member._metrics for member in members})
        super().__init__(None, 0, metrics, name=members[0].name, **settings)
        paths: dict[str, Handlers] = {}
        for member in members:
            for route in member.routes:
                if isinstance(route, Route) and route.methods == {"POST"}:
                    paths.setdefault(route.path, {})[member] = route.endpoint
        for path, handlers in paths.items():
            self.add_route(path, partial(self._dispatch, handlers), ["POST"])

    @property
    def cards(self) -> dict[str, Json]:
        return {name: card for member in self.members for name, card in member.cards.items()}

    def close(self) -> None:
        for member in self.members:
            member.close()

    async def _dispatch(self, handlers: Handlers, request: Request) -> Any:
        if not path_of(request.scope).startswith(AUDIO_PATHS):
            return await handlers[self._pick(await self._model_in_json(request), handlers, request)](request)
        with self._place_in_queue():
            form = await read_form(request)
        try:
            return await handlers[self._pick(form.get("model"), handlers, request)](request)
        finally:
            await form.close()

    async def _model_in_json(self, request: Request) -> object:
        body = await peek_body(request)
        if len(body) <= SMALL_BODY:
            return _model_of(body)
        with self._place_in_queue():
            return await asyncio.wrap_future(self._reader.submit(len(body) / LARGE_BODY, partial(_model_of, body)))

    def _pick(self, name: object, handlers: Handlers, request: Request) -> Service:
        if not name or not isinstance(name, str):  # the handler refuses what is no name
            name = next(iter(handlers)).name
        if (member := self._owners[known_model(name, self._owners)]) not in handlers:
            hint = f"those that do are {', '.join(f'`{name}`' for one in handlers for name in one.cards)}"
            raise HttpError(f"the model `{name}` does not serve {path_of(request.scope)}", hint, param="model")
        request.scope[MODEL] = name
        return member


def _model_of(body: bytes) -> str | None:
    try:
        name = parse_object(body, "the body").get("model")
    except Error:  # the handler says what is wrong
        return None
    return name if isinstance(name, str) else None
