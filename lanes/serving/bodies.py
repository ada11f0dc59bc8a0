"""The bodies of requests and responses."""

from __future__ import annotations

import json
from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import Response

from lanec.base.json_values import Json

# Unlike Starlette's `JSONResponse`, this escapes a lone surrogate, which an error's message may quote.
_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


async def read_body(request: Request) -> bytes:
    """`request.body()` would keep the bytes until the response has ended."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
    return bytes(body)


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_compact(body), status, headers, "application/json")


def event(body: Json) -> bytes:
    return f"data: {_compact(body)}\n\n".encode()
