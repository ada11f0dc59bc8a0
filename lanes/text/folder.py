"""Reads the tokenizer files of a Hugging Face folder, to give the ids that transformers gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from lanec.base.errors import Error
from lanec.weights.files import DOWNLOAD_AGAIN
from lanec.weights.text_files import Place, optional_json, read_json, read_text

from .classes import Rules, apply_class, class_rules, fits, named_class, reads_bytes
from .pipeline import set_ends, set_frame
from .vocabulary import NoTokenizer, Stripping, Vocabulary, end_ids, frame_ids, refusing, templates_among

ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
EXTRA_TOKENS = ("extra_special_tokens", "additional_special_tokens")
WHITE_SPACE = r"[^\S\x1c-\x1f]"  # Unicode's; Python's `\s` has four more


def read_folder(folder: Place, config: Mapping[str, Any]) -> Vocabulary | None:
    """None if the folder holds no tokenizer."""
    settings, older = (optional_json(folder / f"{name}.json") for name in ("tokenizer_config", "special_tokens_map"))
    if "added_tokens_decoder" not in settings:
        settings |= older
    has_file = (folder / "tokenizer.json").is_file()
    with refusing(f"the tokenizer's settings in {folder} are malformed", DOWNLOAD_AGAIN):
        rules = class_rules(settings, config, has_file)
    backend = read_file(folder) if has_file else read_lists(folder, rules, named_class(settings, config))
    if backend is None:
        return None
    if has_file:
        rules = rules if rules and fits(rules, backend) else None
        settings = {key: value for key, value in settings.items() if key not in ("add_bos_token", "add_eos_token")}
    settings = (rules["defaults"] if rules else {}) | settings
    with refusing(f"the settings or the special tokens in {folder} are malformed", DOWNLOAD_AGAIN):
        names = special_names(settings)
        if rules:
            apply_class(backend, rules, settings | names)
        register_added(backend, folder, settings)
        texts = special_names(older) | names
        named = {name: token for name, text in texts.items() if (token := backend.token_to_id(text)) is not None}
        usual = "settings" if backend.post_processor is None else None
        choose_frame(backend, (rules or {}).get("frame", usual), settings, named)
        prefix = frame_ids(backend)[0]
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))

    generation = optional_json(folder / "generation_config.json")
    starts = (*prefix, named.get("bos_token"), generation.get("bos_token_id"), config.get("bos_token_id"))
    return Vocabulary(
        backend,
        start_token=next((token for token in starts if isinstance(token, int) and token >= 0), None),
        end_tokens=end_ids(generation) | end_ids({"eos_token_id": named.get("eos_token")}),
        templates=read_templates(folder, settings),
        names=names,
        stripping=stripping(backend),
        backend_strips=True,
        chat_adds_start=False,
    )


def read_file(folder: Place) -> tokenizers.Tokenizer:
    with refusing(f"cannot read {folder / 'tokenizer.json'}", DOWNLOAD_AGAIN):
        backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
    backend.no_truncation()
    backend.no_padding()
    return backend


def read_lists(folder: Place, rules: Rules | None, name: str | None) -> tokenizers.Tokenizer | None:
    """The older files hold only a vocabulary. How text is split for it depends on the class."""
    vocab, merges, pieces = folder / "vocab.json", folder / "merges.txt", folder / "vocab.txt"
    paired = vocab.is_file() and merges.is_file()
    if paired and rules and reads_bytes(rules):
        pairs = [line.partition(" ")[::2] for line in read_lines(merges) if line and not line.startswith("#version")]
        with refusing(f"cannot read {vocab} with {merges.name}", DOWNLOAD_AGAIN):
            return tokenizers.Tokenizer(models.BPE(read_json(vocab), pairs))
    if pieces.is_file() and rules and rules["model"]["type"] == "WordPiece":
        return tokenizers.Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(read_lines(pieces))}))
    if not paired and not pieces.is_file():
        return None
    cause = f"its class `{name}` is not known for that file" if name else "tokenizer_config.json names no class"
    raise NoTokenizer(
        f"{vocab if paired else pieces} does not say how text is split, and {cause}",
        "add the checkpoint's tokenizer.json, or set `tokenizer_class` to one in programs/tokenizer_classes.json",
    )


def read_lines(path: Place) -> list[str]:
    """Not `splitlines`: a token may be one of Unicode's other line ends."""
    if not (text := read_text(path).rstrip(" \t\n")):
        raise Error(f"{path} is empty", DOWNLOAD_AGAIN)
    return [line.rstrip(" \t") for line in text.split("\n")]


