"""Text to token ids and back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from tokenizers import Encoding

from lanec.ir.errors import Error

from .folder import read_folder
from .metadata import read_metadata
from .vocabulary import Vocabulary, end_ids, refusing

Tools = Sequence[Mapping[str, Any]] | None
MAX_SIZE = 1 << 22  # ids; a grammar lists them all
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
MARKER = re.compile(r"<.+>|\[.+\]")  # other added tokens are plain text, such as runs of spaces


def byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 on."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(0x100 + rank): byte for rank, byte in enumerate(hidden)}


BYTE_OF = byte_alphabet()


class Tokenizer:
    """A model's tokenizer, its start and end tokens, and its chat template."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._backend = vocabulary.backend
        self._added = {token: added.content for token, added in self._backend.get_added_tokens_decoder().items()}
        decoder = repr(self._backend.decoder)
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder
        self.size: int = max(self._backend.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1)
        while self._backend.id_to_token(self.size) is not None:  # two tokens with one spelling count as one above
            self.size += 1
        if self.size > MAX_SIZE:
            raise Error(f"the tokenizer has the id {self.size - 1:,}", f"ids must be below {MAX_SIZE:,}")
        self.start_token = vocabulary.start_token
        self.end_tokens = vocabulary.end_tokens
        self.has_template = vocabulary.template is not None
        self.markers = {text: token for token, text in self._added.items() if MARKER.fullmatch(text)}

    def encode(self, text: str, special: bool = True) -> list[int]:
        """With `special`, the ids begin with one start token if the model wants it, even where the text spells it."""
        ids: list[int] = self._encodings([checked_text(text)], special=False)[0].ids
        if special and self._vocabulary.add_start and self.start_token is not None and ids[:1] != [self.start_token]:
            ids.insert(0, self.start_token)
        return ids

    def frame(self, texts: Iterable[str], first: str | None = None) -> list[Encoding]:
        """Each text as an encoder reads it, with all of its special tokens; with `first`, as the second of a pair."""
        checked = list(map(checked_text, texts))
        return self._encodings(checked if first is None else [(checked_text(first), text) for text in checked], True)

    def _encodings(self, texts: Sequence[str | tuple[str, str]], special: bool) -> list[Encoding]:
        with refusing("the tokenizer cannot encode this text", "give token ids instead"):
            # Unlike `encode`, the batch call lets other threads run.
            return self._backend.encode_batch_fast(texts, add_special_tokens=special)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelt out, and bytes that are not UTF-8 become U+FFFD."""
        spelt = bytearray()
        previous = None
        for token in ids:
            if not isinstance(token, Integral) or not 0 <= int(token) < self.size:
                raise Error(f"{token!r} is not a token id", f"this tokenizer's ids run from 0 to {self.size - 1}")
            spelt += self.spell(int(token), previous)
            previous = int(token)
        return spelt.decode(errors="replace")

    def spell(self, token: int, previous: int | None) -> bytes:
        """The bytes that `token` adds after `previous`. They may be part of a character; a padding id adds none."""
        piece = self._piece(token)
        if piece is None:
            return b""
        if self._byte_level:
            try:
                return piece.encode() if token in self._added else bytes(map(BYTE_OF.__getitem__, piece))
            except KeyError:  # it is not spelt in the alphabet of bytes
                return piece.encode()
        if self._byte_fallback and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Other decoders add or drop a space between neighbours, and at the start of the text.
        before = [] if previous is None or self._piece(previous) is None else [previous]
        with refusing(f"the tokenizer cannot decode token {token}", "its `decoder` is damaged: download it again"):
            known = self._backend.decode(before, skip_special_tokens=False)
            return self._backend.decode([*before, token], skip_special_tokens=False)[len(known) :].encode()

    def chat(self, messages: Sequence[Mapping[str, Any]], tools: Tools = None) -> list[int]:
        """The ids of a conversation, up to where the assistant's answer begins."""
        return self.encode(self.render(messages, tools))

    def render(self, messages: Sequence[Mapping[str, Any]], tools: Tools = None, answer: bool = True) -> str:
        """A conversation as text. With `answer`, it ends with the opening of the assistant's turn."""
        if self._vocabulary.template is None:
            raise Error("this model has no chat template", "give it a plain prompt to continue (`--raw`)")
        from .chat import render  # jinja2 is slow to import

        return render(self._vocabulary.template, messages, self._vocabulary.names, tools, answer)

    def _piece(self, token: int) -> str | None:
        return self._backend.id_to_token(token) if 0 <= token < self.size else None


def checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise Error(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as fault:
        raise Error(
            f"the text is not valid Unicode: character {fault.start} is a lone surrogate",
            "it was probably read in the wrong encoding; give it as UTF-8",
        ) from None
    return text


def find_tokenizer(
    folder: Path | None, metadata: Mapping[str, Any] | None, config: Mapping[str, Any]
) -> Tokenizer | None:
    """The tokenizer in a GGUF file's key-values, else the one in a Hugging Face folder, else none."""
    vocabulary = read_metadata(metadata) if metadata else None
    if vocabulary is None and folder is not None:
        vocabulary = read_folder(folder, config)
    if vocabulary is None:
        return None
    vocabulary.end_tokens |= end_ids(config)
    return Tokenizer(vocabulary)


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise Error(
            "these weights come with no tokenizer, so text cannot be read or written",
            "give token ids (`--tokens 1,2,3`), or use a checkpoint with a tokenizer.json beside its weights",
        )
    return tokenizer
