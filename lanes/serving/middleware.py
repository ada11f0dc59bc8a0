"""What the server and the cluster's gateway add to Starlette: access checks, cancellation, and errors as JSON."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lanec.base.errors import Error

from .bodies import error_response
from .errors import HttpError, as_http_error

STATUS = "lanec.status"  # the key in a scope of how its request ended; a stream may fail after its 200
CLIENT_LEFT = 499  # a status for the metrics, which nobody receives


def on_http(handle: Callable[[ASGIApp, Scope, Receive, Send], Awaitable[None]]) -> Middleware:
    """A middleware that `handle` implements. Lifespan and WebSocket messages go round it."""

    def wrap(app: ASGIApp) -> ASGIApp:
        return lambda scope, *io: handle(app, scope, *io) if scope["type"] == "http" else app(scope, *io)

    return Middleware(wrap)


def guards(check: Callable[[Request], None]) -> list[Middleware]:
    """`check` raises `HttpError` to refuse a request, before its path or body is looked at."""
    return [on_http(partial(_check_access, check)), on_http(_cancel_on_disconnect)]


async def _check_access(
    check: Callable[[Request], None], app: ASGIApp, scope: Scope, receive: Receive, send: Send
) -> None:
    try:
        check(Request(scope))
    except HttpError as error:
        app = error_response(error)
    await app(scope, receive, send)


async def _cancel_on_disconnect(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Starlette lets a handler run on when its client leaves. This cancels it, once it has read the body."""
    uploaded, started = asyncio.Event(), False

    async def upload() -> Message:
        if uploaded.is_set():  # only `watch` may receive now
            await asyncio.Future()
        if not (message := await receive()).get("more_body"):
            uploaded.set()
        return message

    async def respond(message: Message) -> None:
        nonlocal started
        started = True
        await send(message)

    async def watch() -> None:
        await uploaded.wait()
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    # A timeout is asyncio's way to cancel a block of code without the task around it.
    deadline, watcher = asyncio.timeout(None), asyncio.create_task(watch())
    try:
        async with deadline:
            await app(scope, upload, respond)
    except (ClientDisconnect, TimeoutError) as fault:
        if isinstance(fault, TimeoutError) and not deadline.expired():
            raise
    finally:
        watcher.cancel()
    if not started:  # a middleware of an application that mounts this one may insist on a response
        with suppress(OSError):
            await Response(status_code=CLIENT_LEFT)(scope, receive, send)


async def _on_error(_: Request, error: Error) -> Response:
    return error_response(as_http_error(error))


async def _on_crash(_: Request, __: Exception) -> Response:
    """Starlette raises the exception again afterwards, and the ASGI server logs it."""
    return error_response(HttpError("the server failed on this request", "its log says why", status=500))


ERROR_HANDLERS: dict[Any, Any] = {Error: _on_error, Exception: _on_crash}
