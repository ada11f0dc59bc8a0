"""Writing a user's file so that, whatever happens, it holds either what it held or all of the new contents."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from .errors import Error


@contextlib.contextmanager
def replacing(path: Path, follow_link: bool = True) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block ends well."""
    target = Path(os.path.realpath(path)) if follow_link else path
    if target.exists() and not target.is_file():
        raise Error(f"cannot write {path}: it is not a regular file", "give the path of a file")
    partial = target.with_name(f".lanec-{secrets.token_hex(8)}.partial")
    try:
        partial.touch(0o600 if (replaces := target.exists()) else 0o666, exist_ok=False)
        mode = stat.S_IMODE(partial.stat().st_mode)
        yield partial
        with contextlib.suppress(PermissionError):
            partial.chmod(mode)  # a library may have put a file of its own there
        with partial.open("rb") as file:
            if replaces:
                _copy_access(target, partial)
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}", "check the folder, and its free space") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _copy_access(old: Path, new: Path) -> None:
    """The owner, group, mode and access list. A group that cannot be kept does not pass its rights to another."""
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(new, owner, group)
    with contextlib.suppress(PermissionError):  # FAT has no modes
        shutil.copystat(old, new)
        os.utime(new)
        if new.stat().st_gid != status.st_gid:
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
