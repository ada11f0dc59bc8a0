"""A document's problems and values. An error is reported only if it holds for the config that the user means."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from lanec.base.errors import Diagnostic, Error, Span
from lanec.lanes.model.options import context_for
from lanec.lang.lifter import Lifted, lift
from lanec.lang.sources import PRELUDE, source_of
from lanec.lang.usage import idle_redefinitions

from .names import Index
from .observing import Observer
from .project import Project
from .text import Place

MOST_RELATED = 8


class Related(NamedTuple):
    path: Path
    span: Span
    message: str


class Problem(NamedTuple):
    span: Span  # in the document
    message: str
    is_error: bool = True  # else a warning
    related: tuple[Related, ...] = ()


@dataclass
class Analysis:
    lines: list[str]  # of the text that it is about
    problems: list[Problem] = field(default_factory=list)
    paths: set[Path] = field(default_factory=set)  # the programs on which it depends
    values: dict[Place, list[str]] | None = None  # none: there was no lift, so earlier values are the best there are
    config: Mapping[str, Any] = field(default_factory=dict)
    lacks_config: bool = False


class _Trial(NamedTuple):
    observer: Observer
    lifted: Lifted | None
    error: Diagnostic | None
    reads_config: bool


def analyse(project: Project, path: Path, cancelled: Event) -> Analysis:
    """A file with no step takes its values from a program that uses it."""
    analysis = Analysis(project.texts[path].split("\n"), paths={path})
    try:
        index = project.index(path)
    except Error as error:
        analysis.problems = [_problem(error.diagnostic, path, None)]
        return analysis
    program = index if index.has_step or path == PRELUDE else project.user_of(path) or index
    analysis.paths = {*index.files(), *program.files()}
    used = (x.problems[0] for x in index.files().values() if x is not index and x.problems)
    static = [_problem(x, path, index) for x in (*index.problems, *used)]
    try:
        config = project.config(program)
    except Error as error:
        unread = _problem(error.diagnostic, path, index)._replace(is_error=False)  # the program itself may be sound
        analysis.problems = [*static, unread] if program is index else static
        return analysis
    analysis.config = config or {}
    if any(x.parsed.error for x in program.files().values()):
        analysis.problems = static
        return analysis

    trial, found = _try(project, program, path, analysis.config, cancelled), []
    analysis.values, analysis.lacks_config = trial.observer.values(trial.lifted), trial.reads_config and config is None
    if trial.error and not analysis.lacks_config and _belongs_to(index, program, trial, trial.error):
        found.append(_problem(trial.error, path, program))
    if trial.lifted and program is index and index.has_step:
        static = [x._replace(is_error=False) for x in static]  # in code that this config never runs
        found += _idle(trial.lifted, source_of(path).shown)
    analysis.problems = found + [x for x in static if all(x.span[:3] != other.span[:3] for other in found)]
    return analysis


class _Noting(dict[str, Any]):
    was_read = False

    def get(self, key: str, default: Any = None) -> Any:
        self.was_read = True
        return super().get(key, default)


def _try(project: Project, program: Index, path: Path, entries: Mapping[str, Any], cancelled: Event) -> _Trial:
    config, observers = _Noting(entries), list[Observer]()

    def new_observer(*arguments: Any) -> Observer:
        observers[:] = [Observer(project.texts, source_of(path).shown, cancelled, *arguments)]
        return observers[0]

    try:
        lifted = lift(program.path, config, context_for(entries, None), new_observer)
    except Error as error:
        return _Trial(observers[0], None, error.diagnostic, config.was_read)
    return _Trial(observers[0], lifted, None, config.was_read)


def _belongs_to(index: Index, program: Index, trial: _Trial, error: Diagnostic) -> bool:
    if error.origin and "draft_config" in error.origin.span.text:  # it is `none` here, and not where it is used
        return False
    if program is not index:
        return bool(error.origin and error.origin.span.file == source_of(index.path).shown)
    # The program that uses a file of layers gives it defaults, and the calls that its `replace` meets.
    return index.has_step or not (trial.observer.in_step or trial.reads_config)


def _idle(lifted: Lifted, file: str) -> Iterator[Problem]:
    for definition in lifted.unused:
        for notice in idle_redefinitions([definition] * (definition.span.file == file)):
            yield Problem(definition.span, notice.removeprefix(f"{file}:{definition.span.line}: "), is_error=False)


def _problem(diagnostic: Diagnostic, path: Path, index: Index | None) -> Problem:
    """An error in another file is shown at this one's innermost call, or else at the `use` that leads to it."""
    shown, origin = source_of(path).shown, diagnostic.origin
    top = Span(shown, 1, 1, 0, "")
    layer = f"in layer `{origin.path}`" if origin and origin.path else ""
    message = "\n".join(filter(None, (diagnostic.message, diagnostic.label, layer, diagnostic.hint)))
    if origin is None or index is None:
        return Problem(top, message)
    paths = {source_of(each).shown: each for each in index.files()}
    trail = [
        (origin.span, diagnostic.message),
        *((x.site, f"`{x.function}` is called here") for x in origin.calls[::-1]),
    ]
    leads = (span for span, used in index.uses if paths.get(trail[-1][0].file) in used.files())
    span = next((span for span, _ in trail if span.file == shown), None) or next(leads, top)
    if span is not origin.span:
        message = f"{Path(origin.span.file).name}:{origin.span.line}: {message}"
    related = [Related(paths[x.file], x, text) for x, text in trail if x is not span and x.file in paths]
    return Problem(span, message, related=tuple(related[:MOST_RELATED]))
