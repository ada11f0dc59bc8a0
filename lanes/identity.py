"""Tells whether saved state belongs to a lane. Paths, file times, the target and lanec's code play no part."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lanec.codegen import cache as build_cache
from lanec.ir.errors import Error
from lanec.lang.sources import BUNDLED, PRELUDE, Files, source_of

from .model import Model
from .progress import progress
from .weights.source import Source

WORDS = re.compile(r"\"[^\"\n]*\"|#[^\n]*|\w+|\S")  # strings, comments, and the rest without its spaces
SAME = "restore it with the program, weights and config that saved it"


class Identity:
    """The program's files are read at once, since they may be edited while the lane runs. The rest waits."""

    def __init__(self, model: Model, files: Mapping[str, str | None]) -> None:
        self._model = model
        self._files = {path: digest for path, digest in files.items() if digest}
        self._program = _program_digest(model.program, map(Path, self._files))

    def record(self) -> dict[str, Any]:
        return {
            "program": {"name": self._model.program.name, "digest": self._program},
            "weights": {"quant": self._model.options.quant, "tensors": self._weights},
            "config": self._config,
        }

    def check(self, saved: Mapping[str, Any], path: Path) -> None:
        model = self._model
        if saved["program"]["digest"] != self._program:
            theirs, name = saved["program"]["name"], model.program.name
            which = f"a version of `{name}` with other statements" if theirs == name else f"`{theirs}`, not `{name}`"
            raise Error(f"{path} was saved from another program: {which}", SAME)
        theirs, ours = saved["weights"]["tensors"], self._weights
        # A later lanec may present a file's tensors under other names.
        if sorted(theirs.values()) != sorted(ours.values()) or any(ours.get(n, d) != d for n, d in theirs.items()):
            name = next(name for name in (*ours, *theirs) if ours.get(name) != theirs.get(name))
            raise Error(f"{path} was saved with other weights than {model.checkpoint.label}: `{name}` differs", SAME)
        if (quant := saved["weights"]["quant"]) != model.options.quant:
            raise Error(f"{path} was saved with other weights: `quant` was {quant}, and is {model.options.quant}", SAME)
        for keys, value in saved["config"]:
            entry: Any = model.config
            for key in keys:
                entry = entry.get(key) if isinstance(entry, Mapping) else None
            if (now := _plain(entry)) != value and repr(now) != repr(value):  # NaN is not equal to itself
                name = ".".join(map(str, keys))
                raise Error(f"{path} was saved with another config: `{name}` was {value}, and is {now}", SAME)

    @cached_property
    def _weights(self) -> dict[str, str]:
        return _weight_digests(self._model)

    @cached_property
    def _config(self) -> list[list[Any]]:
        """The entries that the program reads, absent ones too; all of them, if its files have changed since."""
        from lanec.lang.lifter import lift

        model, read = self._model, dict[tuple[str, ...], Any]()
        with suppress(Error):
            lifted = lift(model.program, _Watched(model.config, (), read), model.options.context)
            if self._files.items() <= lifted.sources.items():
                return [[list(keys), value] for keys, value in read.items()]
        return [[[key], _plain(value)] for key, value in model.config.items()]


def _program_digest(program: Path, files: Iterable[Path]) -> str:
    """A bundled program is known by its name, since its text may improve; any other by its words."""
    if (main := source_of(program).path).parent == BUNDLED:
        return f"bundled {main.name}"
    own = (path for path in files if path.parent != BUNDLED and path != PRELUDE and path.is_file())
    words = [[word for word in WORDS.findall(Files().read(source_of(path))) if word[0] != "#"] for path in own]
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()


def _weight_digests(model: Model) -> dict[str, str]:
    """Every byte is read, once for each set of files."""
    tensors = model.checkpoint.tensors or {source.key: source for source in model.sources.values()}

    def digests() -> dict[str, str]:
        with progress("Identifying the weights"):
            return {name: _digest(source) for name, source in tensors.items()}

    if model.checkpoint.identity is None:
        return digests()
    name = f"lanec-digests-{model.checkpoint.identity[:32]}"
    return json.loads(build_cache.entry(name, lambda path: path.write_text(json.dumps(digests()))).read_text())


def _digest(source: Source) -> str:
    digest = hashlib.sha256()
    for stretch in source.stretches():
        digest.update(np.ascontiguousarray(source.blocks(*stretch)).reshape(-1).data)
    return digest.hexdigest()[:16]


class _Watched(dict[str, Any]):
    def __init__(self, entries: Mapping[str, Any], keys: tuple[str, ...], read: dict[tuple[str, ...], Any]) -> None:
        super().__init__(entries)
        self._keys, self._read = keys, read

    def get(self, key: str, default: Any = None) -> Any:
        value, keys = super().get(key, default), (*self._keys, key)
        if isinstance(value, Mapping):
            return _Watched(value, keys, self._read)
        self._read[keys] = _plain(value)
        return value


def _plain(value: Any) -> Any:
    return json.loads(json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else repr(x)))
