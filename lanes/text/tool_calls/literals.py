"""Reads values as models write them outside JSON: like Python's, with JSON's words too, and keys that may be bare."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lanec.base.json_values import Json

from .syntax import Keywords

WORDS = {"true": True, "false": False, "null": None, "none": None}
BRACKETS = {"[": "]", "(": ")"}
ESCAPE = re.compile(r"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|u[0-9a-f]{4}|x[0-9a-f]{2}|.)", re.DOTALL | re.IGNORECASE)
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
BARE_KEY = r"[^\s:=,'\"(){}\[\]][^:=,(){}\[\]]*"


def read_literal(text: str) -> Any:
    """Raises `ValueError` unless the text is one value."""
    parser = _Parser(text, "")
    value = parser.value(r"\Z")
    parser.expect(r"\Z")
    return value


def read_keywords(text: str, keywords: Keywords) -> Json:
    """Raises `ValueError` unless the text is a whole list of arguments."""
    parser, arguments = _Parser(text, keywords.quote), {}
    assign, separator = re.escape(keywords.assign.strip()), re.escape(keywords.separator.strip())
    for _ in parser.items(separator, r"\Z"):
        key = parser.key(assign)
        arguments[key] = parser.value(rf"{separator}\s*{BARE_KEY}{assign}|(?:{separator})?\s*\Z")
    return arguments


class _Parser:
    def __init__(self, text: str, quote: str) -> None:
        self._text, self._quote, self._place = text, re.escape(quote), 0

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        raise ValueError(f"unexpected text at {self._place}")

    def items(self, separator: str, end: str) -> Iterator[None]:
        """Stops before each item, for the caller to read it."""
        while not self._take(end):
            yield
            if not self._take(separator):
                self.expect(end)
                return

    def key(self, assign: str) -> str:
        key = self._string(assign)
        key = self.expect(BARE_KEY)[0].strip() if key is None else key
        self.expect(assign)
        return key

    def value(self, follows: str = r"[,)\]}]") -> Any:
        if (text := self._string(follows)) is not None:
            return text
        if found := self._take(r"[\[(]"):
            return [self.value() for _ in self.items(",", re.escape(BRACKETS[found[0].strip()]))]
        if self._take(r"\{"):
            return {self.key(":"): self.value() for _ in self.items(",", r"\}")}
        if found := self._take(f"(?i:{'|'.join(WORDS)})"):
            return WORDS[found[0].strip().lower()]
        digits = self.expect(NUMBER)[0].strip()
        if digits.lstrip("+-").isdigit():
            return int(digits)
        if not math.isfinite(number := float(digits)):
            raise ValueError("JSON has no infinity")
        return number

    def _string(self, follows: str) -> str | None:
        """Some templates escape nothing, so a quote ends a string only where something that `follows` comes next."""
        if self._quote and (found := self._take(f"{self._quote}(.*?){self._quote}")):
            return found[1]
        found = self._take(rf"""(\"\"\"|'''|["'])((?:[^\\]|\\.)*?)\1(?=\s*(?:{follows}))""")
        return found and ESCAPE.sub(_unescaped, found[2])

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self._text, self._place):
            self._place = found.end()
        return found


def _unescaped(escape: re.Match[str]) -> str:
    with suppress(ValueError):
        text: str = json.loads('"' + escape[0].replace("\\x", "\\u00").replace("\\'", "'") + '"')
        text.encode()  # a lone surrogate stays an escape
        return text
    return escape[0]
