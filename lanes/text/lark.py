"""Pieces of grammars, in llguidance's Lark, for text that holds a model's markers."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from .probes import PIECE
from .reasoning.markers import Place, Thoughts
from .vocabulary import any_of

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

ANY_TEXT, SPACE = "/(?s:.*)/", r"/[ \n]{1,4}/?"


class Lark:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.markers = {text: token for text, token in tokenizer.markers.items() if token not in tokenizer.end_tokens}

    def literal(self, text: str, holes: Mapping[str, str] = {}) -> str:
        """Markers are written as their own tokens, as the model learnt them. `holes` maps stand-ins to rules."""
        special = {marker: f"<[{token}]>" for marker, token in self.markers.items() if marker in text} | dict(holes)
        parts = re.split(f"({any_of(special)})", text)
        return " ".join(special.get(part) or json.dumps(part, ensure_ascii=False) for part in parts if part)

    def up_to(self, name: str, endings: Sequence[str], holes: Mapping[str, str] = {}) -> list[str]:
        """Rules for any text, `name`_free, and for any text and then one of `endings`, `name`. The first tag of an
        ending commits the model to the rest; if it starts with no tag, all that comes before a marker does."""
        triggers = {self._trigger(ending, holes): ending for ending in reversed(endings)}
        others = _ranges(token for marker, token in self.markers.items() if marker not in triggers)
        text, held = name.upper(), " | ".join(json.dumps(trigger, ensure_ascii=False) for trigger in triggers)
        rules, ways = [], []
        for index, (trigger, ending) in enumerate(triggers.items()):
            rest = self.literal(ending.removeprefix(trigger), holes)
            if trigger in self.markers:
                ways.append(f"{name}_free {self.literal(trigger)} {rest}")
            else:
                rules.append(f"{name}_head{index}[lazy]: {ANY_TEXT} {json.dumps(trigger, ensure_ascii=False)}")
                ways.append(f"{name}_marked {name}_head{index} {rest}")
        return [
            *rules,
            f"{text}: /(?s:.+)/ & ~({ANY_TEXT} ({held}) {ANY_TEXT})",
            f"{name}_marked: ({text}? <[{others}]>)*" if others else f'{name}_marked: ""',
            f"{name}_free: {name}_marked {text}?",
            f"{name}: {' | '.join(ways)}",
        ]

    def _trigger(self, ending: str, holes: Mapping[str, str]) -> str:
        plain, *marked = re.split(f"({any_of([*holes, *(text for text in self.markers if text in ending)])})", ending)
        first = PIECE.findall(plain or marked[0])[0]
        return marked[0] if not plain else first if len(first) > 1 else plain

    def turn(self, thoughts: Thoughts, place: Place, rules: Iterable[str]) -> str:
        """The grammar of a turn whose thought is free, and is followed by the rule `answer`."""
        start, more = "answer", []
        if thoughts.closing and place is not Place.MID_ANSWER:
            more = self.up_to("thought", [thoughts.closing.strip()])
            start = {
                Place.START: f"({SPACE} {self.literal(thoughts.opening.strip())} thought {SPACE})? answer",
                Place.AFTER_THOUGHT: f"{SPACE} answer",
            }.get(place, f"thought {SPACE} answer")
        return "\n".join(["%llguidance {}", f"start: {start}", *more, *rules])

    def answer(self, thoughts: Thoughts, place: Place, rule: str) -> str:
        """`rule` after the marker of an answer, where the model has one."""
        if not thoughts.answer_openings or place is Place.MID_ANSWER:
            return rule
        return f"{SPACE} ({self.literal(thoughts.answer_openings[0])}){'' if thoughts.channels else '?'} {rule}"


def _ranges(tokens: Iterable[int]) -> str:
    runs = ([token for _, token in run] for _, run in groupby(enumerate(sorted(tokens)), lambda x: x[1] - x[0]))
    return ",".join(f"{run[0]}-{run[-1]}" for run in runs)
