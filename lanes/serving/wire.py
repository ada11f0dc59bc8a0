"""Reads a request's key and body within limits, and writes JSON and events."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import json
from typing import NoReturn

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

from lanec.ir.errors import Error

from .refusals import Json, Refusal

MAX_BODY = 4 << 20  # bytes, by default
MAX_NESTING = 64
UPLOAD_SECONDS = 60
CLIENT_LEFT = 499  # a status for the metrics, which nobody receives

compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Lock:
    """Admits those who have the key, or everybody if there is none."""

    def __init__(self, key: str | None) -> None:
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise Error("the API key is empty, or cannot be sent in a header", "use visible ASCII characters")
        self._digest = None if key is None else hashlib.sha256(key.encode()).digest()

    def check(self, request: Request) -> None:
        if self._digest is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        # Digests have one length, so the comparison's time says nothing of the key's.
        right = hmac.compare_digest(hashlib.sha256(given.strip().encode()).digest(), self._digest)
        if not right or scheme.lower() != "bearer":
            hint = "send it as `Authorization: Bearer KEY`"
            raise Refusal("the API key is missing or wrong", hint, status=401, code="invalid_api_key")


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
        raise Refusal(f"the body did not arrive within {UPLOAD_SECONDS} seconds", status=408) from None
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        hint = "send less, or raise `--max-body`"
        raise Refusal(f"the body is over the limit of {limit:,} bytes", hint, status=413, code="request_too_large")


def parse_object(text: bytes | str, name: str = "the body") -> Json:
    try:
        value = json.loads(text, parse_constant=_not_json)
        deep = _too_deep(value)
    except ValueError as fault:
        raise Refusal(f"{name} is not valid JSON: {fault}") from None
    except RecursionError:
        deep = True
    if deep:
        raise Refusal(f"{name} is nested more than {MAX_NESTING} deep")
    if not isinstance(value, dict):
        raise Refusal(f"{name} must be a JSON object")
    return value


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"it holds {word}")


def _too_deep(value: object) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = [item for item in inside if isinstance(item, dict | list)]
    return bool(level)


async def departure(receive: Receive) -> None:
    """Returns when the client has left."""
    while (await receive())["type"] != "http.disconnect":
        pass


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(compact(body), status, headers, "application/json")


def refused(refusal: Refusal) -> Response:
    return json_response(refusal.body, refusal.status, refusal.headers)


def event(body: Json) -> bytes:
    return f"data: {compact(body)}\n\n".encode()
