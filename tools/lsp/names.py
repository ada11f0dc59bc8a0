"""Which definition each name in a file means. It follows from the text alone, so it needs no config."""

from __future__ import annotations

from bisect import bisect_left
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lanec.base.errors import Diagnostic, Error, Origin, Span, suggest
from lanec.lang import syntax as s
from lanec.lang.initial import distributions
from lanec.lang.values import Routine

from .text import END, Parsed, Place, braces, start_of

MOST_PROBLEMS = 50


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    kind: str  # "fn", "layer", "step", "tensor", "parameter" or "value"
    path: Path | None = None  # this and `span` are none for what is written in Python
    span: Span | None = None
    routine: Routine | None = None  # none also where a branch or a loop may leave the name another value


@dataclass
class Index:
    path: Path
    parsed: Parsed
    references: list[tuple[Span, Definition]] = field(default_factory=list)  # a definition refers to itself
    extents: list[tuple[Place, Place, Definition]] = field(default_factory=list)  # from where to where each is seen
    exported: dict[str, Definition] = field(default_factory=dict)
    uses: list[tuple[Span, Index]] = field(default_factory=list)
    problems: list[Diagnostic] = field(default_factory=list)
    has_step: bool = False
    complete: bool = True  # whether all of its names are known: not after a syntax error, or a `use` that failed

    def reference_at(self, place: Place) -> tuple[Span, Definition] | None:
        return next(((span, x) for span, x in self.references if covers(span, place)), None)

    def visible(self, place: Place) -> dict[str, Definition]:
        return {x.name: x for start, end, x in self.extents if start <= place <= end}

    def files(self) -> dict[Path, Index]:
        """This file, and all that it uses at any depth."""
        found, pending = {}, [self]
        while pending:
            if (index := pending.pop()).path not in found:
                found[index.path] = index
                pending += (used for _, used in index.uses)
        return found


def covers(span: Span, place: Place) -> bool:
    return span.line == place[0] and span.column <= place[1] <= span.column + span.width


def index_of(path: Path, parsed: Parsed, built_in: Mapping[str, Definition], use: Callable[[str], Index]) -> Index:
    """`use` gives the index of a used file."""
    index = Index(path, parsed, extents=[((0, 0), END, x) for x in built_in.values()], complete=not parsed.error)
    resolver = _Resolver(index, ChainMap(index.exported, dict(built_in)), use)
    resolver.walk(parsed.body)
    if parsed.error:
        index.problems = [parsed.error]
    return index


