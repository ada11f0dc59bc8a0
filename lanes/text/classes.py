"""transformers builds a tokenizer by its class, and takes little but the vocabulary from tokenizer.json."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import tokenizers

from lanec.weights.text_files import bundled

from .pipeline import STAGES, set_stages

Rules = Mapping[str, Any]


def named_class(settings: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    return str(name).removesuffix("Fast") if name else None


def class_rules(settings: Mapping[str, Any], config: Mapping[str, Any], has_file: bool) -> Rules | None:
    """The row of the class that transformers would choose. With none, tokenizer.json stands as it is."""
    table, name, model_type = bundled("tokenizer_classes.json"), named_class(settings, config), config.get("model_type")
    own_code = "AutoTokenizer" in (mapped := settings.get("auto_map") or ()) or isinstance(mapped, list)
    if has_file and model_type in table["file_stands_for"] and not own_code:
        return None
    rows = table["classes"].items()
    imposed = [key for key, row in rows if model_type in row.get("imposed_on", ()) and not own_code]
    named = [key for key, row in rows if name in (key, *row.get("also", ()))]
    usual = [key for key, row in rows if model_type in row.get("model_types", ()) and name is None and not own_code]
    return next(map(_inherited, imposed + named + usual), None)


def _inherited(name: str) -> Rules:
    row = bundled("tokenizer_classes.json")["classes"][name]
    base = _inherited(row["like"]) if "like" in row else {}
    return {**base, **row} | {key: base.get(key, {}) | row.get(key, {}) for key in ("defaults", "model")}


def fits(rules: Rules, backend: tokenizers.Tokenizer) -> bool:
    """Whether the file's vocabulary is of the class's kind. Many checkpoints name a class that cannot read theirs."""
    in_bytes = "ByteLevel" in repr((backend.pre_tokenizer, backend.decoder))
    return type(backend.model).__name__ == rules["model"]["type"] and in_bytes == reads_bytes(rules)


def reads_bytes(rules: Rules) -> bool:
    return bool(rules["decoder"]["type"] == "ByteLevel")


def apply_class(backend: tokenizers.Tokenizer, rules: Rules, settings: Mapping[str, Any]) -> None:
    given = {key: value for key, value in settings.items() if value is not None}
    values = rules["defaults"] | given | {"precompiled": _precompiled(backend)}
    set_stages(backend, {name: _filled(rules[name], values) for name in STAGES})
    for option, value in _filled(rules["model"], values).items():
        if option != "type":
            setattr(backend.model, option, value)


def _filled(part: Any, values: Mapping[str, Any]) -> Any:
    """`$key` stands for a setting, and {"if": key, "then": …, "else": …} chooses by one."""
    match part:
        case {"if": key}:
            return _filled(part["then" if values[key] else "else"], values)
        case dict():
            return {key: _filled(item, values) for key, item in part.items()}
        case list():
            return [_filled(item, values) for item in part]
        case str() if part.startswith("$"):
            return values[part[1:]]
    return part


def _precompiled(backend: tokenizers.Tokenizer) -> Any:
    """SentencePiece's table of characters, if it is among the file's normalisers."""
    whole = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
    return next((part for part in whole.get("normalizers", [whole]) if part.get("type") == "Precompiled"), None)
