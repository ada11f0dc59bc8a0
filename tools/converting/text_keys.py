"""The keys for a model's tokenizer, chat templates and sampling.

llama.cpp's keys describe a tokenizer only roughly, so lanec also gets the checkpoint's own files.
"""

from __future__ import annotations

import json
from base64 import b64decode
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from lanec.base.errors import Error
from lanec.lanes.model.model import Model
from lanec.lanes.text.folder import read_file
from lanec.lanes.text.metadata import PREFIX, TEMPLATE, TEMPLATE_NAMES, Kind, by_merges, read_metadata
from lanec.lanes.text.pipeline import SPACE
from lanec.lanes.text.recommended import GGUF_KEYS, recommended_sampling
from lanec.lanes.text.tokenizer import BYTE_TOKEN, MAX_SIZE, find_vocabulary
from lanec.lanes.text.vocabulary import NoTokenizer, Vocabulary, frame_ids
from lanec.weights.layout import TOKENIZER_FILES, VOCABULARY_FILES
from lanec.weights.text_files import FILE_KEY, bundled, read_text

ROLES = {**TEMPLATE_NAMES, "seperator": "sep_token", "mask": "mask_token"}  # GGUF's spelling
# Pre-tokenizers differ over digits, case, contractions, marks, signs, line ends and scripts.
PROBE = (
    "The sky's blue; WE'LL see HelloWorld at 12345.6789, or 1,000,000!\n\n  def f(x_1):\n\treturn x/2 # `a`+b\r\n"
    'Café naïve Привет 你好世界、こんにちは 안녕 नमस्ते ภาษา "q".\n/usr/bin?\n/ ((y)) $5   end  \n 😀ab12'
)


class Text(NamedTuple):
    keys: dict[str, Any]
    readers: list[str]  # which of lanec and llama.cpp can turn text into ids


def text_keys(model: Model) -> Text:
    checkpoint, template = model.checkpoint, model.options.chat_template
    keys: dict[str, Any] = {f"{PREFIX}model": "none"}
    if checkpoint.gguf:
        stored = checkpoint.gguf.metadata.data
        keys |= {key: x for key, x in stored.items() if key.startswith("tokenizer.")}
    if files := checkpoint.side_files:
        lists = () if (files / "tokenizer.json").is_file() else VOCABULARY_FILES[:-1]  # the last is not read, nor text
        names = ("generation_config.json", *TOKENIZER_FILES, *lists)
        keys |= {FILE_KEY + name: read_text(files / name) for name in names if (files / name).is_file()}
    for name, value in recommended_sampling(checkpoint.folder, checkpoint.metadata).items():
        if name in GGUF_KEYS:
            keys[f"general.sampling.{GGUF_KEYS[name]}"] = np.int32(value) if name == "top_k" else np.float32(value)
    try:
        vocabulary = find_vocabulary(checkpoint.folder, checkpoint.metadata, model.config, template)
    except NoTokenizer:
        vocabulary = None
    if vocabulary is None:
        return Text(keys, [])

    keys.pop(f"{TEMPLATE}.tool_use", None)
    others = [name for name in vocabulary.templates if name != "default"]
    keys |= {TEMPLATE + f".{name}" * (name in others): text for name, text in vocabulary.templates.items()}
    keys |= {f"{TEMPLATE}s": others} if others else {}
    if not checkpoint.gguf:
        if files and (files / "tokenizer.json").is_file() and "ByteLevel" in repr(vocabulary.backend.decoder):
            # llama.cpp names the file's own splitting, which a tokenizer class of transformers may replace.
            vocabulary.backend.pre_tokenizer = read_file(files).pre_tokenizer
        size = (model.config.get("text_config") or model.config).get("vocab_size")
        keys |= next((each for each in _candidates(vocabulary, size) if _reads_alike(each, vocabulary)), {})
    return Text(keys, ["lanec", *["llama.cpp"] * (f"{PREFIX}tokens" in keys)])


def _reads_alike(keys: Mapping[str, Any], vocabulary: Vocabulary) -> bool:
    try:
        read = read_metadata({key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in keys.items()})
    except Error:
        return False
    return read is not None and _ids(read.backend) == _ids(vocabulary.backend)


def _ids(backend: tokenizers.Tokenizer) -> list[int]:
    """Runs of white space are left out: there llama.cpp's SentencePiece departs from the tokenizers package's."""
    return list(backend.encode(" ".join(PROBE.split()), add_special_tokens=False).ids)


