"""A folder's config, and changes laid over it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lanec.base.errors import Error
from lanec.base.json_values import check_nesting

from .pooling import read_pooling
from .quantisation_config import config_beside, settings_in
from .text_files import optional_json, read_json

PREPROCESSOR_PARTS = ("image_processor", "feature_extractor", "audio_processor")  # of processor_config.json
TOKEN_KEYS = ("_token_id", "vocab_size")  # read outside programs too, so the language cannot make them integers
PROGRAM_KEY = "lanec_program"
MAX_PROGRAM_FILES = 64
_NAME = r"(?!\.\.?/)[^/\\:\x00-\x1f\ud800-\udfff]{1,200}"
PROGRAM_FILE = re.compile(rf"({_NAME}/){{0,16}}{_NAME}\.step")  # a path that stays in its folder, on any system


def program_files(config: Mapping[str, Any]) -> list[str]:
    """The files of the program that comes with a checkpoint, the main one first. A bundled one has none."""
    named = config.get(PROGRAM_KEY)
    if named is None or (isinstance(named, str) and not named.endswith(".step")):
        return []
    names = named if isinstance(named, list) else [named]
    if not 1 <= len(names) <= MAX_PROGRAM_FILES:
        raise Error(f"the config's `{PROGRAM_KEY}` lists {len(names):,} files", f"list 1 to {MAX_PROGRAM_FILES}")
    for name in names:
        if not isinstance(name, str) or not PROGRAM_FILE.fullmatch(name):
            message = f"the config's `{PROGRAM_KEY}` has {name!r:.200}, which is no `.step` file inside the checkpoint"
            raise Error(message, "give a path from the checkpoint's folder, with `/` between names, and no `.` or `..`")
    return names


def folder_config(folder: Path) -> dict[str, Any]:
    """config.json, with its `preprocessor`, `pooling` and quantisation from the files beside it. Any may be absent."""
    config, preprocessor = optional_json(folder / "config.json"), folder / "preprocessor_config.json"
    processor = optional_json(folder / "processor_config.json")
    if nested := [processor[part] for part in PREPROCESSOR_PARTS if isinstance(processor.get(part), dict)]:
        config["preprocessor"] = nested[0]
    elif os.path.lexists(preprocessor):
        config["preprocessor"] = read_json(preprocessor)
    if not settings_in(config) and (quantisation := config_beside(folder)):
        config["quantization_config"] = quantisation
    if pooling := read_pooling(folder):
        config["pooling"] = pooling
    return config


def config_text(config: Mapping[str, Any]) -> str:
    """As JSON. A config from Python may hold NumPy's numbers, and transformers' a torch type."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value).removeprefix("torch.")

    return json.dumps(config, indent=2, default=plain) + "\n"


def overlay(config: Mapping[str, Any], changes: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of `config` with `changes` merged in, part by part. The key `a.b` names `b` inside `a`."""
    if changes is not None and not isinstance(changes, Mapping):
        raise Error(f"`config` cannot be {type(changes).__name__}", "give a mapping, such as a parsed config.json")
    check_nesting(config, "the config")
    check_nesting(changes, "the config")
    merged = _copied(config)
    _merge(merged, _copied(changes or {}))
    check_nesting(merged, "the config")  # a dotted key nests too
    return merged


def _merge(target: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if not isinstance(key, str) or key in target or "." not in key:
            part, last = target, key
        else:
            part, last = _parent_of(target, key)
        if isinstance(value, dict):
            if not isinstance(part.get(last), dict):
                part[last] = {}
            _merge(part[last], value)
        else:
            part[last] = value


def _parent_of(config: dict[str, Any], dotted: str) -> tuple[dict[str, Any], str]:
    """The part that holds a dotted key's last name, made where it is absent or null, and that name."""
    *path, last = dotted.split(".")
    for name in path:
        if config.get(name) is None:
            config[name] = {}
        if not isinstance(config[name], dict):
            raise Error(f"cannot set `{dotted}`: `{name}` has no keys of its own", f"set `{name}` as a whole")
        config = config[name]
    return config, last


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        copies = ((key, _copied(item)) for key, item in value.items())
        return {key: _integers(item) if str(key).endswith(TOKEN_KEYS) else item for key, item in copies}
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return value


def _integers(value: Any) -> Any:
    if isinstance(value, list):
        return [_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
