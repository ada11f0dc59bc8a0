"""Reads a value that stands between tags. A string has no quotes there, so only the schema tells "7" from 7."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from .literals import read_literal
from .schemas import Schema, kind_of
from .syntax import KEY_AGAIN, Tags

CDATA = ("<![CDATA[", "]]>")


def is_whole(text: str, tags: Tags, key: str) -> bool:
    """Whether a closing tag after the text ends the value, and is not part of it."""
    if tags.cdata and text.lstrip().startswith(CDATA[0]):
        return text.rstrip().endswith(CDATA[1])
    opening, closing = _around(tags, key)
    return not tags.nests or text.count(opening) <= text.count(closing)


def unpadded(text: str, tags: Tags) -> str:
    """Without the whitespace that the template puts around every value."""
    text = text.removeprefix(tags.after_key[len(tags.after_key.rstrip()) :])
    return text.removesuffix(tags.after_value.removesuffix(tags.after_value.lstrip()))


def tagged_value(text: str, tags: Tags, schema: Schema, said_text: bool | None = None) -> Any:
    """`said_text` is whether the tag calls it a string, which counts where the schema allows both."""
    kinds = schema.kinds
    if tags.cdata and text.startswith(CDATA[0]) and text.endswith(CDATA[1]):
        return text[len(CDATA[0]) : -len(CDATA[1])]
    if kinds == {"string"} or (said_text and (not kinds or "string" in kinds)):
        return text
    if tags.nests and (text.lstrip().startswith(tags.before_key.strip()) or not text.strip()):
        return _nested(text, tags, schema)
    try:
        value = _parsed(text)
    except (ValueError, RecursionError):
        return text
    if "string" not in kinds:
        return value
    allowed = not isinstance(value, str) and bool({kind_of(value), "number" * (type(value) is int)} & kinds)
    plain = value is not None and kind_of(value) not in ("array", "object") and said_text is None
    return value if allowed and not (plain and _takes(schema, text)) else text


def _takes(schema: Schema, text: str) -> bool:
    listed = [option["enum"] for option in schema.options if isinstance(option.get("enum"), list)]
    return schema.takes_any_text or not listed or any(text in values for values in listed)


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        json.dumps(value := json.loads(text), allow_nan=False, ensure_ascii=False).encode()
        return value
    return read_literal(text)


def _around(tags: Tags, key: str) -> tuple[str, str]:
    return (tags.before_key + key + tags.after_key).strip(), tags.after_value.replace(KEY_AGAIN, key).strip()


def _nested(text: str, tags: Tags, schema: Schema) -> Any:
    """A list's items are tags of one name."""
    pairs, rest, kinds = [], text, schema.kinds
    while rest.lstrip().startswith(tags.before_key.strip()):
        key, _, rest = rest.lstrip().removeprefix(tags.before_key.strip()).partition(tags.after_key.strip())
        closing = _around(tags, key)[1]
        inner, found, rest = rest.partition(closing)
        while found and not is_whole(inner, tags, key):
            more, found, rest = rest.partition(closing)
            inner += closing + more
        pairs.append((key, unpadded(inner, tags)))
    if not pairs and not kinds & {"array", "object"}:
        return None if kinds and "string" not in kinds else text
    if "array" in kinds or ("object" not in kinds and all(key == "item" for key, _ in pairs)):
        return [tagged_value(inner, tags, schema.of_items()) for _, inner in pairs]
    return {key: tagged_value(inner, tags, schema.of_key(key)) for key, inner in pairs}
