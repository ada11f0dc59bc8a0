"""Keeps a generation inside a JSON schema or a grammar, through llguidance."""

from __future__ import annotations

import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from functools import lru_cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.ir.errors import Error
from lanec.ir.text import plain_lines

from . import grammar_trial

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from .tokenizer import Tokenizer

# One line of JSON. With free whitespace, a weak model can write nothing else until it runs out of tokens.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
LONGEST_FAULT = 400  # characters; llguidance appends the whole grammar
# llguidance works out all the text that a grammar forces. After `/a+/ /a+/`, or where only ignored text can
# follow, that never ends. JSON has no such place, unless a schema has its own `whitespace_pattern`.
NO_FORCING = '%llguidance {"no_forcing": true}'
LONGEST_UNTRIED = 4096  # characters; a longer schema or grammar is compiled in another process first

_tries: weakref.WeakKeyDictionary[Tokenizer, LLTokenizer] = weakref.WeakKeyDictionary()
_building = threading.Lock()


class DeadEnd(Error):
    """A generation cannot go on inside its schema or grammar."""


class Constraint:
    """One generation's place in a grammar. An end token is allowed wherever the text so far is complete."""

    def __init__(self, matcher: LLMatcher, size: int, ends: frozenset[int]) -> None:
        self._matcher = matcher
        self._size = size  # of the tokenizer, and so the id of llguidance's own end token
        self._ends = ends
        self._ended = False

    @property
    def finished(self) -> bool:
        """Whether no more text can follow."""
        return self._ended or self._matcher.is_stopped()

    def mask(self, logits: np.ndarray) -> np.ndarray:
        """A copy of the logits, with -inf for each token that cannot come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=max(len(logits), self._size + 1), bitorder="little").view(np.bool_)
        complete, allowed[self._size] = allowed[self._size], False
        allowed[list(self._ends)] = complete
        allowed = allowed[: len(logits)]
        if not allowed.any():
            raise DeadEnd("no token of this model can continue the schema or grammar", "allow other text")
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        if token in self._ends and self._matcher.is_accepting():
            self._ended = True
        else:
            self._matcher.consume_token(token)
            self._check()

    def copy(self) -> Constraint:
        """For another generation, without compiling the grammar again."""
        twin = Constraint(self._matcher.deep_copy(), self._size, self._ends)
        twin._ended = self._ended
        return twin

    def _check(self) -> None:
        if self._matcher.is_error():
            raise DeadEnd(f"the schema or grammar cannot be followed: {_fault(self._matcher)}")


def constraint_for(
    tokenizer: Tokenizer,
    vocab_size: int,
    *,
    json_schema: Mapping[str, Any] | str | None = None,
    grammar: str | None = None,
    force: bool = False,
) -> Constraint:
    """`grammar` is in llguidance's Lark, or in GBNF. `vocab_size` is the number of logits.

    With `force`, a grammar's fixed text gets the tokenizer's own tokens, as a schema's does. That text must be finite.
    """
    if (json_schema is None) == (grammar is None):
        raise Error("a constraint needs either `json_schema` or `grammar`, and not both")
    llguidance = _llguidance()
    name = "json_schema" if grammar is None else "grammar"
    try:
        text = _schema_text(json_schema) if grammar is None else _grammar_text(grammar)
        if len(text) > LONGEST_UNTRIED and not _compiles_within_caps(name, text, tokenizer.size + 1):
            caps = f"{grammar_trial.MOST_SECONDS} seconds, {grammar_trial.MOST_BYTES >> 30} GiB and the stack"
            raise Error(f"`{name}` is too large to compile within {caps}", "give it fewer rules or properties")
        source = _source(name, text, force)
    except (TypeError, ValueError, RecursionError) as fault:
        raise Error(f"`{name}` cannot be read: {str(fault)[:LONGEST_FAULT]}") from None
    matcher = llguidance.LLMatcher(_trie(tokenizer), source, log_level=0)
    if not matcher.is_error():
        matcher.compute_bitmask()  # the first is often the slowest, and here it holds up no other generation
    if matcher.is_error():
        raise Error(f"`{name}` cannot be used: {_fault(matcher)}")
    ends = frozenset(token for token in tokenizer.end_tokens if 0 <= token < vocab_size)
    return Constraint(matcher, tokenizer.size, ends)


def json_rule(schema: Mapping[str, Any]) -> str:
    """A schema as the body of a Lark rule."""
    return f"%json {json.dumps({'x-guidance': JSON_LAYOUT, **schema})}"


def _grammar_text(grammar: object) -> str:
    if not isinstance(grammar, str):
        raise TypeError(f"it must be a string, not {type(grammar).__name__}")
    return plain_lines(grammar)


def _schema_text(schema: object) -> str:
    schema = json.loads(plain_lines(schema)) if isinstance(schema, str) else schema
    if not isinstance(schema, Mapping):
        raise TypeError(f"it must be a JSON object, not {type(schema).__name__}")
    return json.dumps({"x-guidance": JSON_LAYOUT, **schema})


def _source(name: str, text: str, force: bool) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    source = _llguidance().grammar_from(name, text)  # it reports what cannot be read
    if (force or name == "json_schema") and "whitespace_pattern" not in text:
        return source
    lark = f"start: %json {text}" if name == "json_schema" else any_to_lark(text)
    return _llguidance().grammar_from("lark", f"{lark}\n{NO_FORCING}")


@lru_cache(maxsize=16)  # a conversation sends its tools with each turn
def _compiles_within_caps(format: str, text: str, tokens: int) -> bool:
    command = [sys.executable, "-P", grammar_trial.__file__, format, str(tokens)]
    return subprocess.run(command, input=text.encode(), capture_output=True).returncode == 0


def _fault(matcher: LLMatcher) -> str:
    """Without the parser's state or a backtrace, which llguidance puts after the cause."""
    return matcher.get_error().partition("\n<")[0][:LONGEST_FAULT].strip()


