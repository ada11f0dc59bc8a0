"""Reads a request's body within limits, and writes JSON and events."""

from __future__ import annotations

import asyncio
import json
from typing import NoReturn

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive

from .refusals import Json, Refusal

MAX_BODY = 4 << 20  # bytes, by default
MAX_NESTING = 64
# These two grow with a body of over 4 MB.
MOST_CONTAINERS = 1 << 18  # lists and objects; each copy of one takes some hundred bytes
MOST_INDENTS = 1 << 23  # the depths of all values, summed: a chat template may write each on a line, indented
UPLOAD_SECONDS = 60
CLIENT_LEFT = 499  # a status for the metrics, which nobody receives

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
        raise Refusal(f"the body did not arrive within {UPLOAD_SECONDS} seconds", status=408) from None
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        hint = "send less, or raise `--max-body`"
        raise Refusal(f"the body is over the limit of {limit:,} bytes", hint, status=413, code="request_too_large")


def parse_object(text: bytes | str, name: str = "the body") -> Json:
    try:
        value = json.loads(text, parse_constant=_not_json)
    except ValueError as fault:
        raise Refusal(f"{name} is not valid JSON: {fault}") from None
    except RecursionError:
        raise _too_deep(name) from None
    _check_nesting(value, len(text), name)
    if not isinstance(value, dict):
        raise Refusal(f"{name} must be a JSON object")
    return value


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"it holds {word}")


def _check_nesting(value: object, size: int, name: str) -> None:
    level, containers, indents = [value] if isinstance(value, dict | list) else [], 0, 0
    for depth in range(1, MAX_NESTING + 1):
        containers, indents = containers + len(level), indents + depth * sum(map(len, level))
        if containers > max(MOST_CONTAINERS, size // 16) or indents > max(MOST_INDENTS, 2 * size):
            raise Refusal(f"{name} has too many nested values", "send fewer, or nest them less")
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inside if isinstance(item, dict | list)]):
            return
    raise _too_deep(name)


def _too_deep(name: str) -> Refusal:
    return Refusal(f"{name} is nested more than {MAX_NESTING} deep")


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
