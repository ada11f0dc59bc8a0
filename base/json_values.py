"""Limits on users' JSON, so that code may copy, compare and print a value by recursion."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from .errors import Error

Json = dict[str, Any]
MAX_NESTING = 64
# These two grow with a text of over 4 MB.
MOST_CONTAINERS = 1 << 18  # lists and objects; each copy of one takes some hundred bytes
MOST_INDENTS = 1 << 23  # the depths of all values, summed: a chat template may write each on a line, indented


def check_nesting(value: object, what: str) -> None:
    for _ in _levels(value, what):
        pass


def too_deep(what: str) -> Error:
    return Error(f"{what} is nested too deeply", f"the limit is {MAX_NESTING} levels")


def parse_object(text: bytes | str, what: str) -> Json:
    """A client's JSON object: without `NaN`, and with a bound on the memory that its copies take."""
    try:
        value = json.loads(text, parse_constant=_not_json)
    except ValueError as fault:
        raise Error(f"{what} is not valid JSON: {fault}") from None
    except RecursionError:
        raise too_deep(what) from None
    containers = indents = 0
    for depth, level in enumerate(_levels(value, what), 1):
        containers, indents = containers + len(level), indents + depth * sum(map(len, level))
        if containers > max(MOST_CONTAINERS, len(text) // 16) or indents > max(MOST_INDENTS, 2 * len(text)):
            raise Error(f"{what} has too many nested values", "send fewer, or nest them less")
    if not isinstance(value, dict):
        raise Error(f"{what} must be a JSON object")
    return value


def _levels(value: object, what: str) -> Iterator[Collection[Any]]:
    """The lists and objects at each depth. Each counts once, since a Python value may contain itself."""
    level: Collection[Any] = [[value]]
    for depth in range(MAX_NESTING + 1):
        items = [item for outer in level for item in (outer.values() if isinstance(outer, Mapping) else outer)]
        nesting = {kind for kind in set(map(type, items)) if issubclass(kind, Mapping | list | tuple)}
        if not (level := {id(item): item for item in items if type(item) in nesting}.values()):
            return
        if depth == MAX_NESTING:
            raise too_deep(what)
        yield level


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"it holds {word}")
