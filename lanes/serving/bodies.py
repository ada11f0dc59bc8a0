"""The bodies of requests and responses."""

from __future__ import annotations

import json
from collections.abc import Mapping

from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from lanec.base.errors import Error
from lanec.base.json_values import Json

AUDIO_PATHS = "/v1/audio/"  # their bodies are forms
LARGE_BODY = 1 << 20  # bytes; one may take a second to read, and 25 times its size in memory
MOST_FIELDS = 32  # in a form
PEEKED = "lanec.body"  # the key, in an ASGI scope, of a body that has been read for the next reader

# Unlike Starlette's `JSONResponse`, this escapes a lone surrogate, which an error's message may quote.
_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


async def read_body(request: Request) -> bytes:
    """`request.body()` would keep the bytes until the response has ended."""
    if PEEKED in request.scope:
        return request.scope.pop(PEEKED)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
    return bytes(body)


async def peek_body(request: Request) -> bytes:
    """Leaves the body for `read_body`."""
    body = request.scope[PEEKED] = await read_body(request)
    return body


async def read_form(request: Request) -> FormData:
    """The request keeps its form, which the caller must close. A large file waits on disk."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Error("the body must be multipart/form-data", "with curl, give `-F file=@speech.wav`")
    try:
        return await request.form(max_files=1, max_fields=MOST_FIELDS)
    except (HTTPException, ValueError) as fault:
        raise Error(f"the form cannot be read: {getattr(fault, 'detail', fault)}") from None


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_compact(body), status, headers, "application/json")


def event(body: Json, name: str = "") -> bytes:
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {_compact(body)}\n\n".encode()
