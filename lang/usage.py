"""Finds the definitions in a user's files that nothing uses."""

from __future__ import annotations

from typing import NamedTuple

from lanec.base.errors import Span

from .values import Value

READ_BY_THE_HOST = ("speech_scheme", "image_scheme")


class Definition(NamedTuple):
    name: str
    span: Span
    hides: str = ""  # "fn", "layer" or "value", if it takes the name of a built-in or of something from a used file


class Usage:
    """A definition is used once its name is read and has its value."""

    def __init__(self) -> None:
        self._unused: dict[Span, Definition] = {}
        self._used: set[Span] = set()
        self._waiting: dict[
            tuple[str, int], tuple[Value, list[Span]]
        ] = {}  # the value is kept, so its id stays its own

    def define(self, definition: Definition, value: Value) -> None:
        name, span, _ = definition
        if span not in self._used and not name.startswith("_") and name not in READ_BY_THE_HOST:
            self._unused.setdefault(span, definition)
            self._waiting.setdefault((name, id(value)), (value, []))[1].append(span)

    def use(self, name: str, value: Value) -> None:
        if waiting := self._waiting.pop((name, id(value)), None):
            self._used.update(waiting[1])

    def unused(self) -> list[Definition]:
        return [definition for span, definition in self._unused.items() if span not in self._used]


def idle_redefinitions(unused: list[Definition]) -> list[str]:
    """A notice for each definition that looks meant to change the code above it."""
    notices = []
    for name, span, hides in unused:
        if hides:
            cure = "set its key in the config" if hides == "value" else f"write `replace {hides} {name}(…)`"
            text = (
                f"nothing uses this `{name}`, since the code above keeps the earlier one; to change that code, {cure}"
            )
            notices.append(f"{span.file}:{span.line}: {text}")
    return notices