def _candidates(vocabulary: Vocabulary, size: object) -> Iterator[dict[str, Any]]:
    """The ways in which llama.cpp's keys might say it. There is a token for each of the embedding's `size` rows."""
    backend = vocabulary.backend
    whole, added = json.loads(backend.to_str()), backend.get_added_tokens_decoder()
    size = size if isinstance(size, int) and 0 < size <= MAX_SIZE else backend.get_vocab_size()
    texts = [backend.id_to_token(token) for token in range(size)]
    has_bytes = bool(whole["model"].get("byte_fallback"))

    def kind(token: int, text: str | None) -> int:
        if text is None:
            return Kind.UNUSED
        if token in added:
            is_control = added[token].special or (text.startswith("<|") and text.endswith("|>"))
            return Kind.CONTROL if is_control else Kind.USER_DEFINED
        return Kind.BYTE if has_bytes and BYTE_TOKEN.fullmatch(text) else Kind.NORMAL

    tokens = [f"[PAD{token}]" if text is None else text for token, text in enumerate(texts)]
    kinds = np.array([kind(*each) for each in enumerate(texts)], np.int32)
    common = {"tokens": tokens, "token_type": kinds, **_special(vocabulary, size)}
    for fields in _algorithms(whole, backend, tokens, kinds):
        yield {PREFIX + key: value for key, value in (common | fields).items()}


def _special(vocabulary: Vocabulary, size: int) -> dict[str, Any]:
    backend, (start, end) = vocabulary.backend, frame_ids(vocabulary.backend)
    ids = {role: backend.token_to_id(vocabulary.names[x]) for role, x in ROLES.items() if x in vocabulary.names}
    ids |= {"bos": start[0]} if start else {"bos": ids.get("bos", vocabulary.start_token)}
    ids |= {"eos": end[-1]} if end else {"eos": ids.get("eos", min(vocabulary.end_tokens, default=None))}
    ids |= dict(zip(("eot", "eom"), sorted(vocabulary.end_tokens - {ids["eos"]}), strict=False))
    fields = {f"{role}_token_id": token for role, token in ids.items() if token is not None and 0 <= token < size}
    fields |= {"add_sep_token": backend.num_special_tokens_to_add(True) == 4} if end else {}  # two between a pair
    return {**fields, "add_bos_token": bool(start), "add_eos_token": bool(end)}


def _algorithms(
    whole: Mapping[str, Any], backend: tokenizers.Tokenizer, tokens: list[str], kinds: np.ndarray
) -> Iterator[dict[str, Any]]:
    model, normalizer = whole["model"], whole["normalizer"] or {}
    if model["type"] == "WordPiece":
        marked = [
            text if kind != Kind.NORMAL else text[2:] if text.startswith("##") else SPACE + text
            for text, kind in zip(tokens, kinds, strict=True)
        ]
        lower, accents = bool(normalizer.get("lowercase")), normalizer.get("strip_accents")
        case = {"normalizer.lowercase": lower, "normalizer.strip_accents": lower if accents is None else accents}
        yield {"model": "bert", "tokens": marked, **case}
    elif model["type"] == "Unigram":
        scores = np.zeros(len(tokens), np.float32)
        scores[: len(model["vocab"])] = [score for _, score in model["vocab"][: len(tokens)]]
        tables = [part.get("precompiled_charsmap") for part in normalizer.get("normalizers", [normalizer])]
        table = {"precompiled_charsmap": np.frombuffer(b64decode(next(filter(None, tables), "")), np.uint8)}
        for first, trims in ((True, True), (True, False), (False, False)):
            yield {
                "model": "t5",
                "scores": scores,
                "add_space_prefix": first,
                "remove_extra_whitespaces": trims,
            } | table
    elif model["type"] == "BPE":
        pairs = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
        if model.get("byte_fallback"):
            ranks = {left + right: rank for rank, (left, right) in reversed([*enumerate(pairs)])}
            scores = -np.array([ranks.get(text, len(pairs)) for text in tokens], np.float32)
            yield from ({"model": "llama", "scores": scores, "add_space_prefix": first} for first in (True, False))
        for row in bundled("pretokenizers.json")["pretokenizers"] if pairs and backend.pre_tokenizer else ():
            if row.get("whole_words", False) == bool(model.get("ignore_merges")) and _splits_alike(row, backend):
                yield {"model": "gpt2", "pre": row["names"][0], "merges": [" ".join(pair) for pair in pairs]}


def _splits_alike(row: Mapping[str, Any], backend: tokenizers.Tokenizer) -> bool:
    pieces = [x.pre_tokenizer.pre_tokenize_str(PROBE) for x in (by_merges({}, {"merges": []}, row, None), backend)]
    return [piece for piece, _ in pieces[0]] == [piece for piece, _ in pieces[1]]
