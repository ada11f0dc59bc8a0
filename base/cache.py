"""The build cache: files that are made once, by one process at a time, and checked before each use."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import hashlib
import json
import mmap
import os
import shutil
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from .errors import Error, Notice
from .progress import progress

SAMPLES, SAMPLE_BYTES = 64, 16 << 10  # a file larger than these together is checked by its size and its samples
DEFAULT_LIMIT_GB = 64.0
STAMP = ".ok"
TALLY = f"lanec-total-{0:032}"  # the entries' bytes, and when they were last listed; named like an entry, for `--clear`
GRACE_SECONDS = 600  # an entry that was used this recently is kept: a starting lane may not have opened it yet
ABANDONED_SECONDS = 24 * 3600
TRIMMED_SHARE = 0.9  # of the limit: a full cache makes room for many entries at once

_choosing_stand_in = threading.Lock()  # libraries are built by several threads, which must agree on a folder


class CacheFull(Error):
    """An entry cannot be written."""


def cache_folder() -> Path:
    """`LANEC_CACHE`, else the user's cache folder. If that cannot be written, a folder that lasts for this process."""
    if chosen := os.environ.get("LANEC_CACHE"):
        return _usable(Path(os.path.expanduser(chosen)).absolute())
    from platformdirs import user_cache_path

    return _usable(user_cache_path("lanec"))


def _usable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        with _choosing_stand_in:
            return _stand_in(folder, error.strerror)
    return folder


@cache
def _stand_in(folder: Path, reason: str | None) -> Path:
    message = f"cannot write to the build cache {folder} ({reason}), so each start compiles again; set LANEC_CACHE"
    warnings.warn(message, Notice, stacklevel=1)
    stand_in, owner = tempfile.mkdtemp(prefix="lanec-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(stand_in, ignore_errors=True)

    return Path(stand_in)


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Holds off `exclusive`, from finding or making entries until they are open. An open file outlasts its name."""
    with _folder_to_lock() as folder:
        with contextlib.suppress(OSError):  # a file system without locks still serves as a cache
            fcntl.flock(folder, fcntl.LOCK_SH)
        yield


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Waits until no process is making or opening entries, and keeps others waiting meanwhile."""
    with _folder_to_lock() as folder:
        try:
            with progress("Waiting for the models that are loading"):
                fcntl.flock(folder, fcntl.LOCK_EX)
        except OSError as error:
            hint = "delete its files yourself, while no model is loading"
            raise Error(f"cannot lock the build cache {cache_folder()}: {error.strerror}", hint) from None
        yield


@contextlib.contextmanager
def _folder_to_lock() -> Iterator[int]:
    folder = os.open(cache_folder(), os.O_RDONLY)
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep the lock
        os.close(folder)


def find(name: str) -> Path | None:
    """An entry, if it is there and whole."""
    path = cache_folder() / name
    stamp = path.with_name(name + STAMP)
    try:
        if stamp.read_bytes() != _fingerprint(path):
            return None
        os.utime(stamp)  # marks it as recently used
    except OSError:
        return None
    return path


def entry(name: str, make: Callable[[Path], object], refresh: bool = False) -> Path:
    """An entry, made by writing the path that `make` is given unless it is already whole."""
    if not refresh and (path := find(name)):
        return path
    from filelock import FileLock

    path, limit = cache_folder() / name, _limit()
    partial = path.with_name(f"partial-{name}")
    try:
        with in_use(), FileLock(path.with_name(name + ".lock")):
            if refresh or not find(name):
                try:
                    partial.unlink(missing_ok=True)  # a killed process may have left one
                    make(partial)
                    fingerprint = _fingerprint(partial, sync=True)
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
                path.with_name(name + STAMP).write_bytes(fingerprint)
    except OSError as error:
        hint = "free some space there, or point LANEC_CACHE at another folder"
        raise CacheFull(f"cannot write {path}: {error.strerror}", hint) from None
    _count(path, limit)
    return path


def remembered(name: str, compute: Callable[[], Any]) -> Any:
    """A JSON value that is kept as an entry, if there is room."""
    with in_use():
        if path := find(name):
            return json.loads(path.read_bytes())
    value = compute()
    with contextlib.suppress(CacheFull):
        entry(name, lambda path: path.write_text(json.dumps(value)))
    return value


def ask_for_huge_pages(mapping: mmap.mmap) -> None:
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        mapping.madvise(mmap.MADV_HUGEPAGE)


def _fingerprint(path: Path, sync: bool = False) -> bytes:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= SAMPLES * SAMPLE_BYTES:
            samples = file.read()
        else:
            if sync:  # samples would not show what a power cut had lost
                os.fsync(file.fileno())
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
                ask_for_huge_pages(mapping)  # a plain read would leave small pages, which no huge one can replace
                samples = b"".join(mapping[start : start + SAMPLE_BYTES] for start in range(0, size, size // SAMPLES))
    return f"{size} {hashlib.sha256(samples).hexdigest()}".encode()


def entries() -> list[tuple[Path, int]]:
    """Each entry and its size, the most recently used first."""
    found = []
    for stamp in cache_folder().glob(f"lanec-*{STAMP}"):
        with contextlib.suppress(OSError):  # another process may be trimming
            found.append((stamp.stat().st_mtime, stamp.with_suffix(""), stamp.with_suffix("").stat().st_size))
    return [(path, size) for _, path, size in sorted(found, reverse=True)]


def _limit() -> float:
    setting = os.environ.get("LANEC_CACHE_GB") or DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        if float(setting) >= 0:
            return float(setting) * 1e9
    raise Error(f"LANEC_CACHE_GB is `{setting}`", "set it to a number of gigabytes")


def _count(added: Path, limit: float) -> None:
    """Adds an entry to a running total, so that the folder is listed only when that passes the limit, or once a day."""
    from filelock import FileLock

    tally, total, listed = added.with_name(TALLY), 0, 0
    try:
        with FileLock(added.with_name(TALLY + ".lock")):
            with contextlib.suppress(OSError, ValueError):
                total, listed = map(int, tally.read_bytes().split())
            total += added.stat().st_size
            if total > limit or not 0 <= time.time() - listed < ABANDONED_SECONDS:
                total, listed = _trim(limit), int(time.time())
            tally.write_text(f"{total} {listed}")
    except OSError:  # the total may be another user's
        _trim(limit)


def _trim(limit: float) -> int:
    """Removes the least recently used entries, and gives the bytes left. A mapped entry outlasts its name."""
    found = entries()
    total = sum(size for _, size in found)
    for path, size in reversed(found) if total > limit else ():
        if total > TRIMMED_SHARE * limit and _remove_if_idle(path.with_name(path.name + STAMP), GRACE_SECONDS):
            path.unlink(missing_ok=True)
            total -= size
    for partial in cache_folder().glob("partial-lanec-*"):
        _remove_if_idle(partial, ABANDONED_SECONDS)
    return total


def _remove_if_idle(path: Path, seconds: float) -> bool:
    with contextlib.suppress(OSError):  # another process may be trimming
        if time.time() - path.stat().st_mtime > seconds:
            path.unlink()
            return True
    return False
