"""A checkpoint's text and JSON files."""

from __future__ import annotations

import json
import os
from functools import cache
from pathlib import Path
from typing import Any

import lanec.programs
from lanec.base.errors import Error
from lanec.base.json_values import check_nesting, too_deep
from lanec.base.text import decode_text

from .files import File

MAX_BYTES = 256 << 20


def read_text(path: str | os.PathLike[str]) -> str:
    file = File(Path(path))
    if file.size > MAX_BYTES:
        raise Error(f"{path} has {file.size:,} bytes, too many for text", f"the limit is {MAX_BYTES:,}")
    return decode_text(file.read(0, file.size), str(path))


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The object in a JSON file."""
    content = parse_json(read_text(path), str(path))
    if not isinstance(content, dict):
        raise Error(f"{path} does not hold a JSON object", 'it should look like {"key": value, ...}')
    return content


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if os.path.lexists(path) else {}


@cache
def bundled(name: str) -> dict[str, Any]:
    """A JSON file among the bundled programs."""
    return read_json(Path(lanec.programs.__file__).with_name(name))


def parse_json(text: str, what: str) -> Any:
    """`Infinity` and `NaN` are numbers. The value is shallow enough to copy, compare and print by recursion."""
    try:
        value = json.loads(text, object_hook=_tagged_float)
    except json.JSONDecodeError as error:
        hint = "correct it there; JSON has double quotes, and no comments or trailing commas"
        raise Error(f"{what}:{error.lineno}:{error.colno}: not valid JSON: {error.msg}", hint) from None
    except RecursionError:
        raise too_deep(what) from None
    except ValueError:
        raise Error(f"{what} is damaged: a number has thousands of digits", "correct it there") from None
    check_nesting(value, what)
    return value


def _tagged_float(part: dict[str, Any]) -> Any:
    """transformers writes what JSON has no number for as {"__float__": "Infinity"}."""
    if len(part) == 1 and part.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(part["__float__"])
    return part
