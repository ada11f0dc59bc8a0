"""Collects the instructions of one step.

A constant is a torch tensor of its own shape. Any other value is [B, T, ...], for B sequences of T positions, and
either size is 1 where the value is the same for all. A step other than `decode` has one position.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from lanec.ir.affine import Dim, Symbol, Term
from lanec.ir.batching.graph import BatchedGraph, Region
from lanec.ir.batching.positions import BATCHED_STEP
from lanec.ir.graph import Op, Tensor
from lanec.ir.lengths import thresholds_of
from lanec.ir.recurrences.ops import OverTime

from . import functions as f
from .code import SELF, Instruction, Path, Slot
from .extents import LENGTH, cut_to_length
from .idioms import find_idioms
from .layers import parameter
from .naming import Made, Naming, Recipe
from .standard import Standard
from .unchosen import guarded_ops

TERMS = {"//": operator.floordiv, "%": operator.mod}


class Lowering:
    def __init__(
        self, graph: BatchedGraph, naming: Naming, standard: Standard, rule: Callable[[Lowering, Op], Slot | None]
    ) -> None:
        self.graph, self._state_shapes, self.positions = cut_to_length(graph)
        self.naming, self.standard, self._rule = naming, standard, rule
        step, regions = self.graph.step, [node for node in self.graph.nodes if isinstance(node, Region)]
        self.regions = {op: region for region in regions for op in region.body}
        self.idioms = find_idioms(step.all_ops(), self.regions)
        self.guarded = guarded_ops(step.ops, step.outputs, self.idioms)
        self.instructions: list[Instruction] = []
        self.path: Path = ()
        self.in_loop = False
        self._numbers = count(SELF.number + 1)
        self._slots: dict[Tensor, Slot] = {}
        self._made: dict[tuple[object, str], Any] = {}
        self.like, self.length = self.new_slot(), self.new_slot()
        self.counts = {LENGTH: self.length}
        self.given: dict[Tensor, Slot] = {}  # the state that an earlier step may have written; none if it has not
        self.written: dict[Tensor, Slot] = {}  # each state's latest version

    @property
    def is_batched(self) -> bool:
        return self.graph.step.name == BATCHED_STEP

    def new_slot(self) -> Slot:
        return Slot(next(self._numbers))

    def emit(self, function: Callable[..., Any], *args: Any) -> Slot:
        return self._emitted(function, args, None)

    def emit_many(self, results: int, function: Callable[..., Any], *args: Any) -> tuple[Slot, ...]:
        return self._emitted(function, args, results)

    def _emitted(self, function: Callable[..., Any], args: tuple[Any, ...], results: int | None) -> Any:
        """Equal calls are made once."""
        key = (function, repr(args))
        if key not in self._made:
            self._made[key] = self.new_slot() if results is None else tuple(self.new_slot() for _ in range(results))
            self.instructions.append(Instruction(function, args, self._made[key], self.path))
        return self._made[key]

    def lower(self, op: Op) -> None:
        """Computes an op for all rows at once."""
        outer, self.path = self.path, self.naming.module_of(op.origin.layer)
        if slot := self._rule(self, op):
            has_rows = op.writes or isinstance(op, OverTime) or any(x.role != "constant" for x in op.inputs)
            if op.output.role != "constant" and not has_rows:
                slot = self.emit(f.with_rows, slot)
            self.bind(op.output, slot)
        self.path = outer

    def bind(self, x: Tensor, slot: Slot) -> None:
        self._slots[x] = slot
        if x.storage.role == "state":
            self.written[x.storage] = slot

    def value(self, x: Tensor) -> Slot:
        """All versions of a cache are one memory, as the batched graph has it. Those of other state stay apart."""
        if self.is_batched and x.storage in self.written and self.graph.state[x.storage].kind != "recurrent":
            return self.written[x.storage]
        if x in self._slots:
            return self._slots[x]
        return self._start(x.storage) if x.storage.role == "state" else self._declared(x)

    def rows(self, x: Tensor) -> Slot:
        """With the two leading axes, even for a constant."""
        return self.emit(f.with_rows, self.value(x)) if x.role == "constant" else self.value(x)

    def aligned(self, x: Tensor, rank: int) -> Slot:
        """So that it broadcasts with values of `rank` axes."""
        if x.role == "constant" or len(x.shape) == rank:
            return self.value(x)
        return self.emit(f.new_axes, self.value(x), len(x.shape), rank - len(x.shape))

    def size(self, size: Dim, **names: Slot) -> Slot | int:
        """The value of a formula in row counts, and in `names`."""
        if isinstance(size, int):
            return size
        total: Slot | int = size.offset
        for atom, factor in size.terms:
            if isinstance(atom, Term):
                inner = self.size(atom.operand, **names)
                term = self.emit(TERMS[atom.kind], inner, atom.by) if atom.by else self.emit(f.positive_part, inner)
            else:
                assert isinstance(atom, Symbol)
                term = (self.counts | names)[atom.name]
            term = term if factor == 1 else self.emit(operator.mul, term, factor)
            total = term if total == 0 else self.emit(operator.add, total, term)
        return total

    def sizes(self, shape: Sequence[Dim]) -> list[Slot | int]:
        return [self.size(size) for size in shape]

    def is_blank(self, x: Tensor) -> bool:
        """Whether state starts as zeros."""
        return not x.sources and not x.initial and x not in self.given

    def _start(self, x: Tensor) -> Slot:
        if thresholds := thresholds_of([x.name]):
            start = self.emit(f.literal, self.like, self.emit(operator.gt, self.length, thresholds[0]), x.dtype)
        else:
            start = self._declared(x)
        start = self.emit(f.with_rows, start)
        return self.emit(f.first_given, self.given[x], start) if x in self.given else start

    def _declared(self, x: Tensor) -> Slot:
        if x.sources:
            return self.weight(self.naming.recipes[x])
        if x.initial:
            return self.emit(f.broadcast, self._constant(x.initial), len(x.initial.shape), *x.shape)
        return self.emit(f.literal, self.like, 0, x.dtype, *self.sizes(self._state_shapes.get(x, x.shape)))

    def _constant(self, x: Tensor) -> Slot:
        """The passes leave out of the graph what only a declaration reads."""
        pending = [x]
        while pending:
            if not (op := pending[-1].op) or pending[-1] in self._slots:
                pending.pop()
            elif missing := [y for y in op.inputs if y.op and y not in self._slots]:
                pending += missing
            else:
                self.lower(op)
        return self.value(x)

    def weight(self, recipe: Recipe) -> Slot:
        if isinstance(recipe, Made):
            return self.emit(recipe.function, *recipe.args, *map(self.weight, recipe.parts))
        return self.emit(parameter, SELF, tuple(recipe.split(".")))

    def results(self, region: Region) -> list[Tensor]:
        """The values in a region that are read outside it, but for state."""
        step = self.graph.step

        def is_read(x: Tensor) -> bool:
            return x in step.outputs or any(self.regions.get(op) is not region for op in step.users.get(x, ()))

        return [op.output for op in region.body if not op.writes and is_read(op.output)]

    @contextmanager
    def loop_body(self) -> Iterator[list[Instruction]]:
        """Gives the list to which instructions go meanwhile. What they bind is forgotten afterwards."""
        outer = self.instructions, self._slots, self._made, self.written, self.in_loop
        self.instructions, self._slots, self._made, self.written = [], dict(outer[1]), dict(outer[2]), dict(outer[3])
        self.in_loop = True
        yield self.instructions
        self.instructions, self._slots, self._made, self.written, self.in_loop = outer
