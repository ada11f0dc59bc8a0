"""Which files of a folder or repository hold the weights."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath, PureWindowsPath

from lanec.base.errors import Error

from .files import DOWNLOAD_AGAIN
from .text_files import read_json

INDEX_SUFFIX = ".safetensors.index.json"
USUAL_NAMES = ("model" + INDEX_SUFFIX, "model.safetensors")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
GENERATION_FILES = ("generation_config.json", "chat_template.jinja", "chat_template.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
VOCABULARY_FILES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model")  # in place of tokenizer.json
SHOWN_FILES = 8
MAX_PARTS = 1000
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


def main_file(names: Collection[str], place: str) -> str:
    """The one of these file names to start from: an index, a safetensors file, or a GGUF's first part."""
    visible = sorted(name for name in names if not name.startswith("."))
    for usual in USUAL_NAMES:
        if usual in visible:
            return usual
    for suffix in (INDEX_SUFFIX, ".safetensors", ".gguf"):
        found = sorted({gguf_parts(name)[0] for name in visible if name.lower().endswith(suffix)})
        if len(found) == 1:
            return found[0]
        if found and suffix == ".safetensors" and "-of-" in found[0]:
            raise Error(f"{place} has shards, but no model{INDEX_SUFFIX}", "copy it from where the shards came from")
        if found:
            listed = ", ".join(found[:SHOWN_FILES]) + (", ..." if len(found) > SHOWN_FILES else "")
            raise Error(f"{place} has several sets of weights: {listed}", f"name one, as in {place}/{found[0]}")
    for name in visible:
        if name.endswith(PICKLE_SUFFIXES):
            raise pickle_error(f"{place}/{name}")
    raise Error(f"{place} has no .safetensors or .gguf file", "give the folder that holds the weights, or the file")


def pickle_error(path: str) -> Error:
    return Error(
        f"{path} is a pickle, which is never loaded, since loading one can run code",
        "if you trust it, convert it to safetensors: load it with transformers, then call `save_pretrained`",
    )


def gguf_parts(name: str) -> list[str]:
    """The names of all parts of a split GGUF, given that of any. Any other name stands alone."""
    match = PART.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]) <= MAX_PARTS:
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor, relative to the index."""
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise Error(f"{path} has no `weight_map` from tensors to files", DOWNLOAD_AGAIN)
    for name in set(places.values()):
        # By name, not by real path: the files of a Hugging Face snapshot are links that lead out of it.
        if any(form.anchor or ".." in form.parts for form in (PurePosixPath(name), PureWindowsPath(name))):
            raise Error(f"{path} points outside its folder, to {name}", "keep the shards beside their index")
    return places


def file_names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise Error(f"cannot read {folder}: {error.strerror}", "check the path and its permissions") from None
