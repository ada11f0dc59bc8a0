"""Splits an answer, as it comes, into text and tool calls."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lanec.base.errors import Error
from lanec.base.json_values import Json, parse_object

from ..probes import common_start
from .literals import read_keywords
from .patterns import ARGUMENT_KEYS, NAME_KEYS, Head, Pattern, atoms, heads_of, tag_pattern, whole
from .schemas import Schema
from .syntax import KEY_AGAIN, PLAIN, START, Keywords, Syntax, Tags
from .tagged import is_whole, tagged_value, unpadded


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


class CallReader:
    """`calls` holds what has been read so far. Text that only looks like the start of a call stays text, and so does a
    call to a tool that is not in `schemas`. With `exact`, the calls are known to follow their grammar."""

    def __init__(self, syntax: Syntax, schemas: Mapping[str, Json], exact: bool = False) -> None:
        self._calls: list[tuple[ToolCall, list[str]]] = []
        self._syntax, self._schemas, self._exact = syntax, schemas, exact
        # Models of every kind sometimes fall back on the commonest syntax.
        self._syntaxes = dict.fromkeys([syntax] if exact else [syntax, PLAIN])
        self._state: Callable[[], bool] = self._outside  # each returns whether to go on
        self._held = self._key = ""
        self._searched = 0  # nothing that is sought begins before this place in `_held`
        self._deltas: list[str | CallDelta] = []
        self._schema = Schema({}, {})
        self._last = self._mended = self._quoted = self._escaped = False
        self._depth = self._object = self._scanned = 0
        self._usual: re.Pattern[str] | None = None
        self._found = syntax  # of the object that is being read
        self._said_text: bool | None = None

    @property
    def complete(self) -> bool:
        """Whether there were calls, and the last has all its arguments."""
        return bool(self._calls) and self._state == self._outside

    @property
    def calls(self) -> list[ToolCall]:
        return [head._replace(text="".join(pieces)) for head, pieces in self._calls]

    def begin_message(self) -> None:
        if self._schemas and self._syntax.opening == START and self._state == self._outside:
            self._held += START

    def read(self, text: str, last: bool) -> list[str | CallDelta]:
        """Takes the answer's next piece, and returns the text and the parts of calls that are now certain."""
        if not self._schemas:
            return [text] if text else []
        self._held, self._last = self._held + text, last
        while self._state():
            pass
        if last and self._state == self._outside:
            self._emit_before(len(self._held), trim=bool(self._calls))
        deltas, self._deltas = self._deltas, []
        return deltas

    def _outside(self) -> bool:
        """Whitespace is held back, since a call may follow it. So is all that follows a call."""
        start, held = self._searched, self._held
        heads = [head for syntax in self._syntaxes for head in heads_of(syntax, not self._calls, self._exact)]
        matches = [(found, head) for head in heads if (found := head.pattern.whole.search(held, start))]
        begun = [] if self._last else [x.start() for head in heads if (x := head.pattern.begun.search(held, start))]
        self._searched = min(begun, default=len(held))
        if matches and (first := min(matches, key=lambda match: match[0].start()))[0].start() <= self._searched:
            self._searched = first[0].start()
            self._at_head(*first)
            return True
        if not self._calls and (words := held[start : self._searched].rstrip()):
            self._emit_before(start + len(words))
        return False

    def _at_head(self, found: re.Match[str], head: Head) -> None:
        if head.usual:
            self._object = self._scanned = self._held.rindex("{", found.start(), found.end())
            self._usual, self._depth, self._state = head.usual, 0, self._whole_object
            self._quoted = self._escaped = False
            self._found = head.syntax
        elif (name := found[found.lastindex or 0]) in self._schemas:
            self._begin(name, head.syntax, found.end())
        else:
            self._searched += 1

    def _begin(self, name: str, syntax: Syntax, end: int) -> None:
        """The call's head lies from `_searched` to `end`."""
        length = end - self._searched
        self._emit_before(self._searched, trim=True)
        self._take(length)
        self._syntax, self._schema, self._depth = syntax, Schema(self._schemas[name], self._schemas[name]), 0
        self._state = self._json_arguments
        if syntax.arguments:
            self._state = self._tagged_arguments if isinstance(syntax.arguments, Tags) else self._keyword_arguments
        # Some templates take only ids of nine letters and digits.
        call = ToolCall(f"c{secrets.token_hex(4)}", name, "")
        self._deltas.append(CallDelta(len(self._calls), "", call))
        self._calls.append((call, []))

    def _whole_object(self) -> bool:
        """In the usual order its arguments are streamed. In any other, the call is given once the object has ended."""
        assert self._usual is not None
        for place in range(self._scanned, len(self._held)):
            if self._scan(self._held[place]) and self._depth == 2 and self._held[place] == "{":
                if (found := self._usual.fullmatch(self._held, self._object, place)) and found[1] in self._schemas:
                    self._begin(found[1], self._found, place)
                    return True
            elif not self._depth:
                return self._after_object(place)
        self._scanned = len(self._held)
        if self._last:
            self._state, self._searched = self._outside, len(self._held)
        return False

    def _after_object(self, end: int) -> bool:
        try:
            given = parse_object(self._held[self._object : end + 1], "a call")
            name = next((given[key] for key in NAME_KEYS if key in given), None)
            arguments = next((given[key] for key in ARGUMENT_KEYS if key in given), None)
            # Without arguments, only the lack of other keys tells a call from data.
            if isinstance(name, str) and name in self._schemas and (arguments is not None or len(given) == 1):
                text = _as_json(parse_object(arguments, "a call") if isinstance(arguments, str) else arguments or {})
                if text.startswith("{"):
                    self._begin(name, self._found, end)  # the last brace is part of the closing
                    self._end(text)
                    return True
        except (Error, ValueError):
            pass
        self._state, self._searched = self._outside, end + 1
        return True

    def _json_arguments(self) -> bool:
        for place, letter in enumerate(self._held):
            if self._scan(letter) and not self._depth:
                self._end(self._take(place + 1))
                return True
        self._emit_arguments(self._take(len(self._held)))
        return False

    def _scan(self, letter: str) -> bool:
        """Follows the nesting of JSON's objects. Tells whether the letter is outside a string."""
        if self._quoted:
            self._quoted = self._escaped or letter != '"'
            self._escaped = not self._escaped and letter == "\\"
            return False
        self._quoted = letter == '"'
        self._depth += (letter == "{") - (letter == "}")
        return True

    def _keyword_arguments(self) -> bool:
        """They end at the first closing bracket before which they are whole."""
        syntax = self._syntax
        assert isinstance(syntax.arguments, Keywords)
        ending = common_start(syntax.closing, syntax.between or syntax.closing).strip() or syntax.closing.strip()[0]
        if not (found := self._find(tag_pattern(ending))):
            if self._last:  # they were cut short, or cannot be read
                self._emit_arguments(self._take(len(self._held)))
            return False
        try:
            text = _as_json(read_keywords(self._held[: found.start()], syntax.arguments))
        except (ValueError, RecursionError):
            self._searched = found.start() + 1
        else:
            self._take(found.start())
            self._end(text)
        return True

    @property
    def _tags(self) -> Tags:
        assert isinstance(self._syntax.arguments, Tags)
        return self._syntax.arguments

    def _tagged_arguments(self) -> bool:
        self._held, before_key = self._held.lstrip(), tag_pattern(self._tags.before_key, "(?=[^/])")
        if found := before_key.whole.match(self._held):
            self._take(found.end())
            self._state = self._tagged_key
        elif not self._held or before_key.begun.match(self._held):
            return False
        else:
            self._end("}" if self._depth else "{}")
        return True

    def _tagged_key(self) -> bool:
        if found := self._find(tag_pattern(self._tags.after_key)):
            self._said_text = found[1] == self._tags.text_kind if found.lastindex else None
            self._key, self._state = self._take(found.end())[: found.start()].strip(), self._tagged_value
        return bool(found)

    def _tagged_value(self) -> bool:
        if not (found := self._find(tag_pattern(self._tags.after_value.replace(KEY_AGAIN, self._key)))):
            return self._last and self._close_value()
        try:
            value = _as_json(self._value(unpadded(self._held[: found.start()], self._tags)))
        except (ValueError, RecursionError):  # that tag is inside the value
            self._searched = found.start() + 1
            return True
        self._take(found.end())
        self._emit_arguments(f"{', ' if self._depth else '{'}{_as_json(self._key)}: {value}")
        self._depth, self._state = 1, self._tagged_arguments
        return True

    def _close_value(self) -> bool:
        """Models forget the tag after their last value, and end the call."""
        closing = self._syntax.closing.strip()
        if not closing or not self._held.rstrip().endswith(closing) or self._mended:
            return False
        value, after_value = self._held.rstrip().removesuffix(closing), self._tags.after_value
        self._held = value + after_value.replace(KEY_AGAIN, self._key).lstrip() + closing
        self._searched, self._mended = len(value), True
        return True

    def _value(self, text: str) -> Any:
        schema = self._schema.of_key(self._key)
        if not self._exact:
            if not is_whole(text, self._tags, self._key):
                raise ValueError("the value goes on")
            return tagged_value(text, self._tags, schema, self._said_text)
        if not schema.is_bare_text:
            return json.loads({"True": "true", "False": "false"}.get(text, text))
        return None if text in ("null", "None") and "null" in schema.kinds else text

    def _find(self, pattern: Pattern) -> re.Match[str] | None:
        """A search goes on from where the last one gave up, so that held text is read once."""
        if not (found := pattern.whole.search(self._held, self._searched)):
            start = pattern.begun.search(self._held, self._searched)
            self._searched = start.start() if start else len(self._held)
        return found

    def _take(self, count: int) -> str:
        taken, self._held, self._searched = self._held[:count], self._held[count:], max(0, self._searched - count)
        return taken

    def _end(self, arguments: str) -> None:
        self._emit_arguments(arguments)
        self._state, self._searched = self._outside, 0

    def _emit_before(self, end: int, trim: bool = False) -> None:
        """After a call, only what follows its closing is text."""
        text = self._take(end).replace(START, "")
        if self._calls:
            closing = re.search(whole(atoms(self._syntax.closing)), text)
            text = text[closing.end() :] if closing else ""
        if text := text.rstrip() if trim else text:
            self._deltas.append(text)

    def _emit_arguments(self, text: str) -> None:
        if text:
            self._calls[-1][1].append(text)
            self._deltas.append(CallDelta(len(self._calls) - 1, text))


def _as_json(value: Any) -> str:
    """Raises `ValueError` for what JSON or UTF-8 cannot hold."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
