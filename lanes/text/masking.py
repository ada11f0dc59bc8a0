"""Hides from a chat template the characters by which a message's text could make a marker."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from lanec.base.errors import Error

from .conversation import VARIABLES, Messages, Tools
from .markers import Markers

# The model's own turns hold markers such as its thought's, and the system's are the application's to write.
TRUSTED_ROLES = ("system", "developer", "assistant")
TEXT_KEYS = ("content", "text")
STAND_INS = range(0x20000, 0x30000)  # rare ideographs: no case, no escape in a `repr`, and no space to be trimmed
ESCAPED = re.compile(r"\\ud8[4-7][0-9a-f]\\ud[c-f][0-9a-f]{2}")  # one of them, in ASCII-only JSON


class Masked:
    """A marker that overlaps a text has its first or its last character there, or holds all of the text. Each such
    character gets a stand-in, so every marker that the template then writes is its own."""

    def __init__(self, markers: Markers, messages: Messages, tools: Tools, template: str) -> None:
        self.has_marker = False  # whether some text holds a whole one
        self._markers = markers
        self._stand_ins: dict[str, str] = {}
        self._hidden = cache(lambda text: "".join(map(self._stand_in, text)))
        taken = set(template).union(*_strings([messages, tools]))
        self._free: Iterator[str] = (sign for sign in map(chr, STAND_INS) if sign.isprintable() and sign not in taken)
        self._delimiters = markers.delimiters(taken)
        self.messages = [self._message(message) for message in messages]
        self.tools = _mapped(tools, self._masked)

    @property
    def hides(self) -> bool:
        return bool(self._stand_ins)

    def restored(self, texts: Sequence[str]) -> list[str]:
        table = {ord(stand_in): sign for sign, stand_in in self._stand_ins.items()}
        escapes = {json.dumps(new)[1:-1]: json.dumps(old)[1:-1] for old, new in self._stand_ins.items()}
        return [ESCAPED.sub(lambda found: escapes.get(found[0], found[0]), text).translate(table) for text in texts]

    def _message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        trusted = message["role"] in TRUSTED_ROLES
        return {
            key: value if trusted and key not in ("tool_calls", VARIABLES) else _mapped(value, self._masked, key)
            for key, value in message.items()
        }

    def _masked(self, text: str, key: object) -> str:
        """Templates look up keys and compare names, so those lose no more than the markers that they hold."""
        text, count = self._markers.pattern.subn(lambda found: self._hidden(found[0]), text)
        self.has_marker |= bool(count)
        if key in (None, "role", "type"):
            return text
        for sign in self._delimiters:
            if sign in text:
                text = text.replace(sign, self._hidden(sign))
        core, markers = text.strip(), self._markers
        if key in TEXT_KEYS and core and markers.may_precede(core):
            text = text.replace(core[0], self._hidden(core[0]), 1)
        if key in TEXT_KEYS and len(core) > 1 and markers.may_follow(core):
            text = self._hidden(core[-1]).join(text.rsplit(core[-1], 1))
        return text

    def _stand_in(self, sign: str) -> str:
        if sign.isspace() or sign in '"\\':  # the template may trim or escape these
            return sign
        if sign not in self._stand_ins:
            if (free := next(self._free, None)) is None:
                raise Error("the messages hold every ideograph of Unicode's second plane", "leave some of them out")
            self._stand_ins[sign] = free
        return self._stand_ins[sign]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _mapped(value: Any, change: Callable[[str, object], str], key: object = "") -> Any:
    """A copy with each string changed. `change` is also given the string's key, or None if it is a key itself."""
    if isinstance(value, str):
        return change(value, key)
    if isinstance(value, Mapping):
        return {_mapped(name, change, None): _mapped(item, change, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mapped(item, change, key) for item in value]
    return value
