"""Errors, in the shape that OpenAI's clients read."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from lanec.base.errors import Error, FieldError, UnknownField, suggest

Json = dict[str, Any]
LONGEST_MESSAGE = 1000  # characters; a message may quote its input
KINDS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class Refusal(Error):
    def __init__(
        self, message: str, hint: str = "", *, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, hint)
        self.status, self.param, self.code = status, param, code

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(self.status, {})

    @property
    def body(self) -> Json:
        message = "; ".join(filter(None, (self.diagnostic.message[:LONGEST_MESSAGE], self.diagnostic.hint)))
        kind = KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def known_model(model: str, models: Collection[str]) -> str:
    if model not in models:
        hint = suggest(model, models, "/v1/models lists them")
        raise Refusal(f"there is no model `{model}`", hint, status=404, param="model", code="model_not_found")
    return model


def as_refusal(error: Error, status: int = 400, param: str | None = None) -> Refusal:
    """Without `param`, it is the name that the message begins with, if any."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, FieldError):
        code = "unsupported_parameter" if isinstance(error, UnknownField) else None
        return Refusal(error.diagnostic.message, error.diagnostic.hint, param=error.field, code=code)
    named = re.match(r"`(\w+)", error.diagnostic.message)
    param = param or (named[1] if named else None)
    return Refusal(error.diagnostic.message, error.diagnostic.hint, status=status, param=param)
