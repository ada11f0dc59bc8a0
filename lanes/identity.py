"""Tells whether saved state belongs to a lane. Paths, file times, the target and lanec's code play no part."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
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

Identity = dict[str, Any]  # plain JSON


def identity_of(model: Model) -> Identity:
    return {
        "program": {"name": model.program.name, "digest": _program_digest(model)},
        "weights": {"quant": model.options.quant, "tensors": _weight_digests(model)},
        "config": _config_read(model),
    }


def check_identity(saved: Identity, model: Model, ours: Identity, path: Path) -> None:
    if saved["program"]["digest"] != ours["program"]["digest"]:
        theirs, name = saved["program"]["name"], ours["program"]["name"]
        which = f"a version of `{name}` with other statements" if theirs == name else f"`{theirs}`, not `{name}`"
        raise Error(f"{path} was saved from another program: {which}", SAME)
    theirs, tensors = saved["weights"]["tensors"], ours["weights"]["tensors"]
    if sorted(theirs.values()) != sorted(tensors.values()) or any(tensors.get(n, d) != d for n, d in theirs.items()):
        name = next(name for name in (*tensors, *theirs) if tensors.get(name) != theirs.get(name))
        raise Error(f"{path} was saved with other weights than {model.checkpoint.label}: `{name}` differs", SAME)
    if (quant := saved["weights"]["quant"]) != model.options.quant:
        raise Error(f"{path} was saved with other weights: `quant` was {quant}, and is {model.options.quant}", SAME)
    for keys, value in saved["config"]:
        entry: Any = model.config
        for key in keys:
            entry = entry.get(key) if isinstance(entry, Mapping) else None
        if (now := _plain(entry)) != value:
            raise Error(f"{path} was saved with another config: `{'.'.join(keys)}` was {value}, and is {now}", SAME)


def _program_digest(model: Model) -> str:
    """A bundled program is known by its name, since its text may improve; any other by its words."""
    if (main := source_of(model.program).path).parent == BUNDLED:
        return f"bundled {main.name}"
    paths = (Path(path) for path, digest in model.lifted.sources.items() if digest)
    texts = (Files().read(source_of(path)) for path in paths if path.parent != BUNDLED and path != PRELUDE)
    words = [[word for word in WORDS.findall(text) if not word.startswith("#")] for text in texts]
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


def _config_read(model: Model) -> list[list[Any]]:
    """The entries that the program reads, absent ones too. No other can change what its state means."""
    from lanec.lang.lifter import lift

    read: dict[tuple[str, ...], Any] = {}
    lift(model.program, _Watched(model.config, (), read), model.options.context)
    return [[list(keys), value] for keys, value in read.items()]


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
