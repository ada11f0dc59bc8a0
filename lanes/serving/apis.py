"""The paths of a model that generates text. Each API is translated to a chat completion, and has its own writer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from lanec.base.errors import Error
from lanec.base.json_values import Json

from ..text.tokenizer import Tokenizer
from .completion import Writer
from .content import without_billing_header
from .errors import MESSAGES, RESPONSES, HttpError, as_http_error
from .messages_api import request as messages
from .messages_api.writer import MessageWriter
from .parsing import ParsedRequest, RequestParser
from .responses import ChoicesWriter
from .responses_api import request as responses
from .responses_api.writer import ResponseWriter

Job = tuple[ParsedRequest, Callable[[ParsedRequest, Tokenizer], Writer]]
# Takes a body, and whether slow work must raise `NotQuick`. Gives something to generate, or the response itself.
Parse = Callable[[RequestParser, Json, bool], Job | Json]


def _chat(parser: RequestParser, body: Json, quick: bool) -> Job:
    return parser.chat(body, quick), ChoicesWriter


def _completion(parser: RequestParser, body: Json, quick: bool) -> Job:
    return parser.completion(body, quick), ChoicesWriter


def _translated(api: ModuleType, writer: Callable[..., Writer], parser: RequestParser, body: Json, quick: bool) -> Job:
    chat, for_writer = api.as_chat(body)
    with _naming(api.NAMES):
        return parser.chat(chat, quick), partial(writer, **for_writer)


def _count(api: ModuleType, head: Json, parser: RequestParser, body: Json, quick: bool) -> Json:
    chat, _ = api.as_chat(body)
    with _naming(api.NAMES):
        return head | {"input_tokens": parser.count(chat, quick)}


PATHS: dict[str, Parse] = {
    "/v1/chat/completions": _chat,
    "/v1/completions": _completion,
    RESPONSES: partial(_translated, responses, ResponseWriter),
    f"{RESPONSES}/input_tokens": partial(_count, responses, {"object": "response.input_tokens"}),
    MESSAGES: partial(_translated, messages, MessageWriter),
    f"{MESSAGES}/count_tokens": partial(_count, messages, {}),
}


@contextmanager
def _naming(names: Mapping[str, str]) -> Iterator[None]:
    """An error about a chat's field names the field that it came from."""
    try:
        yield
    except Error as fault:
        error = as_http_error(fault)
        param = error.param and names.get(re.split(r"[.\[]", error.param)[0], error.param)
        message = re.sub(r"`(\w+)[^`]*`", lambda x: f"`{names[x[1]]}`" if x[1] in names else x[0], error.message)
        raise HttpError(message, error.diagnostic.hint, status=error.status, param=param, code=error.code) from None


def conversation_start(body: Json) -> Any:
    """What every turn of a conversation begins with, in any of the APIs: its messages up to the user's first."""
    items = body.get("messages", body.get("input"))
    if not isinstance(items, list | str):
        return None
    start = []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if isinstance(item, dict):
            parts = content if isinstance(content := item.get("content"), list) else [{"text": content}]
            start += [gist for part in parts if isinstance(part, dict) and (gist := _gist(part))]
            if item.get("role") == "user":
                break
    return start


def _gist(part: Json) -> Any:
    """Clients move `cache_control` from one part to the next, and turn a part into a string."""
    if isinstance(part.get("text"), str):
        return without_billing_header(part["text"])
    return {key: value for key, value in part.items() if key != "cache_control"}