def _llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError:
        raise Error("schemas and grammars need llguidance", "install the `serve` extra: `lanec[serve]`") from None
    return llguidance


def _trie(tokenizer: Tokenizer) -> LLTokenizer:
    with _building:
        if tokenizer not in _tries:
            llguidance = _llguidance()
            _tries[tokenizer] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Spellings(tokenizer)))
        return _tries[tokenizer]


class Spellings:
    """A tokenizer as llguidance wants it. The bytes are the ones that a `TextStream` will give."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = weakref.proxy(tokenizer)
        self.bos_token_id = None
        self.eos_token_id = tokenizer.size  # a model may have any number of end tokens, so this one stands for them
        self.tokens = [tokenizer.spell(token, token) for token in range(tokenizer.size)] + [b"<end>"]
        special = {*tokenizer.markers.values(), *(end for end in tokenizer.end_tokens if 0 <= end < tokenizer.size)}
        special.add(self.eos_token_id)
        self.special_token_ids = sorted(special)
        self._plain = {spelt: token for token, spelt in enumerate(self.tokens) if spelt and token not in special}
        self._longest = max(map(len, self._plain), default=1)

    def __call__(self, text: str | bytes) -> list[int]:
        """The tokens for text that a grammar forces: the tokenizer's own, unless they add a space or a marker."""
        wanted = text.encode() if isinstance(text, str) else text
        ids = self._tokenizer.encode(wanted.decode(errors="replace"), special=False)
        pieces = [self.tokens[token] for token in ids]
        if b"".join(pieces) == wanted and all(piece in self._plain for piece in pieces):
            return ids
        return self._longest_first(wanted)

    def _longest_first(self, text: bytes) -> list[int]:
        ids, start = [], 0
        while start < len(text):
            pieces = (text[start : start + size] for size in range(self._longest, 0, -1))
            piece = next((piece for piece in pieces if piece in self._plain), None)
            if piece is None:
                break
            ids.append(self._plain[piece])
            start += len(piece)
        return ids
