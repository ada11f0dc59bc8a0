"""Splits a turn, as it comes, into reasoning and the rest."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..vocabulary import any_of
from .markers import Place, Thoughts


class Reasoning(NamedTuple):
    """More of the model's thought."""

    text: str


class Stops:
    """Finds markers in text that comes in pieces."""

    def __init__(self, markers: Iterable[str]) -> None:
        markers = list(filter(None, markers))
        self.whole = re.compile(any_of(markers))
        self.begun = re.compile(any_of(text[:end] for text in markers for end in range(1, len(text))) + r"\Z")

    def split(self, text: str, last: bool) -> tuple[str, str, str]:
        """What is certainly before a marker, the marker if it is whole, and the rest."""
        if found := self.whole.search(text):
            return text[: found.start()], found[0], text[found.end() :]
        start = None if last else self.begun.search(text)
        return (text[: start.start()], "", start[0]) if start else (text, "", "")


class ThoughtReader:
    """A thought counts only where a message begins. It is given without its markers or the whitespace inside them."""

    def __init__(self, thoughts: Thoughts, place: Place) -> None:
        self._opening, self._answer_openings = thoughts.opening.strip(), thoughts.answer_openings
        closing = thoughts.closing.strip()
        self._starts = Stops([self._opening, closing, *thoughts.answer_openings])
        self._closing = Stops([closing])
        self._answer_ends = Stops([closing] * thoughts.channels)
        states = {Place.THOUGHT: self._thought, Place.MID_THOUGHT: self._thought, Place.MID_ANSWER: self._answer}
        self._state: Callable[[bool], bool] = states.get(place, self._start)  # each returns whether to go on
        self._trim = place in (Place.THOUGHT, Place.AFTER_THOUGHT)  # whether whitespace that comes now is dropped
        self._held = ""
        self._spaces: list[str] = []  # held until what follows them is known
        self._parts: list[Reasoning | str | None] = []

    def read(self, text: str, last: bool) -> list[Reasoning | str | None]:
        """None stands where a message begins with no marker of a thought or an answer."""
        self._held += text
        while self._state(last):
            pass
        parts, self._parts = self._parts, []
        return parts

    def _start(self, last: bool) -> bool:
        words = self._held.lstrip()
        self._spaces.append("" if self._trim else self._held.removesuffix(words))
        self._held = words
        if not last and (not words or self._starts.begun.match(words)):
            return False
        if found := self._starts.whole.match(words):
            self._held, self._spaces, self._trim = words[found.end() :], [], True
            if found[0] == self._opening:
                self._state = self._thought
            elif found[0] in self._answer_openings:
                self._state = self._answer
        else:
            self._held, self._spaces, self._state = "".join(self._spaces) + words, [], self._answer
            self._parts.append(None)
        return True

    def _thought(self, last: bool) -> bool:
        text, closed = self._up_to(self._closing, last)
        if words := text.rstrip():
            self._parts.append(Reasoning("".join(self._spaces) + words))
            self._spaces = []
        self._spaces = [] if closed else self._spaces
        self._spaces.append("" if closed else text[len(words) :])
        return closed

    def _answer(self, last: bool) -> bool:
        text, closed = self._up_to(self._answer_ends, last)
        if text:
            self._parts.append(text)
        return closed

    def _up_to(self, stops: Stops, last: bool) -> tuple[str, bool]:
        text, marker, self._held = stops.split(self._held, last)
        text = text.lstrip() if self._trim else text
        self._trim = bool(marker) or (self._trim and not text)
        if marker:
            self._state = self._start
        return text, bool(marker)
