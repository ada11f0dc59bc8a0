"""Reads a user's text, however an editor or a shell saved it."""

from __future__ import annotations

import os
from typing import BinaryIO

from lanec.ir.errors import Error
from lanec.ir.text import decode_text

MAX_BYTES = 16 << 20


def read_text(stream: BinaryIO, what: str) -> str:
    """The last line ends in nothing."""
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Error(f"{what} is too long", f"the limit is {MAX_BYTES:,} bytes")
    return decode_text(data, what).rstrip("\n")


def read_text_file(path: str | os.PathLike[str]) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return read_text(file, f"`{path}`")
    except OSError as error:
        raise Error(f"cannot read `{path}`: {error.strerror}", "check the path and its permissions") from None
