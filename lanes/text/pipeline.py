"""Sets the stages around a tokenizer's model from data, which has the form that tokenizer.json gives them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import models
from tokenizers.processors import TemplateProcessing

STAGES = ("normalizer", "pre_tokenizer", "decoder")
SPACE = "▁"  # SentencePiece's sign for a space
NO_MODEL = {"type": "BPE", "vocab": {}, "merges": []}


def set_stages(backend: tokenizers.Tokenizer, stages: Mapping[str, Any]) -> None:
    parsed = tokenizers.Tokenizer.from_str(json.dumps({"model": NO_MODEL} | {name: stages[name] for name in STAGES}))
    for name in STAGES:
        setattr(backend, name, getattr(parsed, name))


def set_frame(backend: tokenizers.Tokenizer, single: str, pair: str, ids: Mapping[str, int]) -> None:
    """The tokens around one text `$A`, and around a pair with `$B`, by their names in `ids`. `:1` is a token type."""
    special = [{"id": name, "ids": [token], "tokens": [backend.id_to_token(token)]} for name, token in ids.items()]
    backend.post_processor = TemplateProcessing(single, pair, special)


def set_ends(backend: tokenizers.Tokenizer, start: int | None, end: int | None) -> None:
    """A frame of at most one token on each side of each text."""
    ids = {name: token for name, token in (("start", start), ("end", end)) if token is not None}
    first, second = (
        " ".join(f"{name}:{kind}" for name in ("start", text, "end") if name in (text, *ids))
        for kind, text in enumerate(("$A", "$B"))
    )
    set_frame(backend, first, f"{first} {second}", ids)


def assembled(
    model: models.Model, normalizers: Sequence[Any], splits: Sequence[Any], decoders: Sequence[Any]
) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    stages = {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }
    set_stages(backend, stages)
    return backend
