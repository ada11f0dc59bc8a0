"""Errors with an HTTP status, in the shapes that OpenAI's and Anthropic's clients read."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lanec.base.errors import Error, FieldError, UnknownField, suggest
from lanec.base.json_values import Json

from .bodies import event, json_response

LONGEST_MESSAGE = 1000  # characters; a message may quote its input
KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ANTHROPIC_KINDS = KINDS | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class HttpError(Error):
    def __init__(
        self, message: str, hint: str = "", *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, hint)
        self.status, self.param, self.code = status, param, code

    @property
    def message(self) -> str:
        return self.diagnostic.message[:LONGEST_MESSAGE]

    @property
    def text(self) -> str:
        return "; ".join(filter(None, (self.message, self.diagnostic.hint)))

    def body_for(self, path: str, streamed: bool = False) -> Json:
        """In the shape of the API that `path` belongs to."""
        if f"{MESSAGES}/" in f"{path}/":
            kind = ANTHROPIC_KINDS.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
            # Agents shorten their history when they read these words.
            message = "prompt is too long: " * (self.code == "context_length_exceeded") + self.text
            details = {"details": {"error_code": self.code}} if self.code else {}
            return {"type": "error", "error": {"type": kind, "message": message, **details}}
        kind = KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        error = {"message": self.text, "type": kind, "param": self.param, "code": self.code}
        if streamed and path.endswith(RESPONSES):
            return error | {"type": "error", "sequence_number": 0, "error": error}
        return {"error": error}

    def event(self, path: str) -> bytes:
        """The last event of a stream that has begun."""
        body = self.body_for(path, streamed=True)
        return event(body, body.get("type", ""))

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return _ErrorResponse(self, headers or HEADERS.get(self.status))


class _ErrorResponse(Response):
    """Its body is written when it is sent, since only then is the path known."""

    def __init__(self, error: HttpError, headers: Mapping[str, str] | None) -> None:
        super().__init__(status_code=error.status)
        # A copy, because the error's traceback holds the parsed request.
        hint, self._given = error.diagnostic.hint, headers
        self._error = HttpError(error.message, hint, status=error.status, param=error.param, code=error.code)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await json_response(self._error.body_for(scope["path"]), self.status_code, self._given)(scope, receive, send)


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
