"""Names, the functions that capture them, and the frame in which code runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from lanec.ir.errors import Call, Span
from lanec.ir.graph import Tensor

from .syntax import Define
from .values import Routine, Value

UNBOUND = object()


class Declared(NamedTuple):
    """What a `tensor` statement binds. Reading the name gives the latest version."""

    tensor: Tensor
    span: Span


@dataclass(slots=True)
class Scope:
    names: dict[str, Value]
    outer: Scope | None = None

    def get(self, name: str) -> Value:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            scope = scope.outer
        return UNBOUND

    def visible(self) -> Iterator[str]:
        scope: Scope | None = self
        while scope is not None:
            yield from scope.names
            scope = scope.outer

    def frozen(self) -> Scope:
        """The names as they are now. Outer scopes are frozen already."""
        return Scope(dict(self.names), self.outer)


@dataclass(eq=False)
class Function(Routine):
    """A `fn`, a `layer` or a `step`."""

    node: Define
    scope: Scope  # the names bound above it
    in_prelude: bool


@dataclass(slots=True, eq=False)
class Frame:
    """A file's top level, or one run of a function."""

    scope: Scope
    function: Function | None = None
    caller: Frame | None = None
    calls: tuple[Call, ...] = ()
    path: str = ""
    in_prelude: bool = False  # ops and errors here take the place of the program's call
    statement: str = ""  # what the running statement binds or writes

    def path_to(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path and name else self.path or name
