"""The one way from a user's bytes to text, so that every file reads the same however an editor saved it."""

from __future__ import annotations

import json

from .errors import Error


def decode_text(data: bytes, what: str, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, with or without a BOM. Lines end in `\\n`. `errors` is as for `bytes.decode`."""
    try:
        text = data.decode(json.detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        raise Error(f"{what} is not {error.encoding.upper()} text, at byte {error.start}", "save it as UTF-8") from None
    if "\0" in text:
        raise Error(f"{what} is not a text file", "give plain text, saved as UTF-8")
    return plain_lines(text)


def plain_lines(text: str) -> str:
    """The text without the BOM and the line ends that an editor gave it."""
    return text.lstrip("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
