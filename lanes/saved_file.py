"""The container of a saved sequence: a safetensors file with a version, a manifest and a checksum."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lanec.ir.errors import Error

FORMAT, VERSION = "lanec-sequence", "1"


def as_path(place: object) -> Path:
    if not isinstance(place, str | os.PathLike) or not Path(place).name or "\0" in os.fspath(place):
        raise Error(f"a sequence's file cannot be {place!r}", "give its path")
    return Path(os.path.expanduser(place))


def write_file(path: Path, manifest: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """Whatever happens, `path` holds either what it held or all of the new file."""
    from safetensors.numpy import save

    text, arrays = json.dumps(manifest), {name: np.asarray(x, order="C") for name, x in tensors.items()}
    data = save(arrays, {"format": FORMAT, "version": VERSION, "manifest": text, "sha256": _checksum(text, arrays)})
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise Error(f"cannot write {path}: it is not a regular file", "give the path of a file")
    partial = target.with_name(f".lanec-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", "check the folder, and its free space") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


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
    except (SafetensorError, TypeError, AttributeError) as fault:
        raise damaged(path, f"it is cut short, or is not a saved sequence ({fault})") from None
    if _checksum(metadata.get("manifest", ""), tensors) != metadata.get("sha256"):
        raise damaged(path, "its checksum does not match")
    return json.loads(metadata["manifest"]), tensors


def damaged(path: Path, cause: str) -> Error:
    return Error(f"{path} is damaged: {cause}", "use another copy of it, or prefill the tokens again")


def _check_version(metadata: Mapping[str, str], path: Path) -> None:
    if metadata.get("format") != FORMAT:
        raise Error(f"{path} is not a saved sequence", "give a path that `seq.save` wrote")
    if metadata.get("version") != VERSION:
        message = f"{path} has version {metadata.get('version')} of the format, and this lanec reads version {VERSION}"
        raise Error(message, "upgrade lanec")


def _checksum(manifest: str, tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, x in sorted(tensors.items()):
        digest.update(json.dumps([name, x.dtype.name, x.shape]).encode())
        digest.update(x.reshape(-1).data)
    return digest.hexdigest()
