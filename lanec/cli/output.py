"""Results go to stdout and all else to stderr, as plain text: nothing is read as markup."""

import codecs
import contextlib
import io
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, TextIO

from lanec.base.errors import Error

INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports the two signals
WRITE_SECONDS = 1 / 30
PLAIN = {"┌": "-", "─": "-", "├": "|", "│": "|", "→": "->", "×": "x", "…": "...", "±": "+-"}


def prepare_streams() -> None:
    """A character that a stream cannot encode gets a plain stand-in, or an escape."""
    codecs.register_error("lanec", _stand_in)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="lanec")


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(PLAIN.get(c) or ascii(c)[1:-1] for c in error.object[error.start : error.end]), error.end


def write(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            sys.exit(PIPE_CLOSED)
        raise Error(f"cannot write the output: {error.strerror}", "send it somewhere else") from None


def stream(pieces: Iterable[str], write: Callable[[str], None] = write) -> None:
    """Writes pieces as a line. Quick ones are joined: each write wakes a reader, which takes a core from the model."""
    held, due = "", 0.0
    try:
        for piece in pieces:
            held += piece
            if (now := monotonic()) >= due:
                text, held, due = held, "", now + WRITE_SECONDS
                write(text)
    except (Error, KeyboardInterrupt):
        write(held + "\n" * (due > 0))  # so that what follows starts a line
        raise
    write(held + "\n")


def say(text: str, end: str = "\n") -> None:
    if sys.stderr is not None:
        try:
            print(text, end=end, file=sys.stderr, flush=True)
        except OSError:
            _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Python flushes a stream once more at exit, and would complain."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def show(result: Mapping[str, Any], as_json: bool, lines: Callable[[Any], Iterable[str]]) -> None:
    if as_json:
        write_json(result)
    else:
        write("\n".join(lines(result)) + "\n")


def write_json(result: Mapping[str, Any]) -> None:
    """JSON has no infinity and no NaN, so they become null."""
    finite = json.loads(json.dumps(result, default=str), parse_constant=lambda _: None)
    write(json.dumps(finite) + "\n")


def save(path: Path, content: bytes) -> None:
    try:
        Path(os.path.expanduser(path)).write_bytes(content)
    except OSError as error:
        raise Error(f"cannot write `{path}`: {error.strerror}", "name a file in a folder that can be written") from None
