"""A file as it stands while someone types: its lines, its braces, and as much of its tree as can be had."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from lanec.base.errors import Diagnostic, Error, Span
from lanec.lang.parser import parse
from lanec.lang.syntax import Node

Place = tuple[int, int]  # a line and a column in code points, both from 1, as in a `Span`
END: Place = (1 << 30, 0)
# A string that is never closed ends with its line.
UNSEEN = re.compile(r"""#.*|"(\{[^{}]*+\}|[^"])*+"?|'(\{[^{}]*+\}|[^'])*+'?""")
BINDING = re.compile(r"\s*\w+\s*(,\s*\w+\s*)*=(?!=)")
MOST_REPAIRS = 12
REPAIRED_CHARACTERS = 1 << 18  # parsed in all, so that a long file gets fewer repairs


class Parsed(NamedTuple):
    body: list[Node]
    lines: list[str]  # as repaired
    error: Diagnostic | None  # the first: later ones may only follow from it


def normalised(text: str) -> str:
    """Keeps every line and column. Only these three end a line, for the protocol as for the language."""
    return re.sub("^\ufeff", " ", text).replace("\r\n", "\n").replace("\r", "\n")


def start_of(span: Span) -> Place:
    return span.line, span.column


def code_of(line: str) -> str:
    """The line with spaces for its strings and its comment."""
    return UNSEEN.sub(lambda found: " " * len(found[0]), line)


def braces(lines: list[str]) -> list[tuple[Place, Place]]:
    """Where each block opens and closes, in the order of opening."""
    opened, blocks = list[Place](), dict[Place, Place]()
    for number, line in enumerate(lines, 1):
        for found in re.finditer("[{}]", code_of(line)):
            if found[0] == "{":
                opened.append((number, found.end()))
                blocks[opened[-1]] = END
            elif opened:
                blocks[opened.pop()] = (number, found.end())
    return list(blocks.items())


@lru_cache(maxsize=64)
def parsed_leniently(text: str, file: str) -> Parsed:
    """A line with an error gives way to ever simpler ones, so that the names around it are still known."""
    lines, first, simpler = text.split("\n"), None, dict[int, Iterator[str]]()
    for _ in range(1 + min(MOST_REPAIRS, REPAIRED_CHARACTERS // (len(text) + 1))):
        try:
            return Parsed(parse("\n".join(lines), file), lines, first)
        except Error as error:
            first = first or error.diagnostic
            assert error.diagnostic.origin
            at = error.diagnostic.origin.span.line - 1
            if error.diagnostic.message == "this `{` is never closed":
                lines.append("}")
            else:
                lines[at] = next(simpler.setdefault(at, _simpler(lines[at])), "")
    return Parsed([], lines, first)


def _simpler(line: str) -> Iterator[str]:
    code = code_of(line)
    depth = code.count("{") - code.count("}")
    if depth == 0 and 0 < (start := code.find("{") + 1) <= (end := code.rfind("}")):
        yield line[:start] + " " * (end - start) + line[end:]
    if depth == 0 and (binding := BINDING.match(code)):
        yield binding[0] + " 0"
    yield "if 0 {" * depth + "}" * -depth
