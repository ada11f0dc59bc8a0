"""The ways in which models write tool calls."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lanec.base.json_values import Json

# In a syntax's text, these stand for what differs from call to call.
ID, INDEX, NAME_AGAIN, KEY_AGAIN, KIND = "\0\1\2\3\4"
START = "\5"  # the opening of a call that has none, and can only begin a message


class Tags(NamedTuple):
    """Each argument is: before_key KEY after_key VALUE after_value. A string has no quotes."""

    before_key: str
    after_key: str
    after_value: str
    text_kind: str = ""  # what KIND is before a string
    cdata: bool = False  # whether a string may be in an XML CDATA section

    @property
    def nests(self) -> bool:
        """Whether lists and objects are written in tags too, as in XML."""
        return KEY_AGAIN in self.after_value

    def write(self, arguments: Json) -> str:
        return "".join(
            self.before_key + key + self.after_key.replace(KIND, self.text_kind)
            + (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            + self.after_value.replace(KEY_AGAIN, key)
            for key, value in arguments.items()
        )  # fmt: skip


class Keywords(NamedTuple):
    """Arguments as in Python: KEY assign LITERAL separator KEY assign LITERAL."""

    assign: str
    separator: str
    quote: str = ""  # around a string that has no escapes, in place of the usual quotes

    def write(self, arguments: Json) -> str:
        return self.separator.join(key + self.assign + self._literal(value) for key, value in arguments.items())

    def _literal(self, value: Any) -> str:
        if isinstance(value, str) and self.quote:
            return self.quote + value + self.quote
        return str(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Syntax:
    """Two calls are: opening NAME middle ARGUMENTS between NAME middle ARGUMENTS closing."""

    opening: str
    middle: str
    between: str | None  # None if a turn holds one call at most
    closing: str
    arguments: Tags | Keywords | None = None  # None for one JSON object
    other_openings: tuple[str, ...] = ()  # that trained models write too
    other_middles: tuple[str, ...] = ()
    sorts: bool = False  # whether the arguments come in the order of the alphabet, and not the schema's

    @property
    def openings(self) -> tuple[str, ...]:
        """What can follow text, or begin a message."""
        later = (self.between,) if self.opening == START and self.between else ()
        return (self.opening, *self.other_openings, *later)

    def write(self, calls: Sequence[Json]) -> str:
        text = ""
        for index, call in enumerate(calls):
            before = (self.between or self.closing + self.opening) if index else self.opening
            holes = {ID: f"call{index:05}", INDEX: str(index), NAME_AGAIN: call["name"], START: ""}
            text += (before + call["name"] + self.middle).translate(str.maketrans(holes))
            given = call["arguments"]
            text += self.arguments.write(given) if self.arguments else json.dumps(given, ensure_ascii=False)
        return text + self.closing.replace(ID, "lastcall0")


PLAIN = Syntax(
    '<tool_call>\n{"name": "', '", "arguments": ', '}\n</tool_call>\n<tool_call>\n{"name": "', "}\n</tool_call>"
)
