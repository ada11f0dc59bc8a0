"""Splits an answer, as it comes, into text and tool calls."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import NamedTuple

from lanec.base.json_values import Json, parse_object

from ..probes import common_end
from .syntax import ID, Syntax, Tags

WORD = r"[\w.-]"


class ToolCall(NamedTuple):
    id: str
    name: str
    text: str  # the arguments, as JSON

    @property
    def arguments(self) -> Json:
        """Raises `Error` if the call was cut short, or if the model wrote invalid JSON."""
        return parse_object(self.text, f"the text of the call to `{self.name}`")

    def as_dict(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.text}}


class CallDelta(NamedTuple):
    """More of the arguments of call `number`. A call's first delta has its id and name instead."""

    number: int
    text: str
    head: ToolCall | None = None


class Pattern(NamedTuple):
    whole: re.Pattern[str]
    begun: re.Pattern[str]  # matches an ending of the text that may yet become `whole`


def atoms(literal: str) -> list[str]:
    """Models are loose about whitespace, so it is ignored."""
    return [r"\w*" if letter == ID else re.escape(letter) for letter in literal if not letter.isspace()]


def whole(steps: list[str]) -> str:
    return r"\s*".join(steps)


def begun(steps: list[str]) -> re.Pattern[str]:
    return re.compile(steps[0] + "".join(rf"\s*+(?:{step}|\Z)" for step in steps[1:]) + r"\s*+\Z")


def tag_pattern(tag: str) -> Pattern:
    return Pattern(re.compile(whole(atoms(tag))), begun(atoms(tag)))


def call_head(before: str, syntax: Syntax, names: list[str]) -> Pattern:
    """The pattern of a call up to its arguments. Only a tool that was offered can be called."""
    name = f"(?P<name>{'|'.join(map(re.escape, names))})(?!{WORD})"
    steps = [*atoms(before), name, *atoms(syntax.middle), r"(?=\S)" if syntax.tags else r"(?=\{)"]
    return Pattern(re.compile(whole(steps)), begun([*atoms(before), f"{WORD}++", *atoms(syntax.middle)]))


