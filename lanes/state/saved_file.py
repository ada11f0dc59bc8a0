"""The container of a saved sequence: a safetensors file with a version, a manifest and a checksum."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.base.replacing import replacing
from lanec.weights.text_files import parse_json

FORMAT, VERSION = "lanec-sequence", "1"
# What a manifest holds. A list has any number of its one item, a tuple one of each, and the key `str` is any key.
CALL = {"step": str, "at": int | None, "args": int}
MANIFEST = {
    "program": {"name": str, "digest": str},
    "weights": {"quant": str | None, "tensors": {str: str}},
    "config": [([str | int], object)],
    "absent": [([str], object)],
    "context": int,
    "stretches": [{"pos": int, "floor": int | None, "calls": [CALL]}],
    "length": int,
}
OPTIONAL = ("absent", "length")


def as_path(place: object) -> Path:
    if not isinstance(place, str | os.PathLike) or not Path(place).name or "\0" in os.fspath(place):
        raise Error(f"a sequence's file cannot be {place!r}", "give its path")
    return Path(os.path.expanduser(place))


def write_file(path: Path, manifest: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """Whatever happens, `path` holds either what it held or all of the new file."""
    from safetensors.numpy import save

    text, arrays = json.dumps(manifest), {name: np.asarray(x, order="C") for name, x in tensors.items()}
    data = save(arrays, {"format": FORMAT, "version": VERSION, "manifest": text, "sha256": _checksum(text, arrays)})
    with replacing(path) as partial:
        partial.write_bytes(data)


def read_file(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    from safetensors import SafetensorError, safe_open

    if not os.path.isfile(path):
        raise Error(f"there is no file {path}", "give a path that `seq.save` wrote")
    try:
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call, unused-ignore]
            metadata = file.metadata() or {}
            _check_version(metadata, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  it is no mapping
    except OSError as error:
        raise Error(f"cannot read {path}: {error}", "check its permissions") from None
    except (SafetensorError, TypeError, AttributeError, ValueError) as fault:
        raise damaged(path, f"it is cut short, or is not a saved sequence ({fault})") from None
    if _checksum(metadata.get("manifest", ""), tensors) != metadata.get("sha256"):
        raise damaged(path, "its checksum does not match")
    manifest = parse_json(metadata.get("manifest", ""), f"the manifest of {path}")
    for key, form in MANIFEST.items():
        if not _has_form(manifest, {key: form}) and (key not in OPTIONAL or key in manifest):
            raise damaged(path, f"its manifest has no valid `{key}`")
    return manifest, tensors


def damaged(path: Path, cause: str) -> Error:
    return Error(f"{path} is damaged: {cause}", "use another copy of it, or prefill the tokens again")


def _check_version(metadata: Mapping[str, str], path: Path) -> None:
    if metadata.get("format") != FORMAT:
        raise Error(f"{path} is not a saved sequence", "give a path that `seq.save` wrote")
    if metadata.get("version") != VERSION:
        message = f"{path} has version {metadata.get('version')} of the format, and this lanec reads version {VERSION}"
        raise Error(message, "upgrade lanec")


def _has_form(value: Any, form: Any) -> bool:
    if isinstance(form, dict):
        return isinstance(value, dict) and all(
            _has_form(list(value.values()), [part]) if key is str else key in value and _has_form(value[key], part)
            for key, part in form.items()
        )
    if isinstance(form, list):
        return isinstance(value, list) and all(_has_form(item, form[0]) for item in value)
    if isinstance(form, tuple):
        return isinstance(value, list) and len(value) == len(form) and all(map(_has_form, value, form))
    return isinstance(value, form) and (form is object or not isinstance(value, bool))


def _checksum(manifest: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, x in sorted(tensors.items()):
        digest.update(json.dumps([name, x.dtype.name, x.shape]).encode())
        digest.update(x.reshape(-1).data)
    return digest.hexdigest()
