"""Builds a tokenizer from a GGUF file's `tokenizer.*` key-values, to give the ids that llama.cpp gives."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from lanec.weights.text_files import bundled

from .encoder_vocabularies import by_likelihood, by_longest_piece, word_piece
from .pipeline import SPACE, assembled, set_ends, set_frame
from .special_tokens import known_tokens, stripping
from .vocabulary import NoTokenizer, Vocabulary, refusing, templates_among

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
LONGEST_PIECE = 512  # characters that SentencePiece can merge; the search for merges is quadratic in this
TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
USE_ORIGINAL = "give token ids (`--tokens 1,2,3`), or use the original checkpoint with its tokenizer.json"

TO_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
UNESCAPE = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
FROM_PIECES = [{"type": "ByteFallback"}, {"type": "Fuse"}]
FIRST_SPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
DROP_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


class Kind(IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def read_metadata(metadata: Mapping[str, Any]) -> Vocabulary | None:
    """None if the file holds no tokenizer."""
    fields = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    if "tokens" not in fields:
        return None
    with refusing(f"the GGUF file's `{PREFIX}*` keys are malformed", "convert the checkpoint again"):
        return build(fields, metadata)


def build(fields: Mapping[str, Any], metadata: Mapping[str, Any]) -> Vocabulary:
    kind = kind_rules(fields["model"])
    types = fields.get("token_type", [Kind.NORMAL] * len(fields["tokens"]))
    texts = without_padding(fields["tokens"], types)
    if kind["algorithm"] == "longest piece":
        texts = [word_piece(text, type_ == Kind.CONTROL) for text, type_ in zip(texts, types, strict=False)]
    ids = {text: token for token, text in enumerate(texts)}
    named = {key.removesuffix("_token_id"): token for key, token in fields.items() if key.endswith("_token_id")}
    named = {role: token for role, token in named.items() if 0 <= token < len(texts)}
    roles = {role: token for role, token in kind.get("roles", {}).items() if token < len(texts)} | named
    role_texts = {role: texts[token] for role, token in roles.items()}
    if kind["algorithm"] == "merges":
        rules = pretokenizer_rules(kind.get("pre") or fields.get("pre") or "default")
        backend = by_merges(ids, fields, rules, role_texts.get("unknown"))
    elif kind["algorithm"] == "longest piece":
        rules, backend = kind, by_longest_piece(ids, fields, role_texts.get("unknown"))
    elif kind["algorithm"] == "likelihood":
        is_piece = [type_ not in (Kind.UNKNOWN, Kind.CONTROL) for type_ in types]
        rules, backend = kind, by_likelihood(texts, is_piece, fields, roles.get("unknown"))
    else:
        rules = {"add_start": True}
        backend = by_scores(ids, fields["scores"], role_texts.get("unknown"), fields.get("add_space_prefix", True))

    known = known_tokens(ids, role_texts, rules.get("end_tokens", ()))
    typed = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
    added = {text for text, type_ in zip(texts, types, strict=False) if type_ in typed} | known.whole
    added -= known.plain
    backend.add_tokens(
        [
            AddedToken(text, normalized=False, special=text in known.whole or types[ids[text]] != Kind.USER_DEFINED)
            for text in sorted(added, key=ids.__getitem__)
        ]
    )
    add_start = rules.get("add_start") == "always" or fields.get("add_bos_token", rules.get("add_start"))
    start = (roles if add_start else named).get("bos")
    end = roles.get("eos") if fields.get("add_eos_token", rules.get("add_end")) else None
    set_ends(backend, start if add_start else None, end)
    if add_start and start is not None and (separator := roles.get("seperator")) is not None:  # GGUF's spelling
        if kind["algorithm"] == "longest piece":
            set_frame(backend, "start $A end", "start $A end $B:1 end:1", {"start": start, "end": separator})
        elif end is not None:
            separates = fields.get("add_sep_token", kind.get("add_separator"))  # older files do not say
            pair = "start $A end separator $B end" if separates else "start $A end $B end"
            set_frame(backend, "start $A end", pair, {"start": start, "end": end, "separator": separator})
    return Vocabulary(
        backend,
        start_token=start,
        end_tokens=frozenset(ids[text] for text in known.ends),
        templates=templates_in(metadata),
        names={name: role_texts[role] for role, name in TEMPLATE_NAMES.items() if role in role_texts},
        stripping=stripping(metadata, added),
        backend_strips=False,
        chat_adds_start=True,
    )


def templates_in(metadata: Mapping[str, Any]) -> dict[str, str]:
    templates = {"default": metadata.get(TEMPLATE), "tool_use": metadata.get(f"{TEMPLATE}.tool_use")}
    return {name: usable_template(text) for name, text in templates_among(templates).items()}


def usable_template(template: str) -> str:
    """Some files hold only the name of one of llama.cpp's own templates. Rendered, that would be the whole prompt."""
    if not re.fullmatch(r"[\w.-]+", template):
        return template
    return f"{{{{ raise_exception('the GGUF file holds only its name, `{template}`') }}}}"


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


