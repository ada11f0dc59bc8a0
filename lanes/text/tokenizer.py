"""Text to token ids and back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any

from tokenizers import Encoding

from lanec.base.errors import Error
from lanec.weights.text_files import Enclosed, side_files

from .conversation import ANSWER, WHOLE_CHAT, Messages, Tools, Writer, from_answer
from .folder import read_folder
from .limits import Side, TooLong, encodings, overflow, shortened, within
from .markers import BRACKETED, Markers
from .masking import Masked
from .metadata import read_metadata, templates_in
from .vocabulary import NoTokenizer, Vocabulary, end_ids, frame_ids, refusing

MAX_SIZE = 1 << 22  # ids; a grammar lists them all
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, from U+0100 on."""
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
        while self._backend.id_to_token(self.size) is not None:  # two tokens with the same text count as one above
            self.size += 1
        if self.size > MAX_SIZE:
            raise Error(f"the tokenizer has the id {self.size - 1:,}", f"ids must be below {MAX_SIZE:,}")
        self.start_token = vocabulary.start_token
        self.end_tokens = vocabulary.end_tokens
        self.has_template = "default" in vocabulary.templates
        self.template_source = "".join(vocabulary.templates.values())
        self.markers = {text: token for token, text in self._added.items() if BRACKETED.fullmatch(text)}

    def encode(self, text: str, special: bool = True, *, end: bool = False, limit: int | None = None) -> list[int]:
        """With `special`, the ids begin with one start token if the model wants it, even where the text has it.
        With `end`, they end as the model's texts do, as with a `[SEP]`. More than `limit` ids raise `TooLong`."""
        ids = self._ids(checked_text(text), limit)
        return within((self._with_start(ids) if special else ids) + (self._frame[1] if end else []), limit)

    def frame(
        self, texts: Iterable[str], first: str | None = None, *, limit: int | None = None, truncate: Side | None = None
    ) -> list[Encoding]:
        """Each text as an encoder reads it, with all of its special tokens; with `first`, as the second of a pair.
        Past `limit`, `TooLong` is raised; or a text loses some of the side `truncate`, and the caller cuts the rest."""
        first = None if first is None else self._needed(checked_text(first), limit, truncate)
        needed = [self._needed(checked_text(text), limit, truncate, index) for index, text in enumerate(texts)]
        framed = encodings(self._backend, needed, first, True)
        for index, encoding in enumerate(framed):
            if limit is not None and len(encoding) > limit and not truncate:
                raise TooLong(limit, len(encoding), index)
        return framed

    def _ids(self, text: str, limit: int | None) -> list[int]:
        return list(encodings(self._backend, [self._needed(text, limit)], None, False)[0].ids)

    def _needed(self, text: str, limit: int | None, truncate: Side | None = None, index: int = 0) -> str:
        stripped = self._vocabulary.stripping(text)  # spaces that a token swallows must not be counted
        if limit is not None and (length := overflow(self._backend, stripped, limit)):
            if not truncate:
                raise TooLong(limit, None, index)
            return shortened(self._backend, stripped, limit, length, truncate)
        return text if self._vocabulary.backend_strips else stripped

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids before a text, and those after it."""
        with refusing("the tokenizer's post-processor is malformed", "download it again"):
            return frame_ids(self._backend)

    def _with_start(self, ids: list[int]) -> list[int]:
        start = self._frame[0]
        return ids if ids[:1] == start[:1] else start + ids

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are written out, and bytes that are not UTF-8 become U+FFFD."""
        data = bytearray()
        previous = None
        for token in ids:
            if not isinstance(token, Integral) or not 0 <= int(token) < self.size:
                raise Error(f"{token!r} is not a token id", f"this tokenizer's ids run from 0 to {self.size - 1}")
            data += self.token_bytes(int(token), previous)
            previous = int(token)
        return data.decode(errors="replace")

    def token_bytes(self, token: int, previous: int | None) -> bytes:
        """The bytes that `token` adds after `previous`. They may be part of a character; a padding id adds none."""
        piece = self.piece(token)
        if piece is None:
            return b""
        if self._byte_level:
            try:
                return piece.encode() if token in self._added else bytes(map(BYTE_OF.__getitem__, piece))
            except KeyError:  # it is not written in the alphabet of bytes
                return piece.encode()
        if self._byte_fallback and (byte := BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Other decoders add or drop a space between neighbours, and at the start of the text.
        before = [] if previous is None or self.piece(previous) is None else [previous]
        with refusing(f"the tokenizer cannot decode token {token}", "its `decoder` is damaged: download it again"):
            known = self._backend.decode(before, skip_special_tokens=False)
            return self._backend.decode([*before, token], skip_special_tokens=False)[len(known) :].encode()

    def chat(
        self, messages: Messages, tools: Tools = None, *, limit: int | None = None, write: Writer | None = None
    ) -> list[int]:
        """The ids of a conversation, up to where the assistant's answer begins. `write` replaces `render`."""
        ids = self.written(write or self.render, messages, tools, limit)
        return within(self._with_start(ids) if self._vocabulary.chat_adds_start else ids, limit)

    def follow_up(
        self, messages: Messages, tools: Tools = None, *, limit: int | None = None, write: Writer | None = None
    ) -> list[int]:
        """The ids that close the assistant's open turn, add these messages, and open its next answer."""
        ends = [self._added[token] for token in self.end_tokens if token in self._added]
        answer = self._ids(ANSWER, None)  # before it, the rest gets no leading space of its own
        try:
            write = partial(from_answer, write or self.render, ends)
            ids = self.written(write, messages, tools, None if limit is None else limit + len(answer))
        except TooLong as fault:
            raise TooLong(fault.limit - len(answer)) from None
        if ids[: len(answer)] != answer:
            raise Error("the end of an answer merges with its last word, so a chat cannot be continued", WHOLE_CHAT)
        return within(ids[len(answer) :], limit)

    def written(self, write: Writer, messages: Messages, tools: Tools, limit: int | None) -> list[int]:
        """The template sees the messages as they are, unless that gives markers that it does not write by itself."""
        text, markers = checked_text(write(messages, tools)), self._markers
        masked = Masked(markers, messages, tools, self.template_source)
        ids = None if masked.has_marker else self._ids(text, limit)
        if masked.hides:
            text = write(masked.messages, masked.tools)
        if ids is not None and markers.only_from(text, ids):
            return ids
        pieces = markers.pattern.split(self._vocabulary.stripping(text))
        if limit is not None and len(pieces) // 2 > limit:
            raise TooLong(limit)
        text = markers.separated(masked.restored(pieces[::2]))
        if limit is not None and overflow(markers.plain, text, limit):
            raise TooLong(limit)
        return markers.rejoined(encodings(markers.plain, [text], None, False)[0].ids, pieces[1::2])

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self._vocabulary)

    def render(
        self, messages: Messages, tools: Tools = None, answer: bool = True, variables: Mapping[str, Any] | None = None
    ) -> str:
        """A conversation as text. With `answer`, it ends with the start of the assistant's turn.
        `variables` are more of the template's, such as `enable_thinking`."""
        templates = self._vocabulary.templates
        if (source := (tools and templates.get("tool_use")) or templates.get("default")) is None:
            raise Error("this model has no chat template", "give it a plain prompt to continue (`--raw`)")
        from .chat import render  # jinja2 is slow to import

        return render(source, messages, {**self._vocabulary.names, **(variables or {})}, tools, answer)

    def piece(self, token: int) -> str | None:
        """A token as the vocabulary spells it."""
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
    folder: Path | None, metadata: Mapping[str, Any] | None, config: Mapping[str, Any], template: str | None = None
) -> Tokenizer | None:
    vocabulary = find_vocabulary(folder, metadata, config, template)
    return None if vocabulary is None else Tokenizer(vocabulary)


def find_vocabulary(
    folder: Path | None, metadata: Mapping[str, Any] | None, config: Mapping[str, Any], template: str | None = None
) -> Vocabulary | None:
    """From a Hugging Face folder's files, which a GGUF may enclose, else from a GGUF's key-values, else none.
    `template` replaces its chat templates."""
    vocabulary = None
    if metadata and isinstance(files := side_files(folder, metadata), Enclosed):
        vocabulary = read_folder(files, config)
        vocabulary = vocabulary and replace(vocabulary, templates=templates_in(metadata))  # GGUF's tools edit these
    if vocabulary is None and metadata:
        vocabulary = read_metadata(metadata)
    if vocabulary is None and folder is not None:
        vocabulary = read_folder(folder, config)
    if vocabulary is None:
        return None
    vocabulary.end_tokens |= end_ids(config)
    if template is not None:
        vocabulary.templates = {"default": template}
    return vocabulary


def required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise NoTokenizer(
            "these weights come with no tokenizer, so text cannot be read or written",
            "give token ids (`--tokens 1,2,3`), or use a checkpoint with a tokenizer.json beside its weights",
        )
    return tokenizer
