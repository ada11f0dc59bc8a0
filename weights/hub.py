"""Checkpoints on the Hugging Face Hub. One that is wholly cached is opened without a request.

huggingface_hub loads each function's module on first use. Those of `snapshot_download` and `get_cached_repo_tree` take
a tenth of a second more than that of `try_to_load_from_cache`, so they are called only if it leaves a question open.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub

from lanec.base.cache import remembered
from lanec.base.errors import Error, suggest
from lanec.base.keys import digest

from .layout import INDEX_SUFFIX, USUAL_NAMES, file_names, gguf_parts, main_file, read_index
from .pooling import MODULES, module_files
from .text_files import optional_json

NAME = r"\w[\w.-]{0,95}"
REFERENCE = re.compile(rf"({NAME}(?:/{NAME})?)(?:/((?:\w[\w.+-]*/)*\w[\w.+-]*\.gguf))?", re.ASCII)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
GENERATION_FILES = ("generation_config.json", "chat_template.jinja", "chat_template.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
VOCABULARY_FILES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")  # in place of tokenizer.json
GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")  # how their names end
Needs = Callable[[Path, list[str]], list[str]]  # the files to have, as far as a snapshot and a listing tell


class Repository:
    """`owner/name`, or `owner/name/file.gguf`."""

    def __init__(self, reference: re.Match[str]) -> None:
        self.id: str = reference[1]
        self.file: str | None = reference[2]

    def weights(self) -> Path:
        """The main file of the weights, with everything that goes with it in place."""
        cached = self._cached_weights()
        if cached is None:
            return self._download_weights(self._listing())
        listing = None if cached.suffix == ".gguf" else self._listing_to_complete(_side_files)
        return cached if listing is None else self._download_weights(listing)

    def config_folder(self) -> Path:
        """A folder that has the repository's config files."""
        if self.file is None and (listing := self._listing_to_complete(_config_files)) is not None:
            self._download(_config_files, listing)
        snapshot = self._snapshot()
        if self.file is None and snapshot is not None and (snapshot / "config.json").exists():
            return snapshot
        hint = "a GGUF file holds its own config: download it first, by running it once"
        raise Error(f"`{self.id}` gives no config without its weights", hint)

    def cached_gguf(self) -> Path | None:
        cached = self._cached_weights()
        return cached if cached is not None and cached.suffix == ".gguf" else None

    def _snapshot(self) -> Path | None:
        """The cached folder of the main branch."""
        name = self.file or "config.json"
        with suppress(OSError, ValueError):  # it is not cached, or the Hub allows no such id
            if isinstance(path := hub.try_to_load_from_cache(self.id, name), str):
                return Path(path).parents[name.count("/")]
            return Path(hub.snapshot_download(self.id, allow_patterns=[], local_files_only=True))
        return None

    def _cached_listing(self, snapshot: Path) -> list[str]:
        """The names of the repository's files, or none if the tool that filled the cache did not record them.

        A snapshot is named after its commit, whose list never changes, so the build cache keeps it for the next start.
        """
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        def names() -> list[str]:
            return [file.path for file in hub.get_cached_repo_tree(self.id, revision=snapshot.name)]

        try:
            return remembered(f"lanec-listing-{digest(snapshot)}", names)
        except CachedRepoTreeNotFoundError:
            return []

    def _cached_weights(self) -> Path | None:
        if (snapshot := self._snapshot()) is None:
            return None
        try:
            # A cached GGUF may be one of many, so it is no sign of what the repository's own weights are.
            cached = [name for name in file_names(snapshot) if not name.endswith(".gguf")]
            usual = [name for name in cached if name in USUAL_NAMES]
            main = self.file or self._main_file(usual or self._cached_listing(snapshot) or cached)
            whole = all((snapshot / name).exists() for name in _weight_files(snapshot, main))
        except Error:
            return None
        return snapshot / main if whole else None

    def _unknown(self, names: Iterable[str]) -> list[str]:
        """The files that are neither cached nor marked in the cache as absent from the repository."""
        return [name for name in names if hub.try_to_load_from_cache(self.id, name) is None]

    def _listing_to_complete(self, needs: Needs) -> list[str] | None:
        """None if the cache will do. Without the Hub, one that may lack a file that changes results is refused."""
        if (snapshot := self._snapshot()) is None:
            return self._listing()
        if not self._unknown(needs(snapshot, [])):
            return None
        known = self._cached_listing(snapshot)
        if not (lacking := [name for name in self._unknown(needs(snapshot, known)) if name in known or not known]):
            return None
        try:
            return self._listing()
        except Error as error:
            needless = set() if known else _never_asked_for(snapshot)
            if "added_tokens_decoder" in optional_json(snapshot / "tokenizer_config.json"):
                needless.add("added_tokens.json")  # an older form of the same list
            if not (needed := [name for name in lacking if name not in needless]):
                return None
            message = f"the cache of `{self.id}` lacks {', '.join(needed)}, and the Hub cannot be asked"
            hint = "run it once with the network, and without HF_HUB_OFFLINE"
            otherwise = "" if known else f"; or, if the repository has no such files, give the folder {snapshot}"
            raise Error(f"{message}: {_cause(error.__cause__)}", hint + otherwise) from error

    def _main_file(self, listing: list[str]) -> str:
        return main_file([name for name in listing if "/" not in name], self.id)

    def _download_weights(self, listing: list[str]) -> Path:
        main = self.file or self._main_file(listing)
        if main not in listing:
            ggufs = [name for name in listing if name.endswith(".gguf")]
            raise Error(f"`{self.id}` has no file {main}", suggest(main, ggufs, "see the repository's list of files"))

        def needs(snapshot: Path, listing: list[str]) -> list[str]:
            parts = _weight_files(snapshot, main) if main.endswith(".gguf") or (snapshot / main).exists() else []
            return parts if main.endswith(".gguf") else [main, *parts, *_side_files(snapshot, listing)]

        return self._download(needs, listing) / main

    def _listing(self) -> list[str]:
        with self._reporting():
            return hub.list_repo_files(self.id)

    def _download(self, needs: Needs, listing: list[str]) -> Path:
        """Downloads in rounds, since an index or a list of modules names further files."""
        snapshot, asked = Path(os.devnull), list[str]()  # until the first round, a place that holds no file
        while new := [name for name in dict.fromkeys(needs(snapshot, listing)) if name not in asked]:
            asked += new
            with self._reporting():
                present = [name for name in asked if name in listing]
                snapshot = Path(hub.snapshot_download(self.id, allow_patterns=present))
                # If the network fails, the library hands back whatever it has.
                if lost := [name for name in present if not (snapshot / name).exists()]:
                    raise FileNotFoundError(f"{lost[0]} did not arrive")
        for name in self._unknown(needs(snapshot, listing)):
            with suppress(Exception):  # the library marks the file as absent, so the next start need not ask
                hub.hf_hub_download(self.id, name)
        return snapshot

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library lets through the errors of whichever HTTP client it uses
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                message = f"`{self.id}` is not a file or folder here, and the Hugging Face Hub refuses it ({status})"
                hint = "check the spelling; for a gated or private model, get access to it and set HF_TOKEN"
            else:
                message = f"`{self.id}` is not a file or folder here, and cannot be downloaded: {_cause(error)}"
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