def kind_rules(name: str) -> Mapping[str, Any]:
    kinds: dict[str, Mapping[str, Any]] = bundled("pretokenizers.json")["kinds"]
    if name not in kinds:
        known = ", ".join(f"`{kind}`" for kind in kinds)
        raise NoTokenizer(f"the GGUF file's tokenizer is of the kind `{name}`; only {known} can be read", USE_ORIGINAL)
    return kinds[name]


def pretokenizer_rules(name: str) -> Mapping[str, Any]:
    rows: list[Mapping[str, Any]] = bundled("pretokenizers.json")["pretokenizers"]
    for row in rows:
        if name in row["names"]:
            return row
    raise NoTokenizer(f"the GGUF file's pre-tokenizer `{name}` is not in programs/pretokenizers.json", USE_ORIGINAL)


def expanded(pattern: str) -> str:
    """The pattern, with each `<name>` replaced by the text of that pattern."""
    patterns = bundled("pretokenizers.json")["patterns"]
    return re.sub(r"<(\w+)>", lambda found: expanded(patterns[found[1]]), pattern)


def by_merges(
    ids: dict[str, int], fields: Mapping[str, Any], rules: Mapping[str, Any], unknown: str | None
) -> tokenizers.Tokenizer:
    alphabet, scheme = rules.get("alphabet", "bytes"), fields.get("metaspace.prepend_scheme", "never")
    if scheme != "never" and (scheme, alphabet) != ("first", "spaces"):
        raise NoTokenizer(f"`{PREFIX}metaspace.prepend_scheme` cannot be `{scheme}` with this splitting", USE_ORIGINAL)
    pairs = [merge.partition(" ")[::2] for merge in fields["merges"]]
    model = models.BPE(
        ids,
        pairs,
        unk_token=unknown if rules.get("unknown") else None,
        byte_fallback=alphabet != "bytes" and not rules.get("unknown"),
        ignore_merges=rules.get("whole_words", False),
    )
    splits = [
        {"type": "Split", "pattern": {"Regex": expanded(pattern)}, "behavior": "Isolated", "invert": False}
        for pattern in rules["splits"]
    ]
    normalizers = rules.get("normalizers", [])
    if alphabet == "bytes":
        return assembled(model, normalizers, [*splits, TO_BYTES], [TO_BYTES])
    if alphabet == "characters":
        return assembled(model, normalizers, splits, FROM_PIECES)
    first, drop = ([FIRST_SPACE], [DROP_FIRST_SPACE]) if scheme == "first" else ([], [])
    return assembled(model, [*normalizers, ESCAPE], [*first, *splits], [UNESCAPE, *FROM_PIECES, *drop])


def by_scores(
    ids: dict[str, int], scores: Sequence[float], unknown: str | None, space_first: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the best-scored token: BPE, with merges in that order.
    Of equal scores it takes the leftmost, so a run of spaces grows from its start: the longer token comes first."""
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(ids, key=lambda text: (-scores[ids[text]], -len(text)))
        if len(text) <= LONGEST_PIECE
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in ids and text[cut:] in ids
    ]
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    prepend, drop = ([{"type": "Prepend", "prepend": SPACE}], [DROP_FIRST_SPACE]) if space_first else ([], [])
    return assembled(model, [*prepend, ESCAPE], [], [UNESCAPE, *FROM_PIECES, *drop])
