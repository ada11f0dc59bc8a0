"""What a message may hold besides plain text: images, text files, and a header that is not meant for the model."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from lanec.base.errors import FieldError
from lanec.base.json_values import Json

from ..text.image_marks import IMAGE_MARK

# Claude Code starts its system prompt with this, and changes it in each request, so that no prefix would be found.
BILLING_HEADER = re.compile(r"\A\s*+x-anthropic-billing-header:(?:(?:[ \t]*+[\w.-]++=[^;\s]*+;?)++|.*+)\s*+")
DATA_URL = re.compile(r"data:([^,]{0,200}),", re.IGNORECASE)
TEXT_FILE = re.compile(r"text/|application/(json|xml|yaml|x-yaml|toml)\b")
NO_FETCHING = "the server fetches no URL and stores no file", "send the bytes themselves, in base64"
MOST_IMAGES = 256


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: Any, place: str) -> Json:
    """A part of a chat's message. It is checked here, so that an error names its `place` in the request."""
    _head(url, place)
    return {"type": "image_url", "image_url": {"url": url}}


def file_part(url: Any, place: str) -> Json:
    if not TEXT_FILE.match(_head(url, place)[1]):
        raise FieldError.unusable(place, "only text files can be read", "send its text, or its pages as images")
    try:
        return text_part(_data(url, place).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise FieldError.unusable(place, "the file is not in UTF-8") from None


def listed(given: Any, place: str) -> Iterator[tuple[Any, str]]:
    """The items of a list, each with its own place."""
    if not isinstance(given, list):
        raise FieldError.unusable(place, "it must be a list")
    return ((item, f"{place}[{index}]") for index, item in enumerate(given))


def unreadable(given: Any, place: str) -> FieldError:
    kind = given.get("type") if isinstance(given, dict) else None
    if not isinstance(kind, str):
        return FieldError.unusable(place, "it must be an object with a `type`")
    return FieldError.unusable(place, f"the type `{kind[:100]}` is not supported here, or lacks a field that it needs")


def without_billing_header(text: str) -> str:
    return BILLING_HEADER.sub("", text)


def plain_messages(messages: list[Any]) -> tuple[list[Any], list[bytes]]:
    """Messages with text as their content, in which each image has a mark, and the images' files in order."""
    plain, images = [], list[bytes]()
    for message, place in listed(messages, "messages"):
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            message = message | {"content": _text(message["content"], f"{place}.content", images)}
        match message:
            case {"role": "system" | "developer", "content": str(text)} if BILLING_HEADER.match(text):
                plain += [message | {"content": rest} for rest in [without_billing_header(text)] if rest]
            case _:
                plain.append(message)
    return plain, images


def _text(parts: list[Any], place: str, images: list[bytes]) -> str:
    """Newlines join the texts that are neighbours."""
    pieces: list[str] = []
    for part, at in listed(parts, place):
        match part:
            case {"type": "image_url", "image_url": {"url": url} | url}:
                if len(images) == MOST_IMAGES:
                    raise FieldError.unusable(at, f"a request may hold {MOST_IMAGES} images")
                images.append(_data(url, at))
                pieces.append(IMAGE_MARK)
                continue
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                pass
            case {"type": "refusal", "refusal": str(text)}:
                pass
            case {"type": "file", "file": dict(file)}:
                text = file_part(file.get("file_data"), at)["text"]
            case _:
                raise unreadable(part, at)
        pieces += ["\n", text] if pieces and pieces[-1] != IMAGE_MARK else [text]
    return "".join(pieces)


def _head(url: Any, place: str) -> re.Match[str]:
    if not (isinstance(url, str) and (head := DATA_URL.match(url))):
        raise FieldError.unusable(place, *NO_FETCHING)
    return head


def _data(url: Any, place: str) -> bytes:
    head = _head(url, place)
    try:
        data = unquote_to_bytes(url[head.end() :])
        if not head[1].lower().endswith(";base64"):
            return data
        letters = b"".join(data.split()).rstrip(b"=")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise FieldError.unusable(place, "its data is not valid base64") from None
