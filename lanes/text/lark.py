"""Pieces of grammars, in llguidance's Lark, for text that holds a model's markers."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import TYPE_CHECKING

from .probes import PIECE
from .reasoning.markers import Place, Thoughts
from .vocabulary import any_of

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"


class Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.markers = {text: token for text, token in tokenizer.markers.items() if token not in tokenizer.end_tokens}

    def literal(self, text: str, holes: Mapping[str, str] = {}) -> str:
        """Markers are written as their own tokens, as the model learnt them. `holes` maps stand-ins to rules."""
        special = {marker: f"<[{token}]>" for marker, token in self.markers.items() if marker in text} | dict(holes)
        parts = re.split(f"({any_of(special)})", text)
        return " ".join(special.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part)

    def up_to(self, name: str, ending: str, holes: Mapping[str, str] = {}) -> list[str]:
        """Rules for any text, `name`_free, and for any text and then `ending`, `name`. The first tag of `ending`
        commits the model to the rest; if it starts with no tag, all that comes before a marker does."""
        first = PIECE.findall(ending)[0]
        plain = re.split(any_of([*holes, *(marker for marker in self.markers if marker in ending)]), ending)[0]
        marked = next((marker for marker in self.markers if ending.startswith(marker)), None)
        trigger = marked or (first if len(first) > 1 else plain)
        text, rest = name.upper(), self.literal(ending.removeprefix(trigger), holes)
        others = _ranges(token for marker, token in self.markers.items() if marker != trigger)
        rules = [
            f"{text}: {without(trigger)}",
            f"{name}_marked: ({text}? <[{others}]>)*" if others else f'{name}_marked: ""',
            f"{name}_free: {name}_marked {text}?",
        ]
        if marked:
            return [*rules, f"{name}: {name}_free {self.literal(trigger)} {rest}"]
        head = f"{name}_head[lazy]: {ANY_TEXT} {json.dumps(trigger, ensure_ascii=False)}"
        return [*rules, head, f"{name}: {name}_marked {name}_head {rest}"]

    def turn(self, thoughts: Thoughts, place: Place, rules: Iterable[str], free: bool = False) -> str:
        """The grammar of a turn whose thought is free, and is followed by the rule `answer`. If that is `free`, it
        takes whitespace by itself."""
        start, more = "answer", []
        if thoughts.closing and place is not Place.MID_ANSWER:
            space = "" if free else r"/[ \n]{1,4}/?"
            more = self.up_to("thought", thoughts.closing.strip())
            opening = self.literal(thoughts.opening.rstrip())
            blank = r"/[ \n]/?" * (opening[0] != '"' or not thoughts.opening[0].isspace())
            start = {
                Place.START: f"({'' if free else blank} {opening} thought {space})? answer",
                Place.AFTER_THOUGHT: f"{space} answer",
            }.get(place, f"thought {space} answer")
        return "\n".join(["%llguidance {}", f"start: {start}", *more, *rules])

    def answer(self, thoughts: Thoughts, place: Place, rule: str) -> str:
        """`rule` between the markers of an answer, where the model has any."""
        opening = self.literal("".join(thoughts.answer_openings[:1])) * (place is not Place.MID_ANSWER)
        return f"{opening} {rule}" if thoughts.channels or not opening else f"({opening})? {rule}"


def without(text: str) -> str:
    """A terminal for any text that is not empty and does not hold `text`."""
    return f"/(?s:.+)/ & ~({ANY_TEXT} {json.dumps(text, ensure_ascii=False)} {ANY_TEXT})"


def _ranges(tokens: Iterable[int]) -> str:
    runs = ([token for _, token in run] for _, run in groupby(enumerate(sorted(tokens)), lambda x: x[1] - x[0]))
    return ",".join(f"{run[0]}-{run[-1]}" for run in runs)
