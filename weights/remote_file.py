"""A file on the Hugging Face Hub, read a range at a time without a download."""

from __future__ import annotations

from pathlib import Path

import huggingface_hub as hub
import numpy as np

from .files import File

FIRST_BYTES = 1 << 16


class NoRanges(Exception):
    """The server sends only whole files, as some mirrors do."""


class RemoteFile(File):
    def __init__(self, repository: str, revision: str | None, name: str) -> None:
        self.path, self._url = Path(repository, name), hub.hf_hub_url(repository, name, revision=revision)
        self._first, self.size = self._get(0, FIRST_BYTES)
        self.start = self._first[:32]

    def read_array(self, offset: int, size: int) -> np.ndarray:
        self.require(offset + size)
        at_hand = offset + size <= len(self._first) or not size
        return np.frombuffer(self._first[offset : offset + size] if at_hand else self._get(offset, size)[0], np.uint8)

    def _get(self, offset: int, size: int) -> tuple[bytes, int]:
        """The bytes, and the size of the whole file."""
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined, unused-ignore]

        wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
        with hub.get_session().stream(
            "GET",
            self._url,
            headers=build_hf_headers() | wanted,
            follow_redirects=True,
            timeout=hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            response.raise_for_status()
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            if response.status_code != 206 or not total.isdecimal():
                raise NoRanges
            return response.read(), int(total)
