"""A program's files: each is run once, and `use` brings its names into another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from lanec.base.errors import Error

from . import syntax as s
from .limits import MAX_USE_DEPTH
from .parser import parse
from .scope import Function, Scope
from .sources import Files, Source

parsed = lru_cache(maxsize=16)(parse)


class Module(NamedTuple):
    source: Source
    scope: Scope
    steps: dict[str, Function]

    def take_in(self, used: Module) -> None:
        for name, value in used.scope.names.items():
            self.scope.bind(name, value)
        self.steps.update(used.steps)


class Modules:
    def __init__(self) -> None:
        self.files = Files()
        self.loaded: dict[Path, Module] = {}
        self._running: list[Module] = []  # each uses the next

    @property
    def current(self) -> Module:
        return self._running[-1]

    @contextmanager
    def running(self, module: Module) -> Iterator[None]:
        self._running.append(module)
        yield
        self.loaded[module.source.path] = self._running.pop()

    def find_used(self, name: str) -> Source:
        """The file that `use name` means in the current one."""
        source = self.files.find_used(name, self.current.source)
        if any(module.source.path == source.path for module in self._running):
            circle = " uses ".join(f"`{module.source.shown}`" for module in self._running)
            raise Error(f"{circle} uses `{source.shown}`, in a circle", "move what they share into another file")
        if len(self._running) > MAX_USE_DEPTH:
            raise Error("`use` nests too deeply here", f"the limit is {MAX_USE_DEPTH} files")
        return source


def top_level_names(body: list[s.Node]) -> list[s.Name | s.Define | s.Declare]:
    bound = [target for node in body if isinstance(node, s.Bind) for target in node.targets]
    return [*bound, *(node for node in body if isinstance(node, s.Define | s.Declare))]
