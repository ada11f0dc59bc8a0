"""The one diagnostic record, and the error that carries it."""

from __future__ import annotations

import difflib
import heapq
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

SHOWN_CALLS = 8
SHOWN_COLUMNS = 160
MOST_COMPARED = 200  # names, for a suggestion: difflib is slow, so their pairs of letters choose them
# A message may quote a user's text. Control characters would act on a terminal, and a lone surrogate has no UTF-8.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Span(NamedTuple):
    """A range of one source line. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    width: int
    text: str  # the whole line

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Call(NamedTuple):
    """One frame of the call path: `function` was called at `site`."""

    function: str
    site: Span


class Origin(NamedTuple):
    """Where an op came from."""

    span: Span
    calls: tuple[Call, ...] = ()  # outermost first
    path: str = ""  # the enclosing layers' names, joined by dots
    name: str = ""  # what its statement binds or writes
    branch: int = 0  # the number of the run-time branch that it stands in
    layer: str = ""  # `path` without the names of instances

    def __str__(self) -> str:
        return f"{self.span.file}:{self.span.line}"


@dataclass(frozen=True)
class Diagnostic:
    """The cause, the place and the way out."""

    message: str
    hint: str = ""
    origin: Origin | None = None
    label: str = ""  # printed beside the carets

    def __str__(self) -> str:
        lines = [self.message]
        margin = "  "
        if self.origin is not None:
            span = self.origin.span
            margin = " " * max(2, len(str(span.line)))
            skipped = max(0, span.column - SHOWN_COLUMNS // 2) if len(span.text) > SHOWN_COLUMNS else 0
            text = "".join(c if c.isprintable() else " " for c in span.text[skipped : skipped + SHOWN_COLUMNS])
            indent = span.column - 1 - skipped
            carets = "^" * max(1, min(span.width, len(text) - indent))
            lines += [
                f"{margin}┌─ {span}",
                f"{span.line:>{len(margin)}}│ {text}".rstrip(),
                f"{margin}│ {' ' * indent}{carets} {self.label}".rstrip(),
            ]
            calls = self.origin.calls[::-1]
            lines += [f"{margin}├─ in `{call.function}`, called at {call.site}" for call in calls[:SHOWN_CALLS]]
            if len(calls) > SHOWN_CALLS:
                lines.append(f"{margin}├─ and {len(calls) - SHOWN_CALLS} more calls")
            if self.origin.path:
                lines.append(f"{margin}├─ in layer `{self.origin.path}`")
        if self.hint:
            lines.append(f"{margin}= {self.hint}")
        return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], "\n".join(lines))


class Error(Exception):
    """The base of every error that a user can cause."""

    def __init__(self, message: str, hint: str = "", origin: Origin | None = None, label: str = "") -> None:
        super().__init__(message)
        self.diagnostic = Diagnostic(message, hint, origin, label)

    def __str__(self) -> str:
        return str(self.diagnostic)

    def at(self, origin: Origin | None) -> Error:
        """Gives the error a place, unless it has one."""
        if self.diagnostic.origin is None:
            self.diagnostic = replace(self.diagnostic, origin=origin)
        return self


class FieldError(Error):
    """A fault in one field of a request. `field` is its path, such as `tools[0].type`."""

    def __init__(self, field: str, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.field = field

    @staticmethod
    def unusable(field: str, cause: str, hint: str = "") -> FieldError:
        return FieldError(field, f"`{field}` cannot be used: {cause}", hint)


class UnknownField(FieldError):
    def __init__(self, field: str, hint: str) -> None:
        super().__init__(field, f"`{field}` is not supported", hint)


class CacheOverflow(Error):
    """A value is outside the range of the KV cache. A lane whose `cache` was not chosen then moves to f32."""

    MESSAGE = "a value is too large for the KV cache's format"
    HINT = "use `f32` as `cache`, or leave `cache` out"


class Notice(UserWarning):
    """Something that works, but not as asked or not at full speed."""


def suggest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A hint that offers the known name nearest to a misspelt one."""
    name = name[:200]
    pairs = _pairs(name)
    likely = heapq.nsmallest(MOST_COMPARED, known, key=lambda other: len(_pairs(other) ^ pairs))
    nearest = difflib.get_close_matches(name, likely, n=1, cutoff=0.6)
    return f"did you mean `{nearest[0]}`?" if nearest else otherwise


def _pairs(name: str) -> set[tuple[str, str]]:
    return set(pairwise(f" {name} "))
