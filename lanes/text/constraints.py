"""Keeps a generation inside a JSON schema or a grammar, through llguidance."""

from __future__ import annotations

import json
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lanec.base.errors import Error
from lanec.base.extras import imported
from lanec.base.text import plain_lines

from . import grammar_trial
from .schemas import enforceable

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

    from .tokenizer import Tokenizer

# One line of JSON. With free whitespace, a weak model can write nothing else until it runs out of tokens.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
LONGEST_FAULT = 400  # characters; llguidance appends the whole grammar
LONGEST_UNTRIED = 4096  # characters; a longer schema or grammar is compiled in another process first

# A call into llguidance cannot be interrupted, and under its own limits one may take a second. So a grammar starts
# under these, which ordinary schemas never reach, and which end any call within some tens of milliseconds.
TIGHT_LIMITS = {
    "max_items_in_row": 500,
    "step_max_items": 2000,
    "initial_lexer_fuel": 50_000,
    "step_lexer_fuel": 25_000,
    "max_lexer_states": 5000,
    "max_grammar_size": 20_000,
}
# The memory of a lexer grows with these, to 100 MB or so. Past `WIDE_COPIES`, copies divide that many's limits.
WIDE_LIMITS = {"initial_lexer_fuel": 1_000_000, "step_lexer_fuel": 200_000, "max_lexer_states": 250_000}
WIDE_COPIES = 2

# CPU seconds.
QUICK_MASK, QUICK_COMPILATION = 0.002, 0.1
SLOWEST_MASK = 0.3  # one that takes longer has also taken tens of megabytes
MASK_ALLOWANCE, MOST_OVERDRAFT = 0.05, 2.0  # in the engine: for each token, and beyond that
TOO_COSTLY = "is too costly to follow: finding the tokens that it allows takes too long"
CHEAPER = "make it less ambiguous, put runs of characters in terminals, and force less text"

_llguidance = partial(imported, "llguidance", "serve", "a schema or grammar")
_tries: weakref.WeakKeyDictionary[Tokenizer, LLTokenizer] = weakref.WeakKeyDictionary()
_building = threading.Lock()


class DeadEnd(Error):
    """A generation cannot go on inside its schema or grammar."""


