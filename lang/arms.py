"""Runs `if` statements: one arm at compile time, or all that a run-time condition may choose."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from lanec.base.errors import Origin, Span
from lanec.ir.builder import NOWHERE
from lanec.ir.graph import Tensor

from . import syntax as s
from .branching import arms_of, either, merged_name, stored
from .emitter import Taken
from .expressions import Evaluator
from .scope import UNBOUND, Frame, Function
from .values import Value


class Returned(NamedTuple):
    value: Value
    span: Span


EVERY_ARM_RETURNED = Returned(None, NOWHERE.span)


class Brancher(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        self.bindings: dict[str, Tensor] = {}

    @abstractmethod
    def run(self, body: list[s.Node], frame: Frame) -> Returned | None:
        """Runs a block."""

    def named(self, name: str, value: Tensor, frame: Frame) -> Tensor:
        """Notes a value under its name, for `capture` and `edit`. Gives what the name then stands for."""
        self.bindings[frame.path_to(name)] = value
        return value

    def run_body(self, function: Function, frame: Frame) -> Returned | None:
        """After a `return` inside a run-time branch, the rest of a function is a branch too."""
        b, outer = self.emitter, self.emitter.taken
        returned = self.run(function.node.body, frame)
        if frame.returned is None:
            return returned
        if returned is not EVERY_ARM_RETURNED:
            self._return_from_branch(returned or Returned(None, function.node.span), frame)
        b.taken = outer
        return Returned(frame.returned[1], function.node.span)

    def _return_from_branch(self, returned: Returned, frame: Frame) -> None:
        taken = self.emitter.taken
        assert taken and frame.function
        if frame.returned is None:
            frame.returned = (taken, returned.value)
            return
        (only, earlier), what = frame.returned, f"the result of `{frame.function.name}`"
        arms = [(only or taken, stored(self.emitter, earlier) if only is None else earlier), (taken, returned.value)]
        frame.returned = (None, self.one_of(arms, what, returned.span, frame, UNBOUND if only else arms[0][1]))

    def _branch(self, node: s.Branch, frame: Frame) -> Returned | None:
        for at, (condition, body) in enumerate(node.arms):
            holds = self.condition(condition, frame)
            if isinstance(holds, Tensor):
                return self._branch_at_run_time(node, at, holds, frame)
            if holds:
                return self.run(body, frame)
        return self.run(node.otherwise, frame)

    def _arms(self, node: s.Branch, first: int, holds: bool | Tensor, frame: Frame) -> Iterator[list[s.Node]]:
        """The blocks that some call may take, from arm `first` on. Each is given while its branch is running."""
        b = self.emitter
        for at, (condition, body) in enumerate(node.arms[first:]):
            holds = self.condition(condition, frame) if at else holds
            if isinstance(holds, Tensor):
                b.taken, rest = arms_of(b, holds)
                yield body
                b.taken = rest
            elif holds:
                yield body
                return
        yield node.otherwise

    def _branch_at_run_time(self, node: s.Branch, first: int, holds: Tensor, frame: Frame) -> Returned | None:
        """Runs every arm from the same names, and merges what they bind."""
        b, scope, outer, loop, returns = self.emitter, frame.scope, self.emitter.taken, frame.loop, frame.returned
        before, mark, declared = dict(scope.names), self.storage.mark(), dict[str, Origin]()
        ends: list[tuple[Taken, dict[str, Value]]] = []  # for each arm that does not return, what it has bound
        for body in self._arms(node, first, holds, frame):
            returned = self.run(body, frame)
            b.spend(len(scope.names) // 4)
            bound = {name: value for name, value in scope.names.items() if value is not before.get(name, UNBOUND)}
            assert b.taken
            if not returned:
                ends.append((b.taken, bound))
            elif returned is not EVERY_ARM_RETURNED:
                self._return_from_branch(returned, frame)
            for name in bound:
                scope.bind(name, before.get(name, UNBOUND))
            declared |= self.storage.set_aside(mark)
            frame.loop = loop
        self.storage.restore(declared)
        b.taken = outer
        if not ends:
            return EVERY_ARM_RETURNED
        self.place(node.span, frame)
        if frame.returned is not returns:
            b.taken = either(b, [taken for taken, _ in ends])
        for name in dict.fromkeys(name for _, bound in ends for name in bound):
            frame.statement, old = name, scope.get(name)
            self.place(node.span, frame)
            value = merged_name(b, [(taken, bound.get(name, old)) for taken, bound in ends], old, node.span)
            scope.bind(name, self.named(name, value, frame) if type(value) is Tensor else value)
        return None
