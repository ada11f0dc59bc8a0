"""What a sentence-transformers checkpoint does after its model, as `config.pooling`."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lanec.ir.errors import Error

MODULES, SETTINGS = "modules.json", "sentence_bert_config.json"
MODULE_FILES = (SETTINGS, "1_Pooling/config.json")  # what a download needs besides
OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


def read_pooling(folder: Path, read: Callable[[Path], Any]) -> dict[str, Any] | None:
    """None for other checkpoints. `read` gives a JSON file's value."""
    if not os.path.lexists(folder / MODULES):
        return None
    try:
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in read(folder / MODULES)}
        settings = read(folder / SETTINGS) if os.path.lexists(folder / SETTINGS) else {}
        return {
            "mode": _mode(read(folder / paths["Pooling"] / "config.json")) if "Pooling" in paths else None,
            "normalize": "Normalize" in paths,
            "max_tokens": settings.get("max_seq_length"),
            "lower_case": bool(settings.get("do_lower_case")),
            "other_modules": sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}),
        }
    except (AttributeError, KeyError, TypeError) as fault:
        raise Error(f"the modules of {folder / MODULES} are malformed: {fault!r}", "download them again") from None


def _mode(settings: dict[str, Any]) -> str:
    """Older files have a flag for each mode. Several are joined, for the program to refuse by name."""
    flagged = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    modes = settings.get("pooling_mode") or [OLD_MODES.get(mode, mode) for mode in flagged]
    return modes if isinstance(modes, str) else "+".join(modes)
