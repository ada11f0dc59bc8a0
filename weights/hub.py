"""Checkpoints on the Hugging Face Hub. One that is wholly cached is opened without a request.

huggingface_hub loads each function's module on first use. Those of `snapshot_download` and `get_cached_repo_tree` take
a tenth of a second more than that of `try_to_load_from_cache`, so they are called only if it leaves a question open.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub

from lanec.base.cache import remembered
from lanec.base.errors import Error, suggest
from lanec.base.keys import digest

from .config import program_files
from .files import File
from .gguf_file import Gguf, read_gguf
from .layout import (
    GENERATION_FILES,
    INDEX_SUFFIX,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    USUAL_NAMES,
    VOCABULARY_FILES,
    file_names,
    gguf_parts,
    main_file,
    read_index,
)
from .pooling import MODULES, module_files, module_weights
from .references import Reference, model_ggufs, pick_gguf
from .remote_file import NoRanges, RemoteFile
from .text_files import bundled, optional_json

GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")  # how their names end
Needs = Callable[[Path, list[str]], list[str]]  # the files to have, as far as a snapshot and a listing tell
Vet = Callable[[Path | Gguf], object]  # may refuse a model by its config files, or by its GGUF's header


class Repository:
    def __init__(self, reference: Reference) -> None:
        self.reference, self.id, self.revision = reference, reference.id, reference.revision

    def weights(self, vet: Vet) -> Path:
        """The main file of the weights, with everything that goes with it in place."""
        cached = self._cached_weights()
        if cached is None:
            return self._download_weights(self._listing(), vet)
        listing = None if cached.suffix == ".gguf" else self._listing_to_complete(_side_files)
        return cached if listing is None else self._download_weights(listing, vet)

    def preview(self) -> Path | Gguf:
        """A folder that has the repository's config files, or its GGUF's header. No weights are downloaded."""
        if (cached := self._cached_weights()) is not None and cached.suffix == ".gguf":
            return read_gguf(File(cached))
        _, _, file, quant, folder = self.reference
        if quant or folder or (file or "").endswith(".gguf"):
            listing: list[str] | None = self._listing()
        else:
            listing = self._listing_to_complete(_config_files)
            if (listing is None or "config.json" in listing) and (found := self._config_folder(listing)):
                return found
        if not (main := self._main_file(listing or self._listing())).endswith(".gguf"):
            raise Error(f"`{self.id}` has no config.json", "give its config with `--config`")
        if (header := self._header(main)) is None:
            hint = "a GGUF file holds its own config: download it first, by running it once"
            raise Error(f"the server of `{self.id}` sends only whole files, so its config cannot be read alone", hint)
        return header

    def _config_folder(self, listing: list[str] | None) -> Path | None:
        snapshot = self._snapshot() if listing is None else self._download(_config_files, listing)
        return snapshot if snapshot and (snapshot / "config.json").exists() else None

    def _header(self, main: str) -> Gguf | None:
        def part(path: Path) -> File:
            return RemoteFile(self.id, self.revision, path.relative_to(self.id).as_posix())

        with self._reporting(), suppress(NoRanges):
            return read_gguf(part(Path(self.id, main)), part)
        return None

    def _snapshot(self) -> Path | None:
        """The revision's cached folder."""
        name = self.reference.file or "config.json"
        with suppress(OSError, ValueError):  # it is not cached, or the Hub allows no such id
            if isinstance(path := hub.try_to_load_from_cache(self.id, name, revision=self.revision), str):
                return Path(path).parents[name.count("/")]
            return Path(
                hub.snapshot_download(self.id, revision=self.revision, allow_patterns=[], local_files_only=True)
            )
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
            if self.reference.quant or self.reference.folder:
                usual, cached = [], [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
            main = self.reference.file or self._main_file(usual or self._cached_listing(snapshot) or cached)
            whole = all((snapshot / name).exists() for name in _weight_files(snapshot, main))
        except Error:
            return None
        return snapshot / main if whole else None

    def _unknown(self, names: Iterable[str]) -> list[str]:
        """The files that are neither cached nor marked in the cache as absent from the repository."""
        return [name for name in names if hub.try_to_load_from_cache(self.id, name, revision=self.revision) is None]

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
        _, _, main, quant, folder = self.reference
        top = [name for name in listing if "/" not in name]
        has_own = any(name.endswith((".safetensors", INDEX_SUFFIX)) for name in top)
        if main is None and (quant or folder or (model_ggufs(listing) and not has_own)):
            main = pick_gguf(listing, self.reference)
        main = main or main_file(top, self.id)
        for name in gguf_parts(main):
            if name not in listing:
                hint = suggest(name, model_ggufs(listing), "see the repository's list of files")
                raise Error(f"`{self.id}` has no file {name}", hint)
        return main

    def _download_weights(self, listing: list[str], vet: Vet) -> Path:
        main = self._main_file(listing)
        if seen := self._header(main) if main.endswith(".gguf") else self._download(_config_files, listing):
            vet(seen)

        def needs(snapshot: Path, listing: list[str]) -> list[str]:
            parts = _weight_files(snapshot, main) if main.endswith(".gguf") or (snapshot / main).exists() else []
            return parts if main.endswith(".gguf") else [main, *parts, *_side_files(snapshot, listing)]

        return self._download(needs, listing) / main

    def _listing(self) -> list[str]:
        with self._reporting():
            return hub.list_repo_files(self.id, revision=self.revision)

    def _download(self, needs: Needs, listing: list[str]) -> Path:
        """Downloads in rounds, since an index or a list of modules names further files."""
        snapshot, asked = Path(os.devnull), list[str]()  # until the first round, a place that holds no file
        while new := [name for name in dict.fromkeys(needs(snapshot, listing)) if name not in asked]:
            asked += new
            with self._reporting():
                present = [name for name in asked if name in listing]
                patterns = list(map(glob.escape, present))
                snapshot = Path(hub.snapshot_download(self.id, revision=self.revision, allow_patterns=patterns))
                # If the network fails, the library hands back whatever it has.
                if lost := [name for name in present if not (snapshot / name).exists()]:
                    raise FileNotFoundError(f"{lost[0]} did not arrive")
        for name in self._unknown(needs(snapshot, listing)):
            with suppress(Exception):  # the library marks the file as absent, so the next start need not ask
                hub.hf_hub_download(self.id, name, revision=self.revision)
        return snapshot

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # the library lets through the errors of whichever HTTP client it uses
            from huggingface_hub.errors import RevisionNotFoundError

            status = getattr(getattr(error, "response", None), "status_code", None)
            if isinstance(error, RevisionNotFoundError):
                message = f"`{self.id}` has no revision `{self.revision or 'main'}`"
                hint = "give a branch, a tag or a commit's hash"
            elif status in (401, 403, 404):
                message = f"`{self.id}` is not a file or folder here, and the Hugging Face Hub refuses it ({status})"
                of_revision = f" of the name and of `{self.revision}`" * bool(self.revision)
                hint = (
                    f"check the spelling{of_revision}; for a gated or private model, get access to it and set HF_TOKEN"
                )
            else:
                message = f"`{self.id}` is not a file or folder here, and cannot be downloaded: {_cause(error)}"
                hint = "check the spelling, the network, HF_HUB_OFFLINE and the free disk space"
            raise Error(message, hint) from error


def _cause(error: BaseException | None) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _config_files(snapshot: Path, listing: list[str]) -> list[str]:
    quantisation = [name for name in bundled("quantisation.json")["files"] if name in listing]
    return ["config.json", *PROCESSOR_FILES, *module_files(snapshot), *quantisation, *_program_files(snapshot)]


def _program_files(snapshot: Path) -> list[str]:
    with suppress(Error):  # it is reported when the program is read, and a named program needs none
        return program_files(optional_json(snapshot / "config.json"))
    return []


def _side_files(snapshot: Path, listing: list[str]) -> list[str]:
    whole = "tokenizer.json" in listing or (snapshot / "tokenizer.json").exists()
    older = () if whole else VOCABULARY_FILES
    templates = [name for name in listing if name.startswith("additional_chat_templates/") and name.endswith(".jinja")]
    modules = [os.path.relpath(path, snapshot) for path in module_weights(snapshot).values()]
    return [*_config_files(snapshot, listing), *GENERATION_FILES, *TOKENIZER_FILES, *older, *templates, *modules]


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