def special_records(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """`bos_token` and its kin, each stored as a string or as an added token's record. The unnamed have numbers."""
    given = {key: value for key, value in settings.items() if key.endswith("_token")}
    extra = next(filter(None, map(settings.get, EXTRA_TOKENS)), ())
    given |= extra if isinstance(extra, dict) else {str(place): value for place, value in enumerate(extra)}
    records = {key: value if isinstance(value, dict) else {"content": value} for key, value in given.items()}
    return {key: record for key, record in records.items() if isinstance(record.get("content"), str)}


def special_names(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: record["content"] for key, record in special_records(settings).items() if not key.isdigit()}


def register_added(backend: tokenizers.Tokenizer, folder: Place, settings: Mapping[str, Any]) -> None:
    """Adds the tokens that the side files list. New ones take the next free id, so they go in order."""
    special = {record["content"]: record for record in special_records(settings).values()}
    present = backend.get_added_tokens_decoder()
    records = {
        token: {"content": text, "special": text in special}
        for text, token in optional_json(folder / "added_tokens.json").items()
        if token not in present
    }
    records |= {int(token): record for token, record in (settings.get("added_tokens_decoder") or {}).items()}
    listed = {token: added_token(record) for token, record in sorted(records.items())}
    backend.add_tokens([added for token, added in listed.items() if repr(added) != repr(present.get(token))])
    present = backend.get_added_tokens_decoder()
    # A special token that has no id has no embedding either.
    unlisted = [record for text, record in special.items() if backend.token_to_id(text) not in (None, *present)]
    backend.add_tokens([added_token(record | {"special": True}) for record in unlisted])


def added_token(record: Mapping[str, Any]) -> AddedToken:
    return AddedToken(record["content"], **{flag: record[flag] for flag in ADDED_TOKEN_FLAGS if flag in record})


def choose_frame(
    backend: tokenizers.Tokenizer, frame: str | list[str] | None, settings: Mapping[str, Any], named: Mapping[str, int]
) -> None:
    """`frame` is the class's own for a text and for a pair, or "settings", or None for that of tokenizer.json."""
    if frame == "settings":
        start, end = (named.get(key) if settings.get(f"add_{key}") else None for key in ("bos_token", "eos_token"))
        set_ends(backend, start, end)
    elif frame is not None:
        words = {word.partition(":")[0] for word in frame[1].split() if not word.startswith("$")}
        ids = {word: token for word in words if (token := named.get(word, backend.token_to_id(word))) is not None}
        if len(ids) == len(words):
            set_frame(backend, frame[0], frame[1], ids)
        elif backend.post_processor is None:
            raise ValueError(f"the vocabulary has no `{min(words - ids.keys())}`")


def stripping(backend: tokenizers.Tokenizer) -> Stripping:
    added = backend.get_added_tokens_decoder().values()
    left, right = ([token.content for token in added if getattr(token, side)] for side in ("lstrip", "rstrip"))
    return Stripping(left, right, WHITE_SPACE)


def read_templates(folder: Place, settings: Mapping[str, Any]) -> dict[str, str]:
    paths = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    files = {name: read_text(folder / path) for name, path in paths.items() if (folder / path).is_file()}
    if templates := templates_among(files):
        return templates
    given = optional_json(folder / "chat_template.json").get("chat_template") or settings.get("chat_template")
    if isinstance(given, list):
        given = {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
    return templates_among(given if isinstance(given, dict) else {"default": given})
