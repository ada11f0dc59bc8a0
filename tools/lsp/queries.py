"""What the editor asks about a place: hover, definition and completion."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from textwrap import dedent, shorten
from typing import Any, NamedTuple

from lanec.base.errors import Span
from lanec.lang.sources import BUNDLED

from ..keywords import keywords
from .analysis import Analysis
from .names import Definition, Index, covers
from .project import Project, files_in, keys_read
from .text import UNSEEN, Place, code_of, start_of

NO_CONFIG = "Its value needs a config: put a `config.json` beside this file, or add a line `# config: PATH`."
KEYS = r"\b(\w+)((?:\.\w+|\[[\"'][^\"']*[\"']\])*)"  # a name, and the keys that follow it
MOST_HEADER_LINES = 8
LOOKED_BACK = 400  # characters before the cursor


class Completion(NamedTuple):
    label: str
    kind: str  # of a `Definition`, or "keyword", "key", "file" or "folder"
    detail: str = ""


def definition(project: Project, path: Path, place: Place) -> tuple[Path, Span] | None:
    index = project.index(path)
    if found := index.reference_at(place):
        target = found[1]
        return (target.path, target.span) if target.path and target.span else None
    return next(((used.path, Span("", 1, 1, 0, "")) for span, used in index.uses if covers(span, place)), None)


def hover(project: Project, path: Path, place: Place, analysis: Analysis) -> str | None:
    """As Markdown."""
    lines = project.texts[path].split("\n")
    if (found := project.index(path).reference_at(place)) is None:
        return _key_hover(lines, place, analysis)
    span, target = found
    if target.kind in ("fn", "layer", "step"):
        return _function_hover(project, target)
    values = _values_at(analysis, lines, span)
    if values:
        return _code([value if value == "…" else f"{target.name}: {value}" for value in values])
    written = _code([target.span.text.strip() if target.span else target.name])
    return f"{written}\n\n{NO_CONFIG}" if analysis.lacks_config else written


def _code(lines: list[str]) -> str:
    """The fence is longer than any that the text has."""
    text = "\n".join(lines)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}step\n{text}\n{fence}"


def _function_hover(project: Project, target: Definition) -> str:
    if not (target.path and target.span):
        assert target.routine
        return _code([f"fn {target.routine.signature}  # built in"])
    lines, at = project.index(target.path).parsed.lines, target.span.line - 1
    comment = [*takewhile(lambda line: line.lstrip().startswith("#"), lines[:at][::-1])][::-1]
    header = []
    for line in lines[at : at + MOST_HEADER_LINES]:
        header.append(line[: len(code_of(line).partition("{")[0])].rstrip())
        if "{" in code_of(line):
            break
    return _code(dedent("\n".join(comment + header)).split("\n"))


def _values_at(analysis: Analysis, lines: list[str], span: Span) -> list[str]:
    """The analysis may be of an earlier text. It still serves the lines above and below what has changed since."""
    old, (line, column) = analysis.lines, start_of(span)
    if old[:line] != lines[:line]:
        below = len(lines) - line + 1
        if old[-below:] != lines[-below:]:
            return []
        line += len(old) - len(lines)
    while column > 1 and (line, column) not in (analysis.values or {}) and span.text[column - 2] in "( ":
        column -= 1  # the span of `(x)` starts at the bracket
    return (analysis.values or {}).get((line, column), [])


def _key_hover(lines: list[str], place: Place, analysis: Analysis) -> str | None:
    line = lines[place[0] - 1]
    end = place[1] - 1 + len(re.split(r"\W", line[place[1] - 1 :], maxsplit=1)[0])
    keys = _keys_before(lines, (place[0], end + 1), "")
    if not keys or (entry := _entry(analysis.config, keys)) is None:
        return None
    return _code([f"config.{'.'.join(keys)}: {_shown(entry)}"])


def _keys_before(lines: list[str], place: Place, ending: str) -> list[str] | None:
    """The keys of the part of the config that stands before `ending` and the cursor, under any name."""
    before = lines[place[0] - 1][: place[1] - 1][-LOOKED_BACK:]
    if not (found := re.search(f"{KEYS}{ending}$", before)):
        return None
    root = found[1]
    if root != "config":
        bound = (re.match(rf"\s*{root} *= *(config[.\w]*)", line) for line in lines[: place[0]][::-1])
        root = next((each[1] for each in bound if each), "")
    return [*root.split(".")[1:], *re.findall(r"[^.\[\]\"']+", found[2])] if root else None


def _entry(config: Any, keys: list[str]) -> Any:
    for key in keys:
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def _shown(entry: Any) -> str:
    return shorten(json.dumps(entry, default=str, ensure_ascii=False), 200, placeholder=" …")


def completions(project: Project, path: Path, place: Place, analysis: Analysis) -> tuple[Span, list[Completion]]:
    """The text before the cursor that they replace, and the candidates."""
    lines = project.texts[path].split("\n")
    before = lines[place[0] - 1][: place[1] - 1]
    word = len(re.split(r"\W", before[::-1], maxsplit=1)[0])

    def last(count: int) -> Span:
        return Span("", place[0], place[1] - count, count, before)

    if used := re.fullmatch(r"""\s*use\s*["']([^"']*/)?([^"'/]*)""", before):
        return last(len(used[2])), [*_paths(path, used[1] or "")]
    unclosed = next((x[0] for x in UNSEEN.finditer(before + " ") if x.end() > len(before)), "")  # a string or a comment
    if unclosed.startswith("#"):
        return last(0), []
    index = project.index(path)
    if (keys := _keys_before(lines, place, r"(?:\.|\[[\"'])\w*")) is not None:
        found = [*_keys(index, keys, analysis)]
    elif unclosed and unclosed.count("{") <= unclosed.count("}"):
        found = []
    elif before[: len(before) - word].endswith("."):
        found = [] if re.search(r"\b\d+\.\w*$", before[-LOOKED_BACK:]) else [Completion("shape", "key")]
    else:
        names = index.visible(place).values()
        found = [Completion(x.name, x.kind, x.routine.signature if x.routine else "") for x in names]
        found += (Completion(each, "keyword") for each in keywords().all)
    return last(word), found


def _paths(user: Path, folder: str) -> Iterator[Completion]:
    beside = [name for name in files_in(user.parent / folder) if user.parent / folder / name != user]
    for name in dict.fromkeys(sorted(beside) + sorted(files_in(BUNDLED)) * (not folder)):
        if name.endswith(".step") or (name.endswith("/") and name in beside and not name.startswith(".")):
            yield Completion(name, "folder" if name.endswith("/") else "file", "" if name in beside else "bundled")


def _keys(index: Index, keys: list[str], analysis: Analysis) -> Iterator[Completion]:
    """Those of the config, and those that the program's files read."""
    part = _entry(analysis.config, keys)
    known = {key: _shown(value) for key, value in part.items()} if isinstance(part, Mapping) else {}
    return (Completion(key, "key", known.get(key, "")) for key in dict.fromkeys([*known, *keys_read(index, keys)]))
