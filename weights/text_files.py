"""A checkpoint's text and JSON files."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lanec.programs
from lanec.base.errors import Error
from lanec.base.json_values import check_nesting, too_deep
from lanec.base.text import decode_text

from .files import DOWNLOAD_AGAIN, File

MAX_BYTES = 256 << 20
FILE_KEY = "lanec.file."  # then a name: in a GGUF, the text of a file that a checkpoint's folder would have


@dataclass(frozen=True)
class Enclosed:
    """The text files in a GGUF's keys, or one of them, with as much of a path's interface as their readers use."""

    metadata: Mapping[str, Any]
    name: str = ""

    def __truediv__(self, name: str) -> Enclosed:
        return Enclosed(self.metadata, name)

    def __str__(self) -> str:
        return f"the GGUF file's `{FILE_KEY}{self.name or '*'}`"

    def is_file(self) -> bool:
        return FILE_KEY + self.name in self.metadata


Place = Path | Enclosed


def side_files(folder: Path | None, metadata: Mapping[str, Any] | None) -> Place | None:
    """Where a checkpoint's tokenizer and generation config are, if it has such files."""
    is_enclosing = metadata and any(key.startswith(FILE_KEY) and not key.endswith(".step") for key in metadata)
    return Enclosed(metadata) if metadata and is_enclosing else folder


def read_text(path: str | os.PathLike[str] | Enclosed) -> str:
    if isinstance(path, Enclosed):
        if not isinstance(text := path.metadata[FILE_KEY + path.name], str):
            raise Error(f"{path} is not text", DOWNLOAD_AGAIN)
        return text
    file = File(Path(path))
    if file.size > MAX_BYTES:
        raise Error(f"{path} has {file.size:,} bytes, too many for text", f"the limit is {MAX_BYTES:,}")
    return decode_text(file.read(0, file.size), str(path))


def read_json(path: str | os.PathLike[str] | Enclosed) -> dict[str, Any]:
    """The object in a JSON file."""
    content = parse_json(read_text(path), str(path))
    if not isinstance(content, dict):
        raise Error(f"{path} does not hold a JSON object", 'it should look like {"key": value, ...}')
    return content


def optional_json(path: Place) -> dict[str, Any]:
    return read_json(path) if (path.is_file() if isinstance(path, Enclosed) else os.path.lexists(path)) else {}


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
