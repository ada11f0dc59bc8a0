"""Keys for the build cache: digests of values, of files, and of lanec itself."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping, Set
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]  # the `lanec` package
LIBRARIES = ("gguf", "lark", "ml_dtypes", "numpy")  # those that parse a program or convert weights


def digest(*parts: object, opaque: bool = False) -> str:
    """A hash of whole values, with their types. With `opaque`, an object that is not data counts only by its type."""
    return hashlib.sha256(b"".join(_encoded(parts, opaque))).hexdigest()[:32]


def _encoded(value: object, opaque: bool) -> Iterator[bytes]:
    content: bytes | list[object]
    if isinstance(value, np.ndarray | np.generic):
        content = [value.dtype.name, value.shape, value.tolist()]
    elif isinstance(value, bytes):
        content = value
    elif value is None or isinstance(value, str | int | float | os.PathLike):
        content = (hex(value) if isinstance(value, int) else str(value)).encode(errors="surrogatepass")
    elif isinstance(value, list | tuple):
        content = list(value)
    elif isinstance(value, Mapping):
        content = list(value.items())
    elif isinstance(value, Set):
        content = [*sorted(digest(item, opaque=opaque) for item in value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        content = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif opaque:
        content = b""
    else:
        raise TypeError(f"a {type(value).__name__} cannot be part of a cache key")
    yield f"{type(value).__name__} {len(content)} ".encode()
    if isinstance(content, bytes):
        yield content
    else:
        for item in content:
            yield from _encoded(item, opaque)


def version_of(status: os.stat_result) -> tuple[int, ...]:
    """A value that changes when a file is written or replaced. A tool can restore size and mtime, but not ctime."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def own_digest() -> str:
    """A hash of lanec's files, and of its libraries' versions. Where it is installed plays no part."""
    files = {}
    for folder, subfolders, names in os.walk(ROOT, followlinks=True):
        subfolders[:] = set(subfolders) - {"__pycache__"}
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            files[str(path).removeprefix(str(ROOT))] = path.read_bytes()
    return digest(sorted(files.items()), [_installed_as(name) for name in LIBRARIES])


def _installed_as(library: str) -> list[str]:
    """Names such as `gguf-0.19.0.dist-info`. Importing importlib.metadata would add 20 ms to a warm start."""
    spec = find_spec(library)
    beside = os.listdir(Path(spec.origin).parents[1]) if spec and spec.origin else []
    return sorted(name for name in beside if name.startswith(f"{library}-"))