class CallReader:
    """`text` and `calls` hold what has been read so far. Text that only looks like the start of a call stays text."""

    def __init__(self, syntax: Syntax, schemas: Mapping[str, Json]) -> None:
        self._words: list[str] = []
        self._calls: list[tuple[ToolCall, list[str]]] = []
        self._syntax, self._schemas = syntax, schemas
        self._first = call_head(syntax.opening, syntax, list(schemas))
        again = common_end(syntax.opening, syntax.between or syntax.opening)
        self._next = call_head(again if again.strip() else syntax.between or syntax.opening, syntax, list(schemas))
        self._state: Callable[[], bool] = self._plain_text  # each returns whether to go on
        if syntax.tags:
            self._before_key, self._after_key, self._after_value = map(tag_pattern, syntax.tags)
        self._held = self._key = ""
        self._searched = 0  # nothing that is sought begins before this place in `_held`
        self._deltas: list[str | CallDelta] = []
        self._schema: Json = {}
        self._depth, self._quoted, self._escaped = 0, False, False

    @property
    def complete(self) -> bool:
        """Whether there were calls, and the last has all its arguments."""
        return self._state == self._after_call

    @property
    def text(self) -> str:
        return "".join(self._words)

    @property
    def calls(self) -> list[ToolCall]:
        return [head._replace(text="".join(pieces)) for head, pieces in self._calls]

    def read(self, text: str, last: bool) -> list[str | CallDelta]:
        """Takes the answer's next piece, and returns the text and the parts of calls that are now certain."""
        self._held += text
        while self._schemas and self._state():
            pass
        if not self._schemas or (last and self._state == self._plain_text):
            self._emit_text(self._take(len(self._held)))
        elif last and self.complete:
            self._emit_remark(self._take(len(self._held)))
        deltas, self._deltas = self._deltas, []
        return deltas

    def _plain_text(self) -> bool:
        blank = self._searched  # whitespace is held back, since a call may follow it
        if found := self._find(self._first):
            self._emit_text(self._held[: found.start()].rstrip())
            self._begin(found)
        elif words := self._held[blank : self._searched].rstrip():
            self._emit_text(self._take(blank + len(words)))
        return bool(found)

    def _after_call(self) -> bool:
        if found := self._find(self._next):
            self._emit_remark(self._held[: found.start()])
            self._begin(found)
        return bool(found)

    def _begin(self, head: re.Match[str]) -> None:
        self._take(head.end())
        self._schema, self._depth = self._schemas[head["name"]], 0
        self._state = self._tagged_arguments if self._syntax.tags else self._json_arguments
        # Some templates take only ids of nine letters and digits.
        call = ToolCall(f"c{secrets.token_hex(4)}", head["name"], "")
        self._deltas.append(CallDelta(len(self._calls), "", call))
        self._calls.append((call, []))

    def _json_arguments(self) -> bool:
        for place, letter in enumerate(self._held):
            if self._quoted:
                self._quoted = self._escaped or letter != '"'
                self._escaped = not self._escaped and letter == "\\"
                continue
            self._quoted = letter == '"'
            self._depth += (letter == "{") - (letter == "}")
            if not self._depth:
                self._emit_arguments(self._take(place + 1))
                self._state = self._after_call
                return True
        self._emit_arguments(self._take(len(self._held)))
        return False

    def _tagged_arguments(self) -> bool:
        self._held = self._held.lstrip()
        if found := self._before_key.whole.match(self._held):
            self._take(found.end())
            self._state = self._tagged_key
        elif not self._held or self._before_key.begun.match(self._held):
            return False
        else:
            self._emit_arguments("}" if self._depth else "{}")
            self._state = self._after_call
        return True

    def _tagged_key(self) -> bool:
        if found := self._find(self._after_key):
            self._key, self._state = self._take(found.end())[: found.start()].strip(), self._tagged_value
        return bool(found)

    def _tagged_value(self) -> bool:
        assert self._syntax.tags is not None
        if found := self._find(self._after_value):
            value = as_json(self._take(found.end())[: found.start()], self._syntax.tags, self._schema, self._key)
            self._emit_arguments(f"{', ' if self._depth else '{'}{json.dumps(self._key)}: {value}")
            self._depth, self._state = 1, self._tagged_arguments
        return bool(found)

    def _find(self, pattern: Pattern) -> re.Match[str] | None:
        """A search goes on from where the last one gave up, so that held text is read once."""
        if not (found := pattern.whole.search(self._held, self._searched)):
            start = pattern.begun.search(self._held, self._searched)
            self._searched = start.start() if start else len(self._held)
        return found

    def _take(self, count: int) -> str:
        taken, self._held, self._searched = self._held[:count], self._held[count:], max(0, self._searched - count)
        return taken

    def _emit_text(self, text: str) -> None:
        if text:
            self._words.append(text)
            self._deltas.append(text)

    def _emit_remark(self, text: str) -> None:
        """What follows the closing of a call is text again."""
        if closing := re.search(whole(atoms(self._syntax.closing)), text):
            self._emit_text(text[closing.end() :].rstrip())

    def _emit_arguments(self, text: str) -> None:
        if text:
            self._calls[-1][1].append(text)
            self._deltas.append(CallDelta(len(self._calls) - 1, text))


def as_json(text: str, tags: Tags, schema: Json, key: str) -> str:
    """Between tags a string has no quotes, so only the schema tells "7" from 7."""
    text = text.removeprefix(tags.after_key[len(tags.after_key.rstrip()) :])
    text = text.removesuffix(tags.after_value.removesuffix(tags.after_value.lstrip()))
    properties = schema.get("properties")
    try:
        value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return json.dumps(text, ensure_ascii=False)
    kinds = kinds_of(properties.get(key) if isinstance(properties, dict) else None)
    is_text = "string" in kinds and not (value is None and "null" in kinds)
    return json.dumps(text, ensure_ascii=False) if is_text else encoded


def kinds_of(schema: object) -> list[object]:
    match schema:
        case {"type": kind}:
            return kind if isinstance(kind, list) else [kind]
        case {"anyOf": list(options)}:
            return [kind for option in options for kind in kinds_of(option)]
    return []
