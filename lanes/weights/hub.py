"""Checkpoints on the Hugging Face hub. What is wholly cached is found without the network or the hub's library."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lanec.ir.errors import Error, Notice, suggest

from .layout import INDEX_SUFFIX, file_names, gguf_parts, main_file, read_index
from .pooling import MODULE_FILES, MODULES
from .text_files import read_json

NAME = r"\w[\w.-]{0,95}"
REFERENCE = re.compile(rf"({NAME}(?:/{NAME})?)(?:/((?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf))?", re.ASCII)
CONFIG_FILES = ("config.json", "preprocessor_config.json", MODULES)
TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
OLDER_TEXT_FILES = ("vocab.json", "merges.txt", "vocab.txt", "added_tokens.json", "tokenizer.model")


class Repository:
    """`owner/name`, or `owner/name/file.gguf`."""

    def __init__(self, reference: re.Match[str]) -> None:
        self.id: str = reference[1]
        self.file: str | None = reference[2]
        self.cache = cache_folder() / f"models--{self.id.replace('/', '--')}"

    def weights(self) -> Path:
        """The main file of the weights, with everything that goes with it in place."""
        cached = self._cached_weights()
        modules = MODULE_FILES if cached and cached.with_name(MODULES).exists() else ()
        if cached is not None and (cached.suffix == ".gguf" or self._settled(*CONFIG_FILES, *TEXT_FILES, *modules)):
            return cached
        try:
            return self._download_weights()
        except Error as error:
            if cached is None:
                raise
            text = f"{error.diagnostic.message}; using the cached files, which may lack the tokenizer's"
            warnings.warn(text, Notice, stacklevel=2)
            return cached

    def config_folder(self) -> Path:
        """A folder that has the repository's config files."""
        if self.file is None and not self._settled(*CONFIG_FILES) and self._cached_weights() is None:
            self._download(CONFIG_FILES, self._listing())
        snapshot = self._snapshot()
        if self.file is None and snapshot is not None and (snapshot / "config.json").exists():
            return snapshot
        hint = "a GGUF file holds its own config: download it first, by running it once"
        raise Error(f"`{self.id}` gives no config without its weights", hint)

    def cached_gguf(self) -> Path | None:
        cached = self._cached_weights()
        return cached if cached is not None and cached.suffix == ".gguf" else None

    def _snapshot(self) -> Path | None:
        try:
            commit = (self.cache / "refs" / "main").read_text().strip()
        except (OSError, ValueError):
            return None
        snapshot = self.cache / "snapshots" / commit
        return snapshot if commit.isalnum() and snapshot.is_dir() else None

    def _cached_listing(self, snapshot: Path) -> list[str] | None:
        """Recent versions of the hub's library keep the names of a commit's files."""
        try:
            files = read_json(self.cache / "trees" / f"{snapshot.name}.json").get("files")
        except Error:
            return None
        return list(files) if isinstance(files, dict) else None

    def _cached_weights(self) -> Path | None:
        snapshot = self._snapshot()
        if snapshot is None:
            return None
        try:
            # A cached GGUF may be one of many, so it is no sign of what the repository's own weights are.
            listing = self._cached_listing(snapshot) or [n for n in file_names(snapshot) if not n.endswith(".gguf")]
            main = self.file or self._main_file(listing)
            whole = all((snapshot / name).exists() for name in _weight_files(snapshot, main))
        except Error:
            return None
        return snapshot / main if whole else None

    def _settled(self, *names: str) -> bool:
        """Whether each file is cached, or known not to exist."""
        snapshot = self._snapshot()
        if snapshot is None:
            return False
        absent = self.cache / ".no_exist" / snapshot.name
        unknown = {name for name in names if not (snapshot / name).exists() and not (absent / name).exists()}
        listing = self._cached_listing(snapshot)
        return not unknown or (listing is not None and unknown.isdisjoint(listing))

    def _main_file(self, listing: list[str]) -> str:
        return main_file([name for name in listing if "/" not in name], self.id)

    def _download_weights(self) -> Path:
        listing = self._listing()
        main = self.file or self._main_file(listing)
        if main not in listing:
            ggufs = [name for name in listing if name.endswith(".gguf")]
            raise Error(f"`{self.id}` has no file {main}", suggest(main, ggufs, "see the repository's list of files"))
        if main.endswith(".gguf"):
            return self._download(tuple(gguf_parts(main)), listing) / main
        older = () if "tokenizer.json" in listing else tuple(name for name in OLDER_TEXT_FILES if name in listing)
        snapshot = self._download((*CONFIG_FILES, *TEXT_FILES, *older, main), listing)
        if main.endswith(INDEX_SUFFIX):
            snapshot = self._download(tuple(_weight_files(snapshot, main)), listing)
        return snapshot / main

    def _listing(self) -> list[str]:
        with self._reporting():
            from huggingface_hub import list_repo_files

            return list_repo_files(self.id)

    def _download(self, names: tuple[str, ...], listing: list[str]) -> Path:
        names += MODULE_FILES * (MODULES in names and MODULES in listing)
        with self._reporting():
            from huggingface_hub import hf_hub_download, snapshot_download

            snapshot = snapshot_download(self.id, allow_patterns=[name for name in names if name in listing])
            for name in names:
                if name not in listing and not self._settled(name):
                    with suppress(Exception):  # the refusal is cached, and spares the next start the network
                        hf_hub_download(self.id, name)
            return Path(snapshot)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library lets through the errors of whichever HTTP client it uses
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                message = f"`{self.id}` is not a file or folder here, and the Hugging Face hub refuses it ({status})"
                hint = "check the spelling; for a gated or private model, get access to it and set HF_TOKEN"
            else:
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
                message = f"`{self.id}` is not a file or folder here, and cannot be downloaded: {cause}"
                hint = "check the spelling, the network, HF_HUB_OFFLINE and the free disk space"
            raise Error(message, hint) from error


def repository(text: str) -> Repository | None:
    """The repository that `text` names, unless it reads as a path."""
    reference = REFERENCE.fullmatch(text)
    if reference is None or reference[1].endswith((".gguf", ".safetensors", ".json", ".bin")):
        return None
    if reference[2] and ("/" not in reference[1] or os.path.isdir(os.path.dirname(text))):
        return None
    return Repository(reference)


def cache_folder() -> Path:
    """Where the hub's library keeps its files."""
    env = os.environ
    home = env.get("HF_HOME", os.path.join(env.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    folder = env.get("HF_HUB_CACHE", env.get("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return Path(os.path.expandvars(os.path.expanduser(folder)))


def _weight_files(snapshot: Path, main: str) -> list[str]:
    return sorted(set(read_index(snapshot / main).values())) if main.endswith(INDEX_SUFFIX) else gguf_parts(main)
