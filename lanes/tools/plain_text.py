"""Reads a user's text, however an editor or a shell saved it."""

from __future__ import annotations

import json
import os
from typing import BinaryIO

from lanec.ir.errors import Error

MAX_BYTES = 16 << 20


def read_text(stream: BinaryIO, what: str) -> str:
    """UTF-8, -16 or -32, with or without a mark. Lines end in `\\n`, and the last in nothing."""
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Error(f"{what} is too long", f"the limit is {MAX_BYTES:,} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise Error(f"{what} is not {error.encoding.upper()} text, at byte {error.start}", "save it as UTF-8") from None
    if "\0" in text:
        raise Error(f"{what} is not text", "give plain text, saved as UTF-8")
    return text.lstrip("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\n")


def read_text_file(path: str | os.PathLike[str]) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return read_text(file, f"`{path}`")
    except OSError as error:
        raise Error(f"cannot read `{path}`: {error.strerror}", "check the path and its permissions") from None