def _cause(error: BaseException | None) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _config_files(snapshot: Path, listing: list[str]) -> list[str]:
    return ["config.json", *PROCESSOR_FILES, *module_files(snapshot)]


def _side_files(snapshot: Path, listing: list[str]) -> list[str]:
    whole = "tokenizer.json" in listing or (snapshot / "tokenizer.json").exists()
    older = () if whole else VOCABULARY_FILES
    templates = [name for name in listing if name.startswith("additional_chat_templates/") and name.endswith(".jinja")]
    return [*_config_files(snapshot, listing), *GENERATION_FILES, *TOKENIZER_FILES, *older, *templates]


def _never_asked_for(snapshot: Path) -> set[str]:
    """Files that transformers never asks about for such a model, and whose lack changes no result.

    Text is refused without a vocabulary, and audio without its framing; but images have defaults.
    """
    config = optional_json(snapshot / "config.json")
    names = {*VOCABULARY_FILES, *(() if "vision_config" in config else (*PROCESSOR_FILES, "chat_template.json"))}
    if isinstance(classes := config.get("architectures"), list) and classes:
        names.update([MODULES] if str(classes[0]).endswith(GENERATING_CLASSES) else GENERATION_FILES)
    return names


def _weight_files(snapshot: Path, main: str) -> list[str]:
    return sorted(set(read_index(snapshot / main).values())) if main.endswith(INDEX_SUFFIX) else gguf_parts(main)
