"""What the server and the cluster's gateway add to Starlette: access checks, CORS, body limits and cancellation."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import Access, path_of
from .bodies import AUDIO_PATHS
from .errors import HttpError

MAX_BODY = 4 << 20  # bytes, by default
AUDIO_BODY = 26 << 20  # bytes, unless the server has a limit of its own: OpenAI's clients send files of up to 25 MiB
UPLOAD_SECONDS = 60


def audio_limit(max_body: int) -> int:
    return AUDIO_BODY if max_body == MAX_BODY else max_body


@dataclass
class Guard:
    """`check` raises `HttpError` to refuse a request. A handler whose client leaves is cancelled."""

    app: ASGIApp
    check: Callable[[Request], None]
    max_body: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            self.check(request := Request(scope, receive))
        except HttpError as error:
            return await error.response()(scope, receive, send)
        limit = audio_limit(self.max_body) if path_of(scope).startswith(AUDIO_PATHS) else self.max_body
        # A timeout is asyncio's way to cancel a block of code, and not the task around it.
        upload, block = _Upload(request, limit), asyncio.timeout(None)
        watcher = asyncio.create_task(upload.on_disconnect(lambda: block.reschedule(0)))
        try:
            async with block:
                await self.app(scope, upload.receive, send)
        except (ClientDisconnect, TimeoutError) as fault:
            if isinstance(fault, TimeoutError) and not block.expired():
                raise
        finally:
            watcher.cancel()


class Cors:
    """Lets those pages read the answers that `access` admits anyway. No page may send cookies."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._for_pages = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-lanec-replica"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admitted = scope["type"] == "http" and self._access.admits_page(Request(scope))
        await (self._for_pages if admitted else self._app)(scope, receive, send)


class _Upload:
    """A request's body, which is refused as soon as it passes a limit, whether or not its length was declared."""

    def __init__(self, request: Request, limit: int) -> None:
        self._receive, self._limit, self._size = request.receive, limit, 0
        self._declared = int(length) if (length := request.headers.get("content-length", "")).isdecimal() else 0
        self._deadline = asyncio.get_running_loop().time() + UPLOAD_SECONDS
        self._complete = asyncio.Event()

    async def receive(self) -> Message:
        if self._complete.is_set():  # the next message is for `on_disconnect`
            await asyncio.Future()
        self._check_size(self._declared)
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError:
            raise HttpError(f"the body did not arrive within {UPLOAD_SECONDS} seconds", status=408) from None
        self._size += len(message.get("body", b""))
        self._check_size(self._size)
        if not message.get("more_body"):
            self._complete.set()
        return message

    async def on_disconnect(self, act: Callable[[], None]) -> None:
        await self._complete.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass
        act()

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            message = f"the body is over the limit of {self._limit:,} bytes"
            raise HttpError(message, "send less, or raise `--max-body`", status=413, code="request_too_large")
