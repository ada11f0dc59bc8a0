"""Rewrites `decode` for training: recurrent state of a known form becomes ops on all rows at once."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from lanec.base.errors import Error

from ..builder import Builder
from ..graph import Op, StepGraph, Tensor
from ..ops import Copy, Write
from ..passes.rewrite import builder_after
from .ops import Derived, OverTime, Recurrence
from .scans import derive_scan
from .shifts import derive_shift
from .terms import Unfit

ENTANGLED = "it depends on other state that depends on it"


class Recurrences:
    """Each of `states` is in `derived`, or has a reason in `loops`. The `started` ones may not begin as zeros."""

    def __init__(self, graph: StepGraph, states: Collection[Tensor], started: Collection[Tensor]) -> None:
        self.derived: dict[Tensor, Derived] = {}
        self.loops: dict[Tensor, str] = {}
        self._graph, self._builder = graph, builder_after(graph)
        self._initial: dict[Tensor, Tensor] = {}  # the state for which each stand-in stands
        self._owners: dict[Tensor, Tensor] = {}  # the state for which each new value was made
        place = {op: at for at, op in enumerate(graph.ops)}
        writes: dict[Tensor, list[Write]] = {x: [] for x in states}
        for op in graph.ops:
            if isinstance(op, Write) and op.output.storage in writes:
                writes[op.output.storage].append(op)
        replaced: set[Tensor] = set()
        for x in sorted(states, key=lambda x: place[writes[x][-1]]):
            initial = Tensor(x.name, x.shape, x.dtype, "activation") if x in started else None
            self._initial |= {initial: x} if initial else {}
            self._builder.origin, first = writes[x][-1].origin, len(self._builder.ops)
            try:
                recurrence = Recurrence(graph, x, writes[x], graph.ops[place[graph.users[x][0]] :], initial)
                self.derived[x] = _derive(recurrence, self._builder, replaced)
            except Unfit as unfit:
                self.loops[x] = str(unfit)
                continue
            replaced.update(self.derived[x].values)
            self._owners |= {op.output: x for op in self._builder.ops[first:]}

    def rewritten(self) -> StepGraph:
        """The step without its writes to the derived states. Those that turn out to need them are given up."""
        while True:
            try:
                return self._rebuilt({x: y for each in self.derived.values() for x, y in each.values.items()})
            except _Needed as needed:
                self.give_up(needed.states)

    def owner(self, op: OverTime) -> Tensor:
        """The state that an op of the rewritten step stands for."""
        return next(x for made, x in self._owners.items() if made.name == op.output.name)

    def give_up(self, states: Collection[Tensor]) -> None:
        assert states
        for x in states:
            del self.derived[x]
            self.loops[x] = ENTANGLED

    def _rebuilt(self, values: Mapping[Tensor, Tensor]) -> StepGraph:
        """The ops keep their order, except that a read now waits for all that the state's update takes."""
        graph, builder = self._graph, builder_after(replace(self._graph, ops=(*self._graph.ops, *self._builder.ops)))
        effects = [op.output for op in graph.ops if op.output.storage not in self.derived and _has_effect(op)]
        order = list(self._sorted([*effects, *graph.outputs], values))
        live, new = set(order), dict(self._initial)
        for x in self._sorted([*(op.output for op in graph.ops if op.output in live), *graph.outputs], values):
            if x in values:
                new[x] = new[values[x]]
            elif x.op:
                builder.origin, inputs = x.op.origin, tuple(new[y] for y in x.op.inputs)
                if isinstance(x.op, OverTime):  # the loop of another state would take in all that reads that state
                    inputs = tuple(y if y.role == "constant" else builder.add(Copy(y)) for y in inputs)
                new[x] = builder.keep(x.op, inputs)
            else:
                new.setdefault(x, x)
        bindings = {name: new[x] for name, x in graph.bindings.items() if x in new}
        return replace(graph, ops=tuple(builder.ops), outputs=tuple(new[x] for x in graph.outputs), bindings=bindings)

    def _sorted(self, roots: list[Tensor], values: Mapping[Tensor, Tensor]) -> Iterator[Tensor]:
        """Each root, after all that it is computed from."""
        done: set[Tensor] = set()
        path: dict[Tensor | None, Iterator[Tensor]] = {None: iter(roots)}
        while path:
            last = next(reversed(path))
            x = next(path[last], None)
            if x is None:
                del path[last]
                if last:
                    done.add(last)
                    yield last
            elif x in path:
                cycle = list(path)[list(path).index(x) :]
                raise _Needed({self._owners[y] for y in cycle if y in self._owners})
            elif x.storage in self.derived and x not in values:
                raise _Needed({x.storage})
            elif x not in done:
                path[x] = iter((values[x],) if x in values else x.op.inputs if x.op else ())


class _Needed(Exception):
    def __init__(self, states: set[Tensor]) -> None:
        self.states = states


def _derive(recurrence: Recurrence, builder: Builder, replaced: Collection[Tensor]) -> Derived:
    try:
        try:
            return derive_shift(recurrence, builder, replaced)
        except Unfit:
            if recurrence.state.dtype != "f32":
                raise Unfit("it does not hold floats, and is no shift register") from None
            return derive_scan(recurrence, builder, replaced)
    except Error as error:  # such as a value with too many axes
        raise Unfit(error.diagnostic.message) from None


def _has_effect(op: Op) -> bool:
    return op.effect or any(inner.effect for inner in op.inner)
