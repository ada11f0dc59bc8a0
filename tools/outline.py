"""A model for the tools that look at a program and run nothing, and so need no weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lanec.lanes.loading import Program, load_model
from lanec.lanes.model.model import Model
from lanec.weights.checkpoint import Weights, read_config
from lanec.weights.config import overlay
from lanec.weights.layout import file_names


def outline(
    program: Program = None, *, weights: Weights | None = None, config: Mapping[str, Any] | None = None, **options: Any
) -> Model:
    """Takes the arguments of `lanec.compile`. Headers on disk are read, but of a Hugging Face id only the config is.

    Where there are no headers, random weights stand in, in the format of the config's `dtype`.
    """
    if weights is not None and _has_headers(weights):
        return load_model(program, weights=weights, config=config, **options)
    base = {} if weights is None else read_config(weights)
    return load_model(program, weights="random", config=overlay(base, config), **options)


def _has_headers(weights: Weights) -> bool:
    if not isinstance(weights, str | os.PathLike):
        return True
    path = Path(os.path.expanduser(weights))
    if os.path.isdir(path):
        return any(name.lower().endswith((".safetensors", ".gguf")) for name in file_names(path))
    return os.path.exists(path)
