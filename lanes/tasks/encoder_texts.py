"""How an encoder's texts become tokens: the prompt, the length limit, and which end is cut."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from lanec.base.checks import one_of, whole
from lanec.base.errors import Error
from lanec.weights.text_files import Place, bundled, optional_json

from ..engine.text_lane import TextLane
from ..model.options import MAX_CONTEXT
from ..text.limits import Side, TooLong
from .templated_texts import TextTemplate

if TYPE_CHECKING:
    from tokenizers import Encoding

LONGEST_TEXT = 1_000_000  # characters, so that a refusal never waits for the tokenizer
CHARACTERS_AT_ONCE = 1 << 17  # the tokenizer's records take some hundred bytes for each
PIECE = re.compile(r".{1,16384}\S{0,256}", re.DOTALL)
CUT_HINT = "split it, or let it be cut with `truncate`"
ROLES = ("query", "document")  # prompt names that every checkpoint has, and that may have a limit of their own


class Pair(NamedTuple):
    tokens: list[int]
    types: list[int]  # 0 in the first text, 1 in the second


class TokenizerFiles:
    """What transformers takes from a tokenizer's files for a call with truncation."""

    def __init__(self, folder: Place | None) -> None:
        self._folder = folder
        self._settings = settings = self._read("tokenizer_config.json")
        limit = settings.get("model_max_length", settings.get("max_len"))
        # No limit is written as 1e30.
        self.limit = int(limit) if isinstance(limit, int | float) and 1 <= limit <= MAX_CONTEXT else None
        names, untyped = settings.get("model_input_names"), bundled("encoders.json")["tokenizers_without_type_ids"]
        kind = str(settings.get("tokenizer_class")).removesuffix("Fast")
        self.gives_types = "token_type_ids" in names if isinstance(names, list) else kind not in untyped

    @cached_property
    def truncation_side(self) -> object:
        if side := self._settings.get("truncation_side"):
            return side
        return str((self._read("tokenizer.json").get("truncation") or {}).get("direction", "right")).lower()

    def _read(self, name: str) -> dict[str, Any]:
        return optional_json(self._folder / name) if self._folder else {}


_files: WeakKeyDictionary[TextLane, TokenizerFiles] = WeakKeyDictionary()


def pooling_of(lane: TextLane) -> Mapping[str, Any]:
    pooling = lane.config.get("pooling")
    return pooling if isinstance(pooling, Mapping) else {}


def longest_text(lane: TextLane) -> int:
    """The context, unless the program binds a lower `max_text_tokens`."""
    own = lane.backend.variables.get("max_text_tokens")
    return min(lane.context, own) if isinstance(own, int) else lane.context


def frame_of(lane: TextLane) -> tuple[list[int], list[int]]:
    """The special tokens before and after every text."""
    return lane.tokenizer.encode(""), lane.tokenizer.encode("", special=False, end=True)


