"""A model for the tools that look at a program and run nothing, and so need no weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lanec.lanes.loading import Program, load_model
from lanec.lanes.model.carried import carried_program
from lanec.lanes.model.model import Model
from lanec.weights.checkpoint import Weights, preview_checkpoint
from lanec.weights.config import overlay
from lanec.weights.layout import file_names


def outline(
    program: Program = None, *, weights: Weights | None = None, config: Mapping[str, Any] | None = None, **options: Any
) -> Model:
    """Takes the arguments of `lanec.compile`. Headers on disk are read, but no weights of a Hugging Face id are.

    Where there are no headers, random weights stand in, in the format of the config's `dtype`.
    """
    if weights is not None and _has_headers(weights):
        return load_model(program, weights=weights, config=config, **options)
    preview = preview_checkpoint("random" if weights is None else weights)
    program = carried_program(preview) if program is None else program
    return load_model(program, weights="random", config=overlay(preview.config, config), **options)


def _has_headers(weights: Weights) -> bool:
    if not isinstance(weights, str | os.PathLike):
        return True
    path = Path(os.path.expanduser(weights))
    if os.path.isdir(path):
        return any(name.lower().endswith((".safetensors", ".gguf")) for name in file_names(path))
    return os.path.exists(path)
