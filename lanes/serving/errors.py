"""Errors with an HTTP status, in the shape that OpenAI's clients read."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from lanec.base.errors import Error, FieldError, UnknownField, suggest
from lanec.base.json_values import Json

from .bodies import json_response

LONGEST_MESSAGE = 1000  # characters; a message may quote its input
KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class HttpError(Error):
    def __init__(
        self, message: str, hint: str = "", *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, hint)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> Json:
        message = "; ".join(filter(None, (self.diagnostic.message[:LONGEST_MESSAGE], self.diagnostic.hint)))
        kind = KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, HEADERS.get(self.status))


def as_http_error(error: Error, status: int = 400, param: str | None = None) -> HttpError:
    """Without `param`, the error is about its own field, or about the name that its message begins with."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, FieldError):
        param = error.field
    elif param is None and (named := re.match(r"`(\w+)", error.diagnostic.message)):
        param = named[1]
    code = "unsupported_parameter" if isinstance(error, UnknownField) else None
    return HttpError(error.diagnostic.message, error.diagnostic.hint, status=status, param=param, code=code)


async def _on_error(_: Request, error: Exception) -> Response:
    """Starlette raises any exception but an `Error` again afterwards, and the ASGI server logs it."""
    if not isinstance(error, Error):
        error = HttpError("the server failed on this request", "its log says why", status=500)
    return as_http_error(error).response()


ERROR_HANDLERS: dict[Any, Any] = {Error: _on_error, Exception: _on_error}


def server_stopped() -> HttpError:
    return HttpError("the server stopped before the answer was complete", "send the request again", status=503)


def known_model(model: str, models: Collection[str]) -> str:
    if model not in models:
        hint = suggest(model, models, "/v1/models lists them")
        raise HttpError(f"there is no model `{model}`", hint, status=404, param="model", code="model_not_found")
    return model
