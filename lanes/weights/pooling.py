"""What a sentence-transformers checkpoint does after its model, as `config.pooling`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from lanec.ir.errors import Error

from .text_files import optional_json, parse_json, read_json, read_text

MODULES, SETTINGS = "modules.json", "sentence_bert_config.json"
MODULE_FILES = (SETTINGS, "1_Pooling/config.json")  # what a download needs besides
OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


def read_pooling(folder: Path) -> dict[str, Any] | None:
    """None for other checkpoints."""
    if not os.path.lexists(folder / MODULES):
        return None
    modules = parse_json(read_text(folder / MODULES), str(folder / MODULES))
    settings = optional_json(folder / SETTINGS)
    try:
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        return {
            "mode": _mode(read_json(folder / paths["Pooling"] / "config.json")) if "Pooling" in paths else None,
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
