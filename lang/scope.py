"""Names, the functions that capture them, and the frame in which code runs."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from lanec.base.errors import Call, Error, Span
from lanec.ir.graph import Tensor

from .emitter import Taken
from .limits import MAX_CALL_DEPTH
from .pace import Pace
from .syntax import Define, Name, Param
from .values import Routine, Value

UNBOUND = object()


class Declared(NamedTuple):
    """What a `tensor` statement binds. Reading the name gives the latest version."""

    tensor: Tensor
    span: Span
    shared_path: str | None = None  # if it was declared in an instance: its path without the instances' names


class Scope:
    """The names of a file or of one run of a function. It keeps what a `Capture` still sees, so that none is a copy."""

    __slots__ = ("_captures", "_outer", "_replaced", "names")

    def __init__(self, outer: Capture | None = None) -> None:
        self.names: dict[str, Value] = {}  # only `bind` changes these
        self._outer, self._captures = outer, 0
        self._replaced: dict[str, list[tuple[int, Value]]] = {}  # older values, each with the last capture to see it

    def bind(self, name: str, value: Value) -> None:
        if self._captures:
            older = self._replaced.setdefault(name, [])
            if not older or older[-1][0] < self._captures:
                older.append((self._captures, self.names.get(name, UNBOUND)))
        self.names[name] = value

    def capture(self) -> Capture:
        self._captures += 1
        return Capture(self, self._captures)

    def get(self, name: str) -> Value:
        value, outer = self.names.get(name, UNBOUND), self._outer
        while value is UNBOUND and outer:
            scope, number = outer
            older = scope._replaced.get(name)
            if older and older[-1][0] >= number:
                value = older[bisect_left(older, number, key=itemgetter(0))][1]
            else:
                value = scope.names.get(name, UNBOUND)
            outer = scope._outer
        return value

    def visible(self) -> Iterator[str]:
        yield from (name for name, value in self.names.items() if value is not UNBOUND)
        if self._outer:
            yield from (name for name in self._outer.scope.visible() if self.get(name) is not UNBOUND)


class Capture(NamedTuple):
    """A scope as it was at one time."""

    scope: Scope
    number: int


def capture_of(names: Mapping[str, Value]) -> Capture:
    scope = Scope()
    scope.names.update(names)
    return scope.capture()


@dataclass(eq=False)
class Function(Routine):
    """A `fn`, a `layer` or a `step`."""

    node: Define
    above: Capture  # the names bound above it
    in_prelude: bool


@dataclass(slots=True, eq=False)
class Frame:
    """A file's top level, or one run of a function."""

    scope: Scope
    function: Function | None = None
    caller: Frame | None = None
    calls: tuple[Call, ...] = ()
    path: str = ""
    weight_path: str = ""  # the same without the names of instances
    in_prelude: bool = False  # ops and errors here take the place of the program's call
    statement: str = ""  # what the running statement binds or writes
    loop: Pace | None = None  # the innermost that is running
    returned: tuple[Taken | None, Value] | None = None  # so far, inside run-time branches: in one, or in several

    def path_to(self, name: str) -> str:
        return _joined(self.path, name)

    def weight_path_to(self, name: str) -> str:
        return _joined(self.weight_path, name)

    def enter(self, function: Function, site: Span) -> Frame:
        """The frame for a call from this one."""
        calls = self.calls if function.in_prelude else (*self.calls, Call(function.name, site))
        # `apply(f, x)` may run inside another `apply`. The same function from the same place is recursion.
        outer: Frame | None = self
        while outer and not function.in_prelude:
            if outer.function is function and outer.calls[-1:] == calls[-1:]:
                raise recursion(function.name)
            outer = outer.caller
        if len(calls) > MAX_CALL_DEPTH:
            raise Error("calls nest too deeply here", f"the limit is {MAX_CALL_DEPTH} levels")
        scope, in_prelude = Scope(function.above), function.in_prelude
        return Frame(scope, function, self, calls, self.path, self.weight_path, in_prelude, self.statement)

    def row_count_name(self, param: Param) -> str | None:
        """The unbound name that leads a step parameter's shape, if one does."""
        first = param.dims[0] if param.dims else None
        return first.name if isinstance(first, Name) and self.scope.get(first.name) is UNBOUND else None


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def recursion(name: str) -> Error:
    return Error(f"`{name}` calls itself", "functions are inlined, so there is no recursion; use a `for` loop")
