"""What the printers of C-like languages share."""

from __future__ import annotations

from collections.abc import Sequence

LONGEST_WINDOW = 2**40
FOLDS = {"sum": "add", "cumsum": "add", "max": "maximum", "min": "minimum"}
STARTS = {"max f32": "-INFINITY", "min f32": "INFINITY", "max i32": "INT32_MIN", "min i32": "INT32_MAX"}

Lines = list[str]


def indented(lines: Sequence[str]) -> Lines:
    return [f"    {line}" for line in lines]


def scoped(head: str, lines: Sequence[str]) -> Lines:
    return [f"{head} {{".lstrip(), *indented(lines), "}"]
