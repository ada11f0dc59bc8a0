"""Builds a tokenizer from a GGUF file's `tokenizer.*` key-values."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from lanec.ir.errors import Error, Notice

from ..weights.text_files import bundled
from .vocabulary import Stripping, Vocabulary, refusing, set_frame

PREFIX = "tokenizer.ggml."
SPACE = "▁"  # SentencePiece's spelling of a space
LONGEST_PIECE = 512  # characters that SentencePiece can merge; the search for merges is quadratic in this
TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


class Kind(IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


def read_metadata(metadata: Mapping[str, Any]) -> Vocabulary | None:
    """None if the file holds no tokenizer."""
    fields = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    if "tokens" not in fields:
        return None
    with refusing(f"the GGUF file's `{PREFIX}*` keys are malformed", "convert the checkpoint again"):
        return build(fields, metadata.get("tokenizer.chat_template"))


def build(fields: Mapping[str, Any], template: object) -> Vocabulary:
    table = bundled("pretokenizers.json")
    kinds = fields.get("token_type", [Kind.NORMAL] * len(fields["tokens"]))
    texts = without_padding(fields["tokens"], kinds)
    roles = {role: fields.get(f"{role}_token_id", -1) for role in (*TEMPLATE_NAMES, "eot", "eom")}
    roles = {role: token for role, token in roles.items() if 0 <= token < len(texts)}
    algorithm = table["gguf_kinds"].get(fields["model"])
    if algorithm == "byte_level":
        rules = pretokenizer_rules(table["pretokenizers"], fields.get("pre"))
        backend = byte_level(texts, fields["merges"], rules)
        add_start = rules.get("add_start", False)
    elif algorithm == "sentencepiece":
        unknown = texts[roles["unknown"]] if "unknown" in roles else None
        backend = sentencepiece(texts, fields["scores"], unknown, fields.get("add_space_prefix", True))
        add_start = True
    else:
        known = " and ".join(f"`{kind}`" for kind in table["gguf_kinds"])
        raise Error(
            f"the GGUF file's tokenizer is of the kind `{fields['model']}`; only {known} can be read",
            "give token ids (`--tokens 1,2,3`), or use the original checkpoint with its tokenizer.json",
        )

    whole = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}
    added = {texts[token]: token for token, kind in enumerate(kinds[: len(texts)]) if kind in whole}
    backend.add_tokens(
        [AddedToken(text, normalized=False, special=kinds[token] != Kind.USER_DEFINED) for text, token in added.items()]
    )
    set_frame(backend, roles.get("bos") if fields.get("add_bos_token", add_start) else None, None)
    # A file has room for one `eos`, so converters often leave the end of a turn to be known by its spelling.
    ends = {roles[role] for role in ("eos", "eot", "eom") if role in roles}
    ends |= {added[text] for text in table["end_tokens"] if text in added}
    return Vocabulary(
        backend,
        start_token=roles.get("bos"),
        end_tokens=frozenset(ends),
        template=template if isinstance(template, str) and template else None,
        names={name: texts[roles[role]] for role, name in TEMPLATE_NAMES.items() if role in roles},
        stripping=Stripping((), (), ""),
        chat_adds_start=True,
    )


def without_padding(texts: Sequence[str], kinds: Sequence[int]) -> Sequence[str]:
    """Converters fill the list up to the embedding's height with unused tokens; older ones only name them so."""
    if len(kinds) != len(texts):
        raise ValueError(f"it has {len(texts)} tokens, but {len(kinds)} token types")
    size = len(texts)
    while size and (kinds[size - 1] == Kind.UNUSED or texts[size - 1] == f"[PAD{size - 1}]"):
        size -= 1
    if not size:
        raise ValueError("it has no tokens")
    return texts[:size]


def pretokenizer_rules(rows: list[dict[str, Any]], name: str | None) -> dict[str, Any]:
    for row in rows:
        if name in row["names"]:
            return row
    cause = f"the pre-tokenizer `{name}` is unknown" if name else "the GGUF file names no pre-tokenizer"
    warnings.warn(
        f"{cause}, so text is split as for `{rows[0]['names'][0]}`, which may make answers worse; "
        "the known ones are in programs/pretokenizers.json",
        Notice,
        stacklevel=2,
    )
    return rows[0]


def byte_level(texts: Sequence[str], merges: Sequence[str], rules: Mapping[str, Any]) -> tokenizers.Tokenizer:
    ids = {text: token for token, text in enumerate(texts)}
    pairs = [merge.partition(" ")[::2] for merge in merges]
    backend = tokenizers.Tokenizer(models.BPE(ids, pairs, ignore_merges=rules.get("whole_words", False)))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules["splits"]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def sentencepiece(
    texts: Sequence[str], scores: Sequence[float], unknown: str | None, space_first: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scored token: BPE, with merges in that order."""
    ids = {text: token for token, text in enumerate(texts)}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(ids, key=lambda text: -scores[ids[text]])
        if len(text) <= LONGEST_PIECE
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prepend = [normalizers.Prepend(SPACE)] if space_first else []
    strip = [decoders.Strip(" ", 1, 0)] if space_first else []
    backend.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", SPACE)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return backend
