"""Finds and reads program files. Importing this is quick: it does not load the parser."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lanec.base.errors import Error, suggest
from lanec.base.text import decode_text

from .limits import MAX_FILE_BYTES

BUNDLED = Path(__file__).resolve().parent.with_name("programs")  # beside this folder, in a checkout and installed
PRELUDE = Path(__file__).resolve().with_name("prelude.step")
MODEL_TYPE = re.compile(r"^# model_type: (\S+)$", re.MULTILINE)
SIGN_OF_TEXT = re.compile(r"""[\n\r{]|^\s*use\s*["']""")  # every program with a step has one of these


class Source(NamedTuple):
    path: Path  # absolute, with links followed; relative for a file that is held in memory
    shown: str  # what messages call it


@dataclass(frozen=True)
class Held:
    """A program in memory: source text, or the files that came with a checkpoint."""

    name: str  # of the main file
    files: Mapping[str, bytes]  # by relative path, with no `.` or `..` in it
    folder: Path | None = None  # where `use` may also look. Without one, it reaches only the bundled programs.

    def __str__(self) -> str:
        return self.name


ProgramSource = Path | Held


def find_program(name: str | os.PathLike[str]) -> ProgramSource:
    """A file that exists, else the bundled program of that name, with or without `.step`, else source text."""
    text = os.fspath(name)
    if os.path.exists(text) and not os.path.isdir(text):
        return Path(text)
    if found := bundled_file(text) or bundled_file(f"{text}.step"):
        return found
    if isinstance(name, str) and SIGN_OF_TEXT.search(name):
        return Held("<text>", {"<text>": name.encode(errors="replace")}, Path.cwd())
    if os.path.isdir(text):
        raise Error(f"`{text}` is a folder, not a program", "name a `.step` file")
    folder = os.path.dirname(text)
    nearby = [os.path.join(folder, file) for file in _programs_in(folder or ".")]
    raise Error(f"there is no program `{text}`", _nearest(text, nearby + _programs_in(BUNDLED)))


def bundled_file(name: str) -> Path | None:
    return BUNDLED / name if name in _programs_in(BUNDLED) else None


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


def source_of(path: str | ProgramSource) -> Source:
    if isinstance(path, Held):
        return Source(Path(path.name), path.name)
    real = Path(os.path.realpath(path))
    return Source(real, real.name if real.parent == BUNDLED or real == PRELUDE else os.fspath(path))


def are_current(digests: Mapping[str, str | None]) -> bool:
    """Whether the files on disk are as `Files.digests` found them."""
    return all(fingerprint(Path(path)) == expected for path, expected in digests.items() if os.path.isabs(path))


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
        self.held = Held("", {})
        self.digests: dict[str, str | None] = {}
        self.texts: dict[Path, str] = {}  # in the order of reading
        self.uses: dict[tuple[Path, str], Path] = {}  # what each file's `use` of each name found

    def hold(self, program: ProgramSource) -> None:
        if isinstance(program, Held):
            self.held = program

    def read(self, source: Source) -> str:
        """The file's text, with `\\n` line ends. A byte that does not decode is harmless in a comment."""
        data = _read_file(source) if source.path.is_absolute() else self.held.files[source.path.as_posix()]
        if len(data) > MAX_FILE_BYTES:
            raise Error(f"`{source.shown}` is too large for a program", f"the limit is {MAX_FILE_BYTES:,} bytes")
        self.digests[str(source.path)] = hashlib.sha256(data).hexdigest()
        self.texts[source.path] = decode_text(data, f"`{source.shown}`", errors="replace")
        return self.texts[source.path]

    def find_used(self, name: str, user: Source) -> Source:
        """The file that `use name` means in `user`: the one beside it, else the bundled one."""
        found = self._on_disk(name, user, user.path.parent) if user.path.is_absolute() else self._in_memory(name, user)
        self.uses[user.path, name] = found.path
        return found

    def _in_memory(self, name: str, user: Source) -> Source:
        beside, bundled = Path(os.path.normpath(user.path.parent / name)), bundled_file(os.path.normpath(name))
        if beside.as_posix() in self.held.files and (beside != user.path or not bundled):
            return Source(beside, beside.as_posix())
        if self.held.folder is not None:
            return self._on_disk(name, user, self.held.folder)
        if bundled:
            return source_of(bundled)
        message = f"cannot find `{name}` among the checkpoint's program files, or the bundled programs"
        raise Error(message, "a checkpoint's program can use only the files that its config lists, and bundled ones")

    def _on_disk(self, name: str, user: Source, folder: Path) -> Source:
        beside, bundled = folder / name, BUNDLED / name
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


def _read_file(source: Source) -> bytes:
    try:
        with source.path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Error(f"cannot read `{source.shown}`: {error.strerror}", "check the path and its permissions") from None


def _programs_in(folder: str | Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith(".step"))
    except (OSError, ValueError):
        return []


def _nearest(name: str, files: list[str]) -> str:
    """The shared ending is left out of the comparison, or any two short names would look alike."""
    hint = suggest(name.removesuffix(".step"), (file.removesuffix(".step") for file in files))
    return hint.replace("`?", ".step`?") or f"the bundled programs are {', '.join(_programs_in(BUNDLED))}"
