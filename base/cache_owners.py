"""Which model each entry of the build cache was made for, and the removal of entries."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from . import cache
from .errors import Error, suggest
from .keys import digest

RECORD = "lanec-owner-"
# An entry, its stamp or lock, or a half-written one. The folder may hold a user's other files too.
OWN_FILE = re.compile(r"(?:partial-)?(lanec-[\w-]+-[0-9a-f]{32}(?:\.(?!ok$|lock$)\w+)?)(?:\.ok|\.lock)?")


class Owned(NamedTuple):
    model: str
    builds: int
    size: int  # bytes, with the entries that it shares
    used: float  # when it was last loaded


def claim(model: str, names: Collection[str]) -> None:
    """Records that one build of a model uses these entries."""
    record = {"model": model, "entries": sorted(names)}
    with contextlib.suppress(cache.CacheFull):
        cache.entry(f"{RECORD}{digest(record)}", lambda path: path.write_text(json.dumps(record)))


def _claims() -> dict[str, list[list[str]]]:
    """For each model and each of its builds, the record's name and then the entries'."""
    claims = defaultdict(list)
    for path, _ in cache.entries():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # it was trimmed, or is damaged
            if path.name.startswith(RECORD):
                record = json.loads(path.read_bytes())
                claims[str(record["model"])].append([path.name, *map(str, record["entries"])])
    return claims


def _names(builds: Iterable[list[str]]) -> set[str]:
    return {name for build in builds for name in build}


def usage() -> tuple[list[Owned], int, int]:
    """The models, the largest first; the bytes that belong to none; and all bytes."""
    sizes, folder, claims = {path.name: size for path, size in cache.entries()}, cache.cache_folder(), _claims()
    models = []
    for model, builds in claims.items():
        with contextlib.suppress(OSError):  # another process may be trimming
            used = max((folder / f"{build[0]}{cache.STAMP}").stat().st_mtime for build in builds)
            models.append(Owned(model, len(builds), sum(sizes.get(name, 0) for name in _names(builds)), used))
    unowned = sizes.keys() - _names(build for builds in claims.values() for build in builds)
    return sorted(models, key=lambda owned: -owned.size), sum(sizes[name] for name in unowned), sum(sizes.values())


def remove(models: Collection[str] | None) -> int:
    """Removes the entries that only these models use, or with none named, all. Gives the bytes that were freed."""
    with cache.exclusive():
        claims = _claims()
        going = {_known(model, claims) for model in models or ()}
        kept = _names(build for model in claims.keys() - going for build in claims[model])
        names, freed = _names(build for model in going for build in claims[model]) - kept, 0
        for path in cache.cache_folder().iterdir():
            if (own := OWN_FILE.fullmatch(path.name)) and (models is None or own[1] in names):
                try:
                    freed += path.stat().st_size * (path.suffix != cache.STAMP)
                    path.unlink()
                except OSError as error:
                    raise Error(f"cannot remove {path}: {error.strerror}", "check its permissions") from None
    return freed


def _known(model: str, known: Collection[str]) -> str:
    for name in (model, os.path.abspath(Path(os.path.expanduser(model)))):
        if name in known:
            return name
    raise Error(f"the build cache has nothing for `{model}`", suggest(model, known, "`lanec cache` lists the models"))
