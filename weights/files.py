"""Reading bytes from a checkpoint's files, which may be absent, damaged or changing."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from lanec.base.errors import Error
from lanec.base.keys import digest, version_of

DOWNLOAD_AGAIN = "download or copy the file again"
LFS_POINTER = b"version https://git-lfs"
SAMPLES, SAMPLE_BYTES = 64, 4096


class File:
    """A file as it was when first seen. No descriptor or mapping is held between reads."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reporting():
            self.real_path = os.path.realpath(path)
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Error(f"{path} is not a regular file", "give the path of a file on disk")
        self.size = status.st_size
        self._version = version_of(status)
        self.start = self.read(0, min(self.size, 32))
        if self.start.startswith(LFS_POINTER):
            raise Error(f"{path} is a Git LFS pointer, not the file itself", "run `git lfs pull` in its repository")

    @cached_property
    def stamp(self) -> str:
        """A key that changes with the contents. Samples tell files apart in images that give all the same times."""
        starts = range(0, self.size, max(SAMPLE_BYTES, self.size // SAMPLES))
        samples = [self.read(start, min(SAMPLE_BYTES, self.size - start)) for start in starts]
        return digest(self.real_path, self._version, samples)

    def read(self, offset: int, size: int) -> bytes:
        return self.read_array(offset, size).tobytes()

    def read_array(self, offset: int, size: int) -> np.ndarray:
        self.require(offset + size)
        data = np.empty(size, np.uint8)
        rest = data.data
        with self._reporting(), open(self.real_path, "rb", buffering=0) as stream:
            stream.seek(offset)
            while rest and (count := stream.readinto(rest)):
                rest = rest[count:]
            status = os.fstat(stream.fileno())
        if rest or version_of(status) != self._version:
            raise Error(f"{self.path} has changed since it was opened", "wait until it is whole, then start again")
        return data

    def require(self, end: int, what: str = "its header") -> None:
        if end > self.size:
            message = f"{self.path} is truncated: it has {self.size:,} bytes, and {what} needs {end:,}"
            raise Error(message, DOWNLOAD_AGAIN)

    def damaged(self, cause: str) -> Error:
        return Error(f"{self.path} is damaged: {cause}", DOWNLOAD_AGAIN)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # ValueError: a NUL in the path
            cause = getattr(error, "strerror", None) or error
            raise Error(f"cannot read {self.path}: {cause}", "check the path and its permissions") from None
