"""Reads the tokenizer files of a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from lanec.ir.errors import Error

from ..weights.files import DOWNLOAD_AGAIN
from ..weights.text_files import bundled, optional_json, read_json, read_text
from .vocabulary import Stripping, Vocabulary, end_ids, refusing, set_frame

ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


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
    with refusing(f"the added or special tokens in {folder} are malformed", DOWNLOAD_AGAIN):
        register_added(backend, folder, settings)
        named = {name: token for name, text in names.items() if (token := backend.token_to_id(text)) is not None}
        added = backend.get_added_tokens_decoder()
        backend.add_special_tokens([names[name] for name, token in named.items() if token not in added])
        prepended = prepended_token(backend)

    starts = (prepended, named.get("bos_token"), generation.get("bos_token_id"), config.get("bos_token_id"))
    start_token = next((token for token in starts if isinstance(token, int) and token >= 0), None)
    ends = end_ids(generation) | end_ids({"eos_token_id": named.get("eos_token")})
    if prepended is None and settings.get("add_bos_token") is True:
        set_frame(backend, start_token, None)
    return Vocabulary(backend, start_token, ends, read_template(folder, settings), names, stripping(backend), True)


def stripping(backend: tokenizers.Tokenizer) -> Stripping:
    """The backend strips by itself too. Doing it first lets a long run of spaces be counted as it will be."""
    added = [token for token in backend.get_added_tokens_decoder().values() if not token.single_word]
    left, right = ([token.content for token in added if getattr(token, side)] for side in ("lstrip", "rstrip"))
    return Stripping(left, right, r"[^\S\x1c-\x1f]")  # Unicode's White_Space


def read_backend(folder: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer | None:
    whole, vocab, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    if whole.is_file():
        with refusing(f"cannot read {whole}", DOWNLOAD_AGAIN):
            return tokenizers.Tokenizer.from_str(read_text(whole))
    if not (vocab.is_file() and merges.is_file()):
        return read_word_pieces(folder / "vocab.txt", settings)
    pairs = [line.partition(" ")[::2] for line in read_lines(merges) if line and not line.startswith("#version")]
    with refusing(f"cannot read {vocab} with {merges.name}", DOWNLOAD_AGAIN):
        backend = tokenizers.Tokenizer(models.BPE(read_json(vocab), pairs))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return backend


def read_word_pieces(vocab: Path, settings: Mapping[str, Any]) -> tokenizers.Tokenizer | None:
    """Other kinds of tokenizer also have a vocab.txt, but split text in other ways."""
    classes = bundled("pretokenizers.json")["word_piece_classes"]
    if not vocab.is_file() or settings.get("tokenizer_class") not in (None, *classes):
        return None
    with refusing(f"cannot read {vocab}", DOWNLOAD_AGAIN):
        pieces = tokenizers.BertWordPieceTokenizer(
            {piece: token for token, piece in enumerate(read_lines(vocab))},
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
        return tokenizers.Tokenizer.from_str(pieces.to_str())


def read_lines(path: Path) -> list[str]:
    """Not `splitlines`: a token may be one of Unicode's other line ends."""
    if not (text := read_text(path).rstrip(" \t\n")):
        raise Error(f"{path} is empty", DOWNLOAD_AGAIN)
    return [line.rstrip(" \t") for line in text.split("\n")]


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
    if path.is_file() and (text := read_text(path)):
        return text
    template = optional_json(folder / "chat_template.json").get("chat_template") or settings.get("chat_template")
    if isinstance(template, list):
        template = {str(entry.get("name")): entry.get("template") for entry in template if isinstance(entry, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) and template else None
