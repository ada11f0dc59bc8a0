"""The two kinds of vocabulary that GGUF files of encoders have: WordPiece, and SentencePiece's unigram model."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import models

from .pipeline import SPACE, assembled


def word_piece(text: str, is_control: bool) -> str:
    """A GGUF file marks the pieces that begin a word, where the original marks those that continue one."""
    return text if is_control else text[1:] if text.startswith(SPACE) and text != SPACE else f"##{text}"


def by_longest_piece(ids: dict[str, int], fields: Mapping[str, Any], unknown: str | None) -> tokenizers.Tokenizer:
    lower = bool(fields.get("normalizer.lowercase", True))
    normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": lower}
    normalizer["strip_accents"] = bool(fields.get("normalizer.strip_accents", lower))
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    if unknown is None:
        raise ValueError("it has no unknown token")
    return assembled(models.WordPiece(ids, unk_token=unknown), [normalizer], [{"type": "BertPreTokenizer"}], [decoder])


def by_likelihood(
    texts: Sequence[str], is_piece: Sequence[bool], fields: Mapping[str, Any], unknown: int | None
) -> tokenizers.Tokenizer:
    if len(scores := fields["scores"]) < len(texts):
        raise ValueError(f"it has {len(texts)} tokens, but {len(scores)} scores")
    # An unknown character scores below the worst piece, so the pieces that are ruled out must not set that mark.
    worst = min((score for score, usable in zip(scores, is_piece, strict=False) if usable), default=0.0)
    pieces = [(text, score if usable else worst) for text, score, usable in zip(texts, scores, is_piece, strict=False)]
    normalizers: list[dict[str, Any]] = [{"type": "NFC"}] * bool(fields.get("normalizer.nfc"))
    if table := bytes(byte & 0xFF for byte in fields.get("precompiled_charsmap", ())):
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": b64encode(table).decode()})
    space_first = bool(fields.get("add_space_prefix"))
    if fields.get("remove_extra_whitespaces"):  # llama.cpp then begins each word with a space
        normalizers.append({"type": "Replace", "pattern": {"Regex": r"\A +| +\z|(?<= ) +"}, "content": ""})
        space_first = True
    scheme = "always" if space_first else "never"
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}
    return assembled(models.Unigram(pieces, unknown, False), normalizers, [spaces], [spaces])
