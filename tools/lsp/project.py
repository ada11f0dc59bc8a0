"""The files at one moment: the editor's buffers, and the disk for all others."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from lanec.base.errors import Error, Origin, Span
from lanec.lang.library import BUILT_IN, DEFAULTS
from lanec.lang.lifter import GIVEN
from lanec.lang.limits import MAX_USE_DEPTH
from lanec.lang.sources import PRELUDE, Files, Held, Source, source_of
from lanec.lang.values import Routine
from lanec.weights.checkpoint import read_config, read_json
from lanec.weights.config import folder_config

from .names import Definition, Index, index_of
from .text import parsed_leniently

CONFIG_COMMENT = re.compile(r"^\s*# config: *(\S.*?) *$")
CONFIG_HINT = "give the path of a JSON file, a checkpoint's folder or a GGUF file, or a JSON object"


class Buffers(Files):
    """Reads a file that is open from its buffer."""

    def __init__(self, texts: Mapping[Path, str]) -> None:
        super().__init__()
        self._texts = texts

    def read(self, source: Source) -> str:
        if source.path not in self._texts:
            return super().read(source)
        reader = Files()  # so that a buffer meets the limits that its file will
        reader.hold(Held("buffer", {"buffer": self._texts[source.path].encode("utf-8-sig", "replace")}))
        return reader.read(source._replace(path=Path("buffer")))


class Project:
    def __init__(self, texts: Mapping[Path, str], config: str | None = None) -> None:
        """`texts` are the buffers, by real path. `config` is the editor's setting: an absolute path."""
        self.texts, self._config = texts, config
        self._indices: dict[Path, Index] = {}
        self._reading: list[Path] = []

    def index(self, path: Path) -> Index:
        if path not in self._indices:
            if path in self._reading or len(self._reading) > MAX_USE_DEPTH:
                raise Error(f"`use` goes in a circle at `{path.name}`, or nests too deeply", "use fewer files")
            source = source_of(path)
            parsed = parsed_leniently(Buffers(self.texts).read(source), source.shown)
            self._reading.append(path)
            built_in = _written_in_python() if path == PRELUDE else _built_in()
            self._indices[path] = index_of(path, parsed, built_in, partial(self._used, source))
            self._reading.pop()
        return self._indices[path]

    def _used(self, user: Source, name: str) -> Index:
        return self.index(Files().find_used(name, user).path)

    def user_of(self, path: Path) -> Index | None:
        """A program that uses this file: one that is open, or else one beside it that names it."""
        for other in dict.fromkeys([*self.texts, *self._naming(path)]):
            with suppress(Error):
                if (index := self.index(other)).has_step and path in index.files():
                    return index
        return None

    def _naming(self, path: Path) -> Iterator[Path]:
        for name in sorted(files_in(path.parent)):
            with suppress(Error):
                if name.endswith(".step") and path.name in Files().read(source := source_of(path.parent / name)):
                    yield source.path

    def config(self, index: Index) -> Mapping[str, Any] | None:
        """A `# config:` comment's. Else the config.json beside the file, or the setting's, if it fits this program."""
        for number, line in enumerate(index.parsed.lines, 1):
            if found := CONFIG_COMMENT.match(line):
                try:
                    return _config_at(found[1], index.path.parent)
                except Error as error:
                    span = Span(source_of(index.path).shown, number, found.start(1) + 1, len(found[1]), line)
                    raise error.at(Origin(span)) from None
        places = ["."] * os.path.isfile(index.path.with_name("config.json")) + [*filter(None, [self._config])]
        keys = keys_read(index, [])
        configs = (_config_at(place, index.path.parent) for place in places if keys)
        return next((config for config in configs if not config.keys().isdisjoint(keys)), None)


def keys_read(index: Index, part: list[str]) -> list[str]:
    """The keys of a part of the config that a program's files name."""
    text = "\n".join(line for each in index.files().values() for line in each.parsed.lines)
    return re.findall(rf"\b{re.escape('.'.join(['config', *part]))}(?:\.|\[[\"'])(\w+)", text)


def files_in(folder: Path) -> list[str]:
    """Their names. A folder's ends with `/`."""
    try:
        with os.scandir(folder) as entries:
            return [x.name + "/" * x.is_dir() for x in entries if x.is_dir() or x.is_file()]
    except (OSError, ValueError):
        return []


def _config_at(text: str, folder: Path) -> Mapping[str, Any]:
    """Never a Hugging Face id: opening a file must not reach the network."""
    if text.startswith("{"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise Error(f"this config is not valid JSON: {error}", CONFIG_HINT) from None
    path = folder if "\0" in text else folder / os.path.expanduser(text)
    if os.path.isfile(path / "config.json"):
        return folder_config(path)
    if not os.path.isfile(path):
        raise Error(f"there is no config at {path}", CONFIG_HINT)
    return _gguf_config(path, path.stat().st_mtime_ns) if path.suffix == ".gguf" else read_json(path)


@lru_cache(maxsize=4)
def _gguf_config(path: Path, version: int) -> Mapping[str, Any]:
    """A header with a vocabulary is too slow to read at each keystroke."""
    return read_config(path)


@cache
def _written_in_python() -> dict[str, Definition]:
    values = BUILT_IN | {"defaults": DEFAULTS} | dict.fromkeys(GIVEN)
    return {
        name: Definition(name, "fn", routine=value) if isinstance(value, Routine) else Definition(name, "value")
        for name, value in values.items()
    }


@cache
def _built_in() -> dict[str, Definition]:
    names = _written_in_python() | Project({}).index(PRELUDE).exported
    return {name: definition for name, definition in names.items() if not name.startswith("_")}