class NotQuick(Exception):
    """A compilation that had to be quick may take about `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Constraint:
    """One generation's place in a grammar. An end token is allowed wherever the text so far is complete."""

    def __init__(self, matcher: LLMatcher, widen: Callable[[], LLMatcher] | None, size: int, ends: frozenset[int]):
        self.seconds = 0.0  # of CPU time, that the next mask is expected to take
        self.family = object()  # its copies have the same
        self._matcher = matcher
        self._widen = widen  # while the matcher has the tight limits: compiles one that has not
        self._size = size  # of the tokenizer, and so the id of llguidance's own end token
        self._ends = ends
        self._tokens: list[int] = []
        self._consumed = 0  # of those, by the matcher
        self._finished = matcher.is_stopped()
        self._refused = False  # the last token
        self._overdraft = 0.0
        self._look_ahead()

    @property
    def finished(self) -> bool:
        """Whether no more text can follow."""
        return self._finished

    def mask(self, logits: np.ndarray) -> np.ndarray:
        """A copy of the logits, with -inf for each token that cannot come next."""
        allowed = np.unpackbits(self.bitmask(len(logits)), count=len(logits), bitorder="little").view(np.bool_)
        return np.where(allowed, logits, np.float32(-np.inf))

    def bitmask(self, count: int) -> np.ndarray:
        """A bit for each of `count` tokens, the lowest first, which is set if that token can come next."""
        self._check()
        bits, size = np.zeros(max(count // 8 + 1, len(self._bits)), np.uint8), self._size
        bits[: len(self._bits)] = self._bits
        complete = bits.item(size // 8) >> size % 8 & 1
        for token, allowed in ((size, 0), *((end, complete) for end in self._ends)):
            bits[token // 8] = bits.item(token // 8) & ~(1 << token % 8) | allowed << token % 8
        bits = bits[: count // 8 + 1]
        bits[-1] &= (1 << count % 8) - 1
        if not bits.any():
            raise DeadEnd("no token of this model can continue the schema or grammar", "allow other text")
        return bits

    def bitmasks_along(self, draft: list[int], count: int) -> list[np.ndarray]:
        """The next bitmask, and that after each drafted token, for as long as they are allowed and quick to follow."""
        masks = [self.bitmask(count)]
        ahead = None
        with suppress(DeadEnd):  # it is reported if the text gets there
            for token in draft:
                if token >= count or token in self._ends or not masks[-1][token // 8] >> token % 8 & 1:
                    break
                ahead = ahead or self.copy()
                if not ahead.accept_if_quick(token) or ahead.finished:
                    break
                masks.append(ahead.bitmask(count))
        return masks

    def accept(self, token: int) -> None:
        if not self.accept_if_quick(token):
            self._catch_up()

    def accept_if_quick(self, token: int) -> bool:
        """Returns false if the token or the next mask may be slow. The constraint must then catch up before use."""
        if token in self._ends and self._matcher.is_accepting():
            self._finished = True
            return True
        self._tokens.append(token)
        return self._widen is not None and self.seconds < QUICK_MASK and self._advance()

    def catch_up_within_budget(self) -> None:
        """Catches up, on a worker thread, and ends a generation whose masks cost too much."""
        began = time.thread_time()
        self._catch_up()
        self._overdraft = max(0.0, self._overdraft + time.thread_time() - began - MASK_ALLOWANCE)
        if (self._overdraft > MOST_OVERDRAFT or self.seconds > SLOWEST_MASK) and not self._finished:
            raise DeadEnd(f"the schema or grammar {TOO_COSTLY}", CHEAPER)

    def copy(self) -> Constraint:
        """A copy for another generation, made without compiling the grammar again."""
        other = copy(self)
        other._matcher, other._tokens = self._matcher.deep_copy(), list(self._tokens)
        return other

    def _catch_up(self) -> None:
        if (self._matcher.is_error() or not self._advance()) and self._widen:
            self._matcher, self._widen, self._consumed = self._widen(), None, 0
            self._advance()
        if self._refused:
            self._check()

    def _advance(self) -> bool:
        """Consumes the new tokens, and computes the next mask. Tells whether the matcher could."""
        matcher = self._matcher
        for token in self._tokens[self._consumed : -1]:
            matcher.consume_token(token)
        if self.seconds < QUICK_MASK:
            matcher.consume_token(self._tokens[-1])
        else:  # llguidance holds the GIL while it consumes a token, unless it is given several matchers
            executor, idle = _executor()
            executor.consume_token_par([(matcher, self._tokens[-1]), (idle.deep_copy(), 0)])
        self._consumed, self._refused, self._finished = len(self._tokens), matcher.is_error(), matcher.is_stopped()
        self._look_ahead()
        return not matcher.is_error()

    def _look_ahead(self) -> None:
        began = time.thread_time()
        self._bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self.seconds = max(time.thread_time() - began, self.seconds / 2)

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
    copies: int = 1,
    quick: bool = False,
    name: str = "",
) -> Constraint:
    """`grammar` is in llguidance's Lark, or in GBNF. `vocab_size` is the number of logits.

    With `force`, a grammar's fixed text gets the tokenizer's own tokens, as a schema's does. That text must be finite.
    `copies` is how many will be made. With `quick`, work that may take long raises `NotQuick` instead.
    `name` is what errors call the schema or grammar.
    """
    if (json_schema is None) == (grammar is None):
        raise Error("a constraint needs either `json_schema` or `grammar`, and not both")
    _llguidance()
    kind, trial = "json_schema" if grammar is None else "grammar", _Trial()
    name = name or kind
    try:
        text = _schema_text(json_schema) if grammar is None else _grammar_text(grammar)
        if len(text) > LONGEST_UNTRIED:
            trial = _trial_of(kind, text, force)
            if quick and trial.seconds > QUICK_COMPILATION:
                raise NotQuick(min(trial.seconds, len(text) / grammar_trial.CHARACTERS_A_SECOND))
            source = _tried_source(trial, name, kind, text, force, tokenizer.size + 1)
        else:
            source = grammar_trial.source_of(kind, text, force)
    except (TypeError, ValueError, RecursionError) as fault:
        raise Error(f"`{name}` cannot be read: {str(fault)[:LONGEST_FAULT]}") from None
    fraction = min(1, WIDE_COPIES / copies)
    wide = {limit: max(TIGHT_LIMITS[limit], int(most * fraction)) for limit, most in WIDE_LIMITS.items()}
    compiled = partial(_matcher, _trie(tokenizer), source)
    ends = frozenset(token for token in tokenizer.end_tokens if 0 <= token < vocab_size)
    began = time.thread_time()
    constraint = Constraint(matcher := compiled(TIGHT_LIMITS), partial(compiled, wide), tokenizer.size, ends)
    trial.seconds = time.thread_time() - began
    if matcher.is_error():
        if quick:
            raise NotQuick(grammar_trial.MOST_SECONDS)
        constraint = Constraint(matcher := compiled(wide), None, tokenizer.size, ends)
    if matcher.is_error():
        raise Error(f"`{name}` cannot be used: {_fault(matcher)}")
    if constraint.seconds > SLOWEST_MASK:
        raise Error(f"`{name}` {TOO_COSTLY}", CHEAPER)
    return constraint


def json_rule(schema: Mapping[str, Any] | str) -> str:
    """A schema as the body of a Lark rule."""
    return f"%json {_schema_text(schema)}"


def _grammar_text(grammar: object) -> str:
    if not isinstance(grammar, str):
        raise TypeError(f"it must be a string, not {type(grammar).__name__}")
    return plain_lines(grammar)


def _schema_text(schema: object) -> str:
    schema = json.loads(plain_lines(schema)) if isinstance(schema, str) else schema
    if not isinstance(schema, Mapping):
        raise TypeError(f"it must be a JSON object, not {type(schema).__name__}")
    return json.dumps({"x-guidance": JSON_LAYOUT, **enforceable(schema)})


@dataclass
class _Trial:
    """What is known of a long schema or grammar."""

    outcome: subprocess.CompletedProcess[bytes] | None = None
    seconds: float = float("inf")  # that it took here, under the tight limits


@lru_cache(maxsize=16)  # a conversation sends its tools with each turn
def _trial_of(kind: str, text: str, force: bool) -> _Trial:
    return _Trial()


def _tried_source(known: _Trial, name: str, kind: str, text: str, force: bool, tokens: int) -> str:
    command = [sys.executable, "-P", grammar_trial.__file__, kind, str(int(force)), str(tokens)]
    trial = known.outcome = known.outcome or subprocess.run(command, input=text.encode(), capture_output=True)
    if trial.returncode == grammar_trial.UNREADABLE:
        raise ValueError(trial.stdout.decode())
    if trial.returncode:
        caps = f"{grammar_trial.MOST_SECONDS} seconds, {grammar_trial.MOST_BYTES >> 30} GiB and the stack"
        raise Error(f"`{name}` is too large to compile within {caps}", "give it fewer rules or properties")
    return trial.stdout.decode()


def _matcher(trie: LLTokenizer, source: str, limits: Mapping[str, int]) -> LLMatcher:
    llguidance = _llguidance()
    return llguidance.LLMatcher(trie, source, log_level=0, limits=llguidance.LLParserLimits(**limits))


@cache
def _executor() -> tuple[LLExecutor, LLMatcher]:
    """Threads that consume tokens, and a matcher that takes any byte at no cost."""
    llguidance = _llguidance()
    return llguidance.LLExecutor(4), _matcher(llguidance.LLTokenizer("byte"), "start: /(?s:.*)/", {})


def _fault(matcher: LLMatcher) -> str:
    """Without the parser's state or a backtrace, which llguidance puts after the cause."""
    return matcher.get_error().partition("\n<")[0][:LONGEST_FAULT].strip()


def _trie(tokenizer: Tokenizer) -> LLTokenizer:
    with _building:
        if tokenizer not in _tries:
            llguidance = _llguidance()
            _tries[tokenizer] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(TokenBytes(tokenizer)))
        return _tries[tokenizer]


class TokenBytes:
    """A tokenizer as llguidance takes it. The bytes are the ones that a `TextStream` will give."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = weakref.proxy(tokenizer)
        self.bos_token_id = None
        self.eos_token_id = tokenizer.size  # a model may have any number of end tokens, so this one stands for them
        self.tokens = [tokenizer.token_bytes(token, token) for token in range(tokenizer.size)] + [b"<end>"]
        special = {*tokenizer.markers.values(), *(end for end in tokenizer.end_tokens if 0 <= end < tokenizer.size)}
        special.add(self.eos_token_id)
        self.special_token_ids = sorted(special)
        self._plain = {data: token for token, data in enumerate(self.tokens) if data and token not in special}
        self._longest = max(map(len, self._plain), default=1)

    def __call__(self, text: str | bytes) -> list[int]:
        """The tokens for text that a grammar forces: the tokenizer's own, unless they add a space or a marker."""
        forced = text.encode() if isinstance(text, str) else text
        ids = self._tokenizer.encode(forced.decode(errors="replace"), special=False)
        pieces = [self.tokens[token] for token in ids]
        if b"".join(pieces) == forced and all(piece in self._plain for piece in pieces):
            return ids
        return self._longest_first(forced)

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
