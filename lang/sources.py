"""Finds and reads program files. Importing this is quick: it does not load the parser."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

from lanec.base.errors import Error, suggest
from lanec.base.text import decode_text

from .limits import MAX_FILE_BYTES

BUNDLED = Path(__file__).resolve().parent.with_name("programs")  # beside this folder, in a checkout and installed
PRELUDE = Path(__file__).resolve().with_name("prelude.step")
MODEL_TYPE = re.compile(r"^# model_type: (\S+)$", re.MULTILINE)


class Source(NamedTuple):
    path: Path  # absolute, with links followed
    shown: str  # what messages call it


def find_program(name: str | os.PathLike[str]) -> Path:
    """A file that exists, else the bundled program of that name, with or without `.step`."""
    text = os.fspath(name)
    if os.path.exists(text) and not os.path.isdir(text):
        return Path(text)
    bundled = _programs_in(BUNDLED)
    for candidate in (text, f"{text}.step"):
        if candidate in bundled:
            return BUNDLED / candidate
    if os.path.isdir(text):
        raise Error(f"`{text}` is a folder, not a program", "name a `.step` file")
    folder = os.path.dirname(text)
    nearby = [os.path.join(folder, file) for file in _programs_in(folder or ".")]
    raise Error(f"there is no program `{text}`", _nearest(text, nearby + bundled))


def bundled_program(model_type: str) -> Path:
    """The bundled program that has the line `# model_type: <model_type>`."""
    served = {
        kind: BUNDLED / file
        for file in _programs_in(BUNDLED)
        for kind in MODEL_TYPE.findall((BUNDLED / file).read_text(encoding="utf-8"))
    }
    if not isinstance(model_type, str) or model_type not in served:
        raise Error(
            f"no bundled program has the model type `{model_type}`",
            f"name a `.step` file of your own; the bundled model types are {', '.join(served)}",
        )
    return served[model_type]


def source_of(path: str | os.PathLike[str]) -> Source:
    real = Path(os.path.realpath(path))
    return Source(real, real.name if real.parent == BUNDLED or real == PRELUDE else os.fspath(path))


def fingerprint(path: Path) -> str | None:
    """What `Files.digests` holds for a path: where a link leads, a file's SHA-256, or none if there is no file."""
    if not os.path.isfile(path):
        return None
    if (real := os.path.realpath(path)) != str(path):
        return f"-> {real}"
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return "unreadable"


class Files:
    """Reads a program's files, and notes what a cache needs to tell that none has changed."""

    def __init__(self) -> None:
        self.digests: dict[str, str | None] = {}

    def read(self, source: Source) -> str:
        """The file's text, with `\\n` line ends. A byte that does not decode is harmless in a comment."""
        try:
            with source.path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise Error(
                f"cannot read `{source.shown}`: {error.strerror}", "check the path and its permissions"
            ) from None
        if len(data) > MAX_FILE_BYTES:
            raise Error(f"`{source.shown}` is too large for a program", f"the limit is {MAX_FILE_BYTES:,} bytes")
        self.digests[str(source.path)] = hashlib.sha256(data).hexdigest()
        return decode_text(data, f"`{source.shown}`", errors="replace")

    def find_used(self, name: str, user: Source) -> Source:
        """The file that `use name` means in `user`: the one beside it, else the bundled one."""
        beside, bundled = user.path.parent / name, BUNDLED / name
        if os.path.isfile(beside):
            found = source_of(beside)
            if found.path != beside:  # a link, which may come to lead elsewhere
                self.digests[str(beside)] = fingerprint(beside)
            if found.path.parent != BUNDLED:
                found = found._replace(shown=os.path.normpath(os.path.join(os.path.dirname(user.shown), name)))
            if found.path != user.path or not os.path.isfile(bundled):  # a file may extend its bundled namesake
                return found
        else:
            self.digests[str(beside)] = None
        if os.path.isfile(bundled):
            return source_of(bundled)
        nearby = [os.path.join(os.path.dirname(name), file) for file in _programs_in(beside.parent)]
        message = f"cannot find `{name}` beside `{user.shown}`, or among the bundled programs"
        raise Error(message, _nearest(name, nearby + _programs_in(BUNDLED)))


def _programs_in(folder: str | Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith(".step"))
    except (OSError, ValueError):
        return []


def _nearest(name: str, files: list[str]) -> str:
    """The shared ending is left out of the comparison, or any two short names would look alike."""
    hint = suggest(name.removesuffix(".step"), (file.removesuffix(".step") for file in files))
    return hint.replace("`?", ".step`?") or f"the bundled programs are {', '.join(_programs_in(BUNDLED))}"
