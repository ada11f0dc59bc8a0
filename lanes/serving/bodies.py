"""Reads a request's body within limits, and writes JSON and events."""

from __future__ import annotations

import asyncio
import json

from starlette.requests import Request
from starlette.responses import Response

from lanec.base.json_values import Json

from .errors import HEADERS, HttpError

MAX_BODY = 4 << 20  # bytes, by default
UPLOAD_SECONDS = 60

compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


async def read_body(request: Request, limit: int) -> bytes:
    """Stops reading at the limit, whether or not the length was declared."""
    declared = request.headers.get("content-length", "")
    _check_size(int(declared) if declared.isdecimal() else 0, limit)
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), limit)
    except TimeoutError:
        raise HttpError(f"the body did not arrive within {UPLOAD_SECONDS} seconds", status=408) from None
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        hint = "send less, or raise `--max-body`"
        raise HttpError(f"the body is over the limit of {limit:,} bytes", hint, status=413, code="request_too_large")


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(compact(body), status, headers, "application/json")


def error_response(error: HttpError) -> Response:
    return json_response(error.body, error.status, HEADERS.get(error.status))


def event(body: Json) -> bytes:
    return f"data: {compact(body)}\n\n".encode()