class _Resolver:
    def __init__(self, index: Index, scope: ChainMap[str, Definition], use: Callable[[str], Index]) -> None:
        self.index, self.scope, self.use = index, scope, use
        self.blocks = braces(index.parsed.lines)
        self.end = END  # of the function that is being walked
        self.conditional = False  # whether the code may be skipped or repeated
        self.later = ChainMap[str, Definition]()  # bound further down the loops around it, so by an earlier iteration
        self.replaces = any(isinstance(node, s.Replace) for node in _inside(index.parsed.body))

    def walk(self, node: Any) -> None:
        match node:
            case s.Name():
                self._read(node)
            case s.Postfix(base=s.Name() as base, trailers=[s.Arguments() as arguments, *_]):
                self._check_call(self._read(base), arguments)
                self.walk(node.trailers)
            case s.Use():
                self._use(node)
            case s.Bind():
                self.walk(node.value)
                for target in node.targets:
                    self._bind(self._value(target))
            case s.Declare():
                self.walk([node.dims, node.source, node.initial])
                self._walk_init(node.init)
                self._bind(Definition(node.name, "tensor", self.index.path, node.span))
            case s.Loop():
                self.walk(node.over)
                for target in node.targets:
                    self._bind(self._value(target))
                self.later = self.later.new_child({x.name: self._value(x) for x in _bound_in(node.body)})
                self._walk_conditional(node.body)
                self.later = self.later.parents
            case s.Branch():
                self._walk_conditional([node.arms, node.otherwise])
            case s.Define():
                self._define(node)
            case s.Replace():
                self.walk([s.Name(node.span, node.function.name), node.within])
                self._walk_function(node.function)
            case s.Node():
                self.walk([*vars(node).values()])
            case list() | tuple() if not isinstance(node, Span):
                for item in node:
                    self.walk(item)

    def _problem(self, span: Span, error: Error) -> None:
        self.index.problems.append(error.at(Origin(span)).diagnostic)

    def _value(self, node: s.Name) -> Definition:
        return Definition(node.name, "value", self.index.path, node.span)

    def _read(self, node: s.Name) -> Definition | None:
        if found := self.scope.get(node.name) or self.later.get(node.name):
            self.index.references.append((_own_span(node.span, node.name), found))
        elif self.index.complete and len(self.index.problems) < MOST_PROBLEMS:
            hint = suggest(node.name, [*self.scope, "true", "false", "none"], "bind it above, or `use` its file")
            self._problem(node.span, Error(f"`{node.name}` is not defined", hint))
        return found

    def _check_call(self, callee: Definition | None, node: s.Arguments) -> None:
        if not (callee and callee.routine and self.index.complete) or callee.name in self.later:
            return
        check = callee.routine.by_name if self.replaces else callee.routine.match  # a replacement may leave some out
        try:
            check(
                node.positional[:1] if callee.name == "einsum" else node.positional, {x.name: x for x in node.keywords}
            )
        except Error as error:
            self._problem(node.span, error)

    def _bind(self, definition: Definition, start: Place | None = None) -> None:
        if definition.path == self.index.path and definition.span:
            self.index.references.append((definition.span, definition))
            start = start or start_of(definition.span)
        if self.conditional and definition.name in self.scope:
            definition = replace(definition, routine=None)
        self.scope[definition.name] = definition
        self.index.extents.append((start or END, self.end, definition))

    def _walk_conditional(self, nodes: object) -> None:
        outer, self.conditional = self.conditional, True
        self.walk(nodes)
        self.conditional = outer

    def _walk_init(self, node: s.Node | None) -> None:
        if node:
            own = {x.name: Definition(x.name, "fn", routine=x) for x in distributions(())}
            self.index.extents += (
                ((node.span.line, node.span.column), (node.span.line + 1, 0), x) for x in own.values()
            )
            self.scope = self.scope.new_child(own)
            self.walk(node)
            self.scope = self.scope.parents

    def _use(self, node: s.Use) -> None:
        self.walk(node.file)
        match node.file:
            case s.Text(parts=[str(name)]):
                try:
                    used = self.use(name)
                except Error as error:
                    self._problem(node.span, error)
                    self.index.complete = False
                    return
                self.index.uses.append((node.span, used))
                self.index.has_step |= used.has_step
                self.index.complete &= used.complete
                for definition in used.exported.values():
                    self._bind(definition, start_of(node.span))
            case _:  # only a lift can tell which file it is
                self.index.complete = False

    def _define(self, node: s.Define) -> None:
        end = self._walk_function(node)
        optional = frozenset(param.name for param in node.params if param.default)
        routine = Routine(node.name, tuple(param.name for param in node.params), optional)
        definition, hidden = (
            Definition(node.name, node.kind, self.index.path, node.span, routine),
            self.scope.get(node.name),
        )
        self.index.has_step |= node.kind == "step"
        if node.kind == "step" and hidden and hidden.kind != "step":  # the name stays the other value's
            self.index.references.append((node.span, definition))
        else:
            self._bind(definition, end)

    def _walk_function(self, node: s.Define) -> Place:
        """Gives the place of its closing brace."""
        outer, at = (self.scope, self.end, self.conditional), bisect_left(self.blocks, (start_of(node.span),))
        end = self.blocks[at][1] if at < len(self.blocks) else END
        self.scope, self.end, self.conditional = self.scope.new_child(), end, False
        for param in node.params:
            match param.dims:
                case [s.Name() as count, *_] if count.name not in self.scope:
                    self._bind(self._value(count))
            self.walk([param.dims, param.default])
            self._bind(Definition(param.name, "parameter", self.index.path, param.span))
        self.walk(node.body)
        self.scope, self.end, self.conditional = outer
        return end


def _own_span(span: Span, name: str) -> Span:
    """The span of `(x)` takes in the brackets."""
    start = span.text.find(name, span.column - 1)
    return span._replace(column=start + 1, width=len(name)) if start >= 0 else span


def _inside(body: list[s.Node]) -> Iterator[s.Node]:
    """These statements and those of their blocks, but not of their functions."""
    for node in body:
        yield node
        if isinstance(node, s.Branch):
            for block in (*(arm for _, arm in node.arms), node.otherwise):
                yield from _inside(block)
        elif isinstance(node, s.Loop | s.Instance):
            yield from _inside(node.body)


def _bound_in(body: list[s.Node]) -> Iterator[s.Name]:
    for node in _inside(body):
        if isinstance(node, s.Bind | s.Loop):
            yield from node.targets
        elif isinstance(node, s.Declare | s.Define):
            yield s.Name(node.span, node.name)
