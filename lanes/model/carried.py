"""The program that comes with a checkpoint. It is data: only the files that the config lists are read."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lanec.base.errors import Error
from lanec.lang.limits import MAX_FILE_BYTES
from lanec.lang.sources import BUNDLED, Held, ProgramSource, bundled_file, bundled_program, source_of
from lanec.weights.checkpoint import Checkpoint
from lanec.weights.config import PROGRAM_KEY, program_files
from lanec.weights.files import DOWNLOAD_AGAIN, File
from lanec.weights.text_files import FILE_KEY

from .gathering import gathered
from .model import Model


def carried_program(checkpoint: Checkpoint) -> ProgramSource | None:
    """The config's key has the program's files, the main one first, or the name of a bundled program."""
    if (named := checkpoint.config.get(PROGRAM_KEY)) is None:
        return None
    if names := program_files(checkpoint.config):
        return Held(names[0], {name: _contents(checkpoint, name) for name in names})
    if found := bundled_file(f"{named}.step"):
        return found
    hint = "list the checkpoint's own `.step` files there, or upgrade lanec"
    raise Error(f"the `{PROGRAM_KEY}` of {checkpoint.label} is {named!r:.100}, which is no bundled program", hint)


def _contents(checkpoint: Checkpoint, name: str) -> bytes:
    """A byte past the limit is enough for the lifter to refuse the file."""
    if checkpoint.folder is None:
        if isinstance(text := (checkpoint.metadata or {}).get(FILE_KEY + name), str):
            return text.encode()[: MAX_FILE_BYTES + 1]
    elif os.path.lexists(path := checkpoint.folder / name):
        if not _belongs_to(checkpoint.folder, path):
            raise Error(f"{path} is a link that leads out of the checkpoint", "put the file itself in its place")
        file = File(path)
        return file.read(0, min(file.size, MAX_FILE_BYTES + 1))
    raise Error(f"{checkpoint.label} lacks `{name}`, which its `{PROGRAM_KEY}` lists", DOWNLOAD_AGAIN)


def _belongs_to(folder: Path, path: Path) -> bool:
    """In Hugging Face's cache, the files of `snapshots/COMMIT` are links into the same repository's `blobs`."""
    folder, path = Path(os.path.realpath(folder)), Path(os.path.realpath(path))
    is_blob = folder.parent.name == "snapshots" and path.parent == folder.parent.with_name("blobs")
    return is_blob or path.is_relative_to(folder)


def to_carry(model: Model, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """What a checkpoint with this config needs to run the model's program: a change to its config, and files."""
    if (main := source_of(model.program).path).parent != BUNDLED:
        files = gathered(main, model.lifted.files)
        return {PROGRAM_KEY: program_files({PROGRAM_KEY: list(files)})}, files  # which holds them to the limits
    with suppress(Error):
        if bundled_program(config.get("model_type", "")) == main:
            return {}, {}
    return {PROGRAM_KEY: main.stem}, {}