class TextReader:
    """The rules for one call. `prompt` is the text that goes first, and `prompt_name` picks one of the checkpoint's."""

    def __init__(
        self, lane: TextLane, truncate: bool = False, prompt_name: str | None = None, prompt: str | None = None
    ) -> None:
        self._lane, self._truncate, self._pooling = lane, truncate, pooling_of(lane)
        if unsupported := self._pooling.get("unsupported"):
            raise Error(f"these sentence-transformers settings are not implemented: {unsupported}")
        self._files = _files.get(lane) or _files.setdefault(lane, TokenizerFiles(lane.model.checkpoint.side_files))
        self._template = self._pooling.get("template")
        self.prompt = self._chosen_prompt(prompt_name, prompt)
        own = prompt_name in ROLES and self._pooling.get(f"{prompt_name}_tokens") is not None
        key = f"{prompt_name}_tokens" if own else "max_tokens"
        given = self._pooling.get(key)
        limit = self._files.limit if given is None else whole(f"pooling.{key}", given, 1, 1 << 128)
        self.limit = min(longest_text(lane), limit or lane.context)

    def _chosen_prompt(self, name: str | None, prompt: str | None) -> str:
        if name is not None and prompt is not None:
            raise Error("both `prompt` and `prompt_name` are given", "give one of them")
        if prompt is None:
            if not isinstance(named := self._pooling.get("prompts") or {}, Mapping):
                raise Error("`pooling.prompts` is not an object", "it maps names to texts")
            prompts, default = {**dict.fromkeys(ROLES), **named}, self._pooling.get("default_prompt_name")
            key, name = ("default_prompt_name", default) if name is None else ("prompt_name", name)
            if name is not None and not (isinstance(name, str) and name in prompts):
                raise Error(f"`{key}` cannot be {name!r:.100}", f"this checkpoint has {', '.join(map(str, prompts))}")
            if name is not None and not named and self._lane.model.checkpoint.metadata is not None:
                hint = f"set `pooling.prompts.{name}` to the model's own, or leave the name out"
                raise Error(f"a GGUF file holds no prompts, so the text of `{name}` is not known", hint)
            prompt = prompts.get(name) or ""
        if not isinstance(prompt, str):
            raise Error(f"a prompt cannot be {type(prompt).__name__}", "give text")
        return prompt

    def texts(self, texts: Mapping[int, str]) -> dict[int, Pair]:
        if self._template is not None:
            return self._templated("text", texts, ())
        return self._framed("text", texts, self.prompt, None)

    def pairs(self, query: str, documents: Mapping[int, str]) -> dict[int, Pair]:
        if self._template is not None:
            return self._templated("document", documents, (self._prepared("the query", query),))
        return self._framed("document", documents, "", self._prepared("the query", self.prompt + query))

    def prompt_tokens(self) -> int:
        """How many tokens at the start of a text count as the prompt's, with the special ones before it."""
        if not self.prompt or self._template is not None:
            return 0
        return len(self.texts({0: ""})[0].tokens) - bool(frame_of(self._lane)[1])

    def _prepared(self, name: str, text: str) -> str:
        if len(text) > LONGEST_TEXT:
            if not self._truncate:
                raise Error(f"{name} has {len(text):,} characters, and the limit is {LONGEST_TEXT:,}", CUT_HINT)
            text = text[self._kept(LONGEST_TEXT)]
        return self._lowered(text) if self._pooling.get("lower_case") else text

    def _lowered(self, text: str) -> str:
        """As a tokenizer's normalizer does it: special tokens stay, and a word's last sigma is like any other."""
        markers = self._lane.tokenizer.markers
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
        return "".join(part if part in markers else part.replace("Σ", "σ").lower() for part in parts)

    def _framed(self, noun: str, texts: Mapping[int, str], prompt: str, query: str | None) -> dict[int, Pair]:
        framed, beside = {}, ", with the query," * (query is not None)
        for some in _batches(texts, len(prompt) + len(query or "")):
            prepared = [self._prepared(f"{noun} {number + 1}", prompt + texts[number]) for number in some]
            try:
                side = self._side if self._truncate else None
                encodings = self._lane.tokenizer.frame(prepared, query, limit=self.limit, truncate=side)
            except TooLong as fault:
                raise too_long(f"{noun} {some[fault.index] + 1}{beside}", fault.tokens, self.limit, CUT_HINT) from None
            for number, text, encoding in zip(some, prepared, encodings, strict=True):
                framed[number] = self._fitted(f"{noun} {number + 1}{beside}", encoding, (query or "", text))
        return framed

    def _templated(self, noun: str, texts: Mapping[int, str], query: tuple[str, ...]) -> dict[int, Pair]:
        template, framed = TextTemplate(self._lane.tokenizer, self._template, self.prompt, bool(query)), {}
        for number, text in texts.items():
            parts = (*query, self._prepared(f"{noun} {number + 1}", text))
            try:
                try:
                    ids = template.ids(parts, self.limit)
                except TooLong:
                    if not self._truncate:
                        raise
                    ids = template.cut_ids(parts, self.limit, self._kept)
            except TooLong as fault:
                raise too_long(f"{noun} {number + 1}, in its template,", fault.tokens, self.limit, CUT_HINT) from None
            framed[number] = Pair(ids, [0] * len(ids))
        return framed

    def _fitted(self, name: str, encoding: Encoding, pair: tuple[str, str]) -> Pair:
        if not len(encoding):
            raise Error(f"{name} has no tokens", "leave it out")
        ids, types = encoding.ids, encoding.type_ids if self._files.gives_types else [0] * len(encoding)
        if len(ids) <= self.limit:
            return Pair(ids, types)
        kept = self._cut(encoding.sequence_ids, pair)
        return Pair([ids[index] for index in kept], [types[index] for index in kept])

    def _cut(self, owners: list[int | None], pair: tuple[str, str]) -> list[int]:
        """The indices of the tokens that are kept. Special tokens are, and of two texts the longer one is cut first."""
        specials, *places = ([at for at, owner in enumerate(owners) if owner == text] for text in (None, 0, 1))
        room = self.limit - len(specials)
        if room < 1:
            hint = "raise `context` or `pooling.max_tokens`"
            raise Error(f"a limit of {self.limit} tokens leaves no room for text", hint)
        sizes = list(map(len, places))
        if min(sizes) > self.limit:  # both may have been shortened already, and the longer gets an odd token
            sizes = list(map(self._count, pair))
        shorter, longer = places if sizes[0] <= sizes[1] else places[::-1]
        half = min(len(shorter), room // 2)
        return sorted([*specials, *shorter[self._kept(half)], *longer[self._kept(room - half)]])

    def _count(self, text: str) -> int:
        """Counts a text's tokens, a few thousand words at a time."""
        return sum(len(self._lane.tokenizer.encode(piece[0], special=False)) for piece in PIECE.finditer(text))

    def _kept(self, count: int) -> slice:
        return slice(-count, None) if self._side == "left" and count else slice(count)

    @cached_property
    def _side(self) -> Side:
        side = self._pooling.get("truncation_side") or self._files.truncation_side
        return "left" if one_of("truncation_side", side, ("right", "left")) == "left" else "right"


def _batches(texts: Mapping[int, str], added: int) -> Iterator[list[int]]:
    """The texts' numbers, in batches. Each text is tokenised with `added` more characters."""
    batch, size = list[int](), 0
    for number, text in texts.items():
        batch.append(number)
        if (size := size + len(text) + added + 64) >= CHARACTERS_AT_ONCE:  # an empty text has a record too
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def too_long(name: str, tokens: int | None, limit: int, hint: str) -> Error:
    """`tokens` is none if they were not all counted."""
    amount = f"more than {limit:,}" if tokens is None else f"{tokens:,}"
    return Error(f"{name} has {amount} tokens, but the model takes {limit:,}", hint)
