"""The sampling settings that a checkpoint recommends."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lanec.base.errors import Error, Notice
from lanec.weights.text_files import Enclosed, optional_json, side_files

from .sampling import Sampling

GGUF_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
SETTINGS = (*GGUF_KEYS, "presence_penalty", "frequency_penalty")


def recommended_sampling(folder: Path | None, metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """From a GGUF file's key-values, else from generation_config.json, in the folder or enclosed in the GGUF."""
    given: dict[str, Any] = {}
    files = side_files(folder, metadata)
    if metadata and not (isinstance(files, Enclosed) and (files / "generation_config.json").is_file()):
        given = {name: metadata.get(f"general.sampling.{key}") for name, key in GGUF_KEYS.items()}
        # A file holds 0.7 as the nearest f32.
        given = {name: float(f"{x:.7g}") if isinstance(x, float) else x for name, x in given.items()}
    elif files is not None:
        config = optional_json(files / "generation_config.json")
        given = {name: config.get(name) for name in SETTINGS}
        if config.get("do_sample") is False or (config.get("do_sample") and given["temperature"] is None):
            given["temperature"] = float(bool(config["do_sample"]))
    if given.get("top_k") == -1:
        given["top_k"] = 0
    return {name: value for name, value in given.items() if value is not None and _is_usable(name, value)}


def _is_usable(name: str, value: Any) -> bool:
    try:
        Sampling(**{name: value})
    except Error as error:
        message = f"a sampling setting that the checkpoint recommends is left out: {error.diagnostic.message}"
        warnings.warn(message, Notice, stacklevel=1)
        return False
    return True
