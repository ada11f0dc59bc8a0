"""Text from a file or a pipe, which reads the same however an editor or a shell saved it."""

import os
import sys
import unicodedata
from typing import BinaryIO

from lanec.base.errors import Error
from lanec.base.text import decode_text

MAX_BYTES = 16 << 20


def is_typed(path: str | None) -> bool:
    """Whether there is neither a file nor a pipe, but a terminal."""
    return path is None and sys.stdin is not None and sys.stdin.isatty()


def given_text(path: str | None, noun: str, hint: str) -> str:
    """The text from the file, or from the pipe if the path is `-` or none. It is never empty."""
    if path is not None and path != "-":
        try:
            with open(os.path.expanduser(path), "rb") as file:
                text = _read(file, f"`{path}`")
        except OSError as error:
            raise Error(f"cannot read `{path}`: {error.strerror}", "check the path and its permissions") from None
        if not text:
            raise Error(f"there is no {noun} in `{path}`", "the file is empty, or has only blank lines")
    elif sys.stdin is None or is_typed(path) or not (text := _read(sys.stdin.buffer, f"the piped {noun}")):
        raise Error(f"there is no {noun}", hint)
    return text


def given_lines(texts: list[str] | None, path: str | None, flag: str) -> list[str]:
    """The texts that came with `flag`, else the lines of the file or the pipe, without spaces at their ends."""
    if texts and path is not None:
        raise Error(f"both `{flag}` and `--file` are given", "give one of them")
    hint = f"give `{flag} TEXT` or `--file PATH`, or pipe lines in"
    return texts or [line.rstrip() for line in given_text(path, "text", hint).split("\n")]


def _read(stream: BinaryIO, what: str) -> str:
    """Accents are joined to their letters. The last line's end goes, and so do blank lines after it."""
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Error(f"{what} is too long", f"the limit is {MAX_BYTES:,} bytes")
    text = unicodedata.normalize("NFC", decode_text(data, what))
    words = text.rstrip()
    return words and words + text[len(words) :].partition("\n")[0]
