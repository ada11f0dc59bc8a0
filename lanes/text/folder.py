"""Reads the tokenizer files of a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from lanec.ir.errors import Error

from ..weights.config import read_json
from .vocabulary import Vocabulary, end_ids

ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
FETCH_AGAIN = "the file is damaged, or is a Git LFS pointer: download it again"


def read_folder(folder: Path, config: Mapping[str, Any]) -> Vocabulary | None:
    """None if the folder holds no tokenizer."""
    settings = optional_json(folder / "tokenizer_config.json")
    backend = read_backend(folder, settings)
    if backend is None:
        return None
    backend.no_truncation()
    backend.no_padding()
    names = special_names(optional_json(folder / "special_tokens_map.json")) | special_names(settings)
    generation = optional_json(folder / "generation_config.json")
    try:
        register_added(backend, folder, settings)
    except (AttributeError, KeyError, TypeError, ValueError) as fault:
        raise Error(f"the list of added tokens in {folder} is malformed: {fault!r}", FETCH_AGAIN) from None
    named = {name: token for name, text in names.items() if (token := backend.token_to_id(text)) is not None}
    added = backend.get_added_tokens_decoder()
    backend.add_special_tokens([names[name] for name, token in named.items() if token not in added])

    prepended = prepended_token(backend)
    starts = (prepended, named.get("bos_token"), generation.get("bos_token_id"), config.get("bos_token_id"))
    start_token = next((token for token in starts if isinstance(token, int) and token >= 0), None)
    ends = end_ids(generation) | end_ids({"eos_token_id": named.get("eos_token")})
    add_start = prepended is not None or settings.get("add_bos_token") is True
    return Vocabulary(backend, start_token, add_start, ends, read_template(folder, settings), names)


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def read_backend(folder: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer | None:
    whole, vocab, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    if whole.is_file():
        try:
            return tokenizers.Tokenizer.from_str(whole.read_text(encoding="utf-8-sig"))
        except Exception as fault:  # the package raises nothing narrower
            raise Error(f"cannot read {whole}: {fault}", FETCH_AGAIN) from None
    if not (vocab.is_file() and merges.is_file()):
        return read_word_pieces(folder / "vocab.txt", settings)
    try:
        backend = tokenizers.Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    except Exception as fault:
        raise Error(f"cannot read {vocab} with {merges.name}: {fault}", FETCH_AGAIN) from None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return backend


def read_word_pieces(vocab: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer | None:
    """Other kinds of tokenizer also have a vocab.txt, but split text in other ways."""
    if not vocab.is_file() or settings.get("tokenizer_class") not in (None, "BertTokenizer", "BertTokenizerFast"):
        return None
    try:
        pieces = tokenizers.BertWordPieceTokenizer(
            str(vocab),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
    except Exception as fault:
        raise Error(f"cannot read {vocab}: {fault}", FETCH_AGAIN) from None
    return tokenizers.Tokenizer.from_str(pieces.to_str())


def special_names(settings: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, each stored as a string or as an added token's record."""
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def register_added(backend: tokenizers.Tokenizer, folder: Path, settings: Mapping[str, Any]) -> None:
    """Adds the tokens that only the side files list. New ones take the next free id, so they go in order."""
    records = {token: {"content": text} for text, token in optional_json(folder / "added_tokens.json").items()}
    records |= {int(token): record for token, record in (settings.get("added_tokens_decoder") or {}).items()}
    missing = [records[token] for token in sorted(records.keys() - backend.get_added_tokens_decoder().keys())]
    backend.add_tokens([added_token(record) for record in missing])


def added_token(record: Mapping[str, Any]) -> AddedToken:
    return AddedToken(record["content"], **{flag: record[flag] for flag in ADDED_TOKEN_FLAGS if flag in record})


def prepended_token(backend: tokenizers.Tokenizer) -> int | None:
    """The token that tokenizer.json's post-processor puts before a text, as opposed to after it."""
    if not backend.num_special_tokens_to_add(False):
        return None
    probe = backend.encode("a")
    return probe.ids[0] if probe.special_tokens_mask[0] else None


def read_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    path = folder / "chat_template.jinja"
    if path.is_file():
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as fault:
            raise Error(f"cannot read {path}: {fault}", FETCH_AGAIN) from None
    template = optional_json(folder / "chat_template.json").get("chat_template") or settings.get("chat_template")
    if isinstance(template, list):
        template = {str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) and template else None
