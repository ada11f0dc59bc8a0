"""Results go to stdout and all else to stderr, as plain text: nothing is read as markup."""

import codecs
import contextlib
import io
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from lanec.ir.errors import Error

INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports the two signals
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


def notice_printer() -> Callable[..., None]:
    """A stand-in for `warnings.showwarning`. A command may build several lanes, so it says each thing once."""
    said = set()

    def show_warning(message: object, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            say(f"note: {message}")

    return show_warning


def show(result: Mapping[str, Any], as_json: bool, lines: Callable[[Any], Iterable[str]]) -> None:
    write((json_text(result) if as_json else "\n".join(lines(result))) + "\n")


def json_text(value: Any) -> str:
    return json.dumps(_finite(value), default=str)


def _finite(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they become null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def save(path: Path, content: bytes) -> None:
    try:
        path.expanduser().write_bytes(content)
    except OSError as error:
        raise Error(f"cannot write `{path}`: {error.strerror}", "name a file in a folder that can be written") from None


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Indented columns. A heading that starts with `>` aligns right; headings that are all empty are left out."""
    headings = [heading.removeprefix(">") for heading in header]
    cells = [[str(cell) for cell in row] for row in rows]
    cells = [headings] * bool(cells and any(headings)) + cells
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.rjust if heading.startswith(">") else str.ljust for heading in header]
    return [
        "  " + "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)).rstrip()
        for row in cells
    ]


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def times(count: int) -> str:
    return f"×{count}" if count > 1 else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
