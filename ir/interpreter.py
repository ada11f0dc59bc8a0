"""The NumPy interpreter: what a graph means."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np

from lanec.base.errors import Error

from .affine import Symbol, evaluate, leaves
from .branches import Branches
from .constants import derive, ingredients
from .graph import NUMPY_TYPES, Array, Counts, Op, Port, StepGraph, Tensor

Load = Callable[[Tensor], Array]

SMALL = 4096  # elements

_branches: WeakKeyDictionary[StepGraph, Branches] = WeakKeyDictionary()


class Constants:
    """The values of constants, each computed on first use. `load` reads a declared tensor from the weights."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._values: dict[Tensor, Array] = {}
        self._large: set[Tensor] = set()

    def __getitem__(self, constant: Tensor) -> Array:
        """A constant's value, or the value with which state starts."""
        return derive(constant, self._values, self._compute)

    def forget_large(self) -> None:
        """Lets go of the large values, and of views of them. They are computed again if they are needed."""
        while self._large:
            del self._values[self._large.pop()]

    def stand_in(self, tensor: Tensor, value: Array) -> Tensor:
        """A constant like `tensor`, with another value."""
        other = Tensor(tensor.name, tensor.shape, tensor.dtype, "constant")
        self._values[other] = value
        return other

    def _compute(self, tensor: Tensor, inputs: list[Array]) -> Array:
        with _memory_for(tensor):
            value = self._value(tensor, inputs)
        if value.size > SMALL or (value.base is not None and not self._large.isdisjoint(ingredients(tensor))):
            self._large.add(tensor)
        return value

    def _value(self, tensor: Tensor, inputs: list[Array]) -> Array:
        if tensor.op:
            return tensor.op.apply(inputs, {})
        if tensor.initial:
            return inputs[0]
        if tensor.sources:
            return self._load(tensor)
        return np.broadcast_to(np.zeros((), NUMPY_TYPES[tensor.dtype]), tensor.shape)  # type: ignore[arg-type]


def row_counts(params: Sequence[Tensor | Port], args: Sequence[Array]) -> dict[str, int]:
    """The row counts that a step's parameters name, taken from its arguments."""
    counts: dict[str, int] = {}
    for param, arg in zip(params, args, strict=True):
        for leaf in leaves(param.shape[0]) if param.shape else ():
            assert isinstance(leaf, Symbol)
            counts.setdefault(leaf.name, len(arg))
    return counts


def interpret(
    graph: StepGraph,
    args: Sequence[Array],
    constants: Constants,
    state: MutableMapping[str, Array],
    watch: Callable[[Tensor, Array], None] | None = None,
) -> list[Array]:
    """Runs a step once. `state` gets new arrays for what was written, and only if the whole step succeeds."""
    counts = row_counts(graph.params, args)
    given = zip(graph.params, args, strict=True)
    values: dict[Tensor, Array] = {x: np.asarray(arg, NUMPY_TYPES[x.dtype]) for x, arg in given}
    written: dict[str, Array] = {}
    branches = _branches.get(graph) or _branches.setdefault(graph, Branches(graph))

    def value(x: Tensor) -> Array:
        if x in values:
            return values[x]
        return state[x.name] if x.role == "state" and x.name in state else constants[x]

    for op in graph.ops:
        if op.output.role == "constant" and not op.effect:
            continue
        if (flag := branches.flags.get(branches.needing(op))) and not values.get(flag.output, True):
            values[op.output] = value(op.inputs[0]) if op.writes else _unneeded(op.output, counts)
            continue
        inputs = [value(x) for x in op.inputs]
        with _memory_for(op.output):
            if op.writes:
                inputs[0] = inputs[0].copy()
            result = values[op.output] = apply(op, inputs, counts)
        if op.writes:
            written[op.output.storage.name] = result
        if watch:
            watch(op.output, result)
    outputs = []
    for x in graph.outputs:
        with _memory_for(x):
            outputs.append(np.array(value(x)))
    state.update(written)
    return outputs


def _unneeded(tensor: Tensor, counts: Counts) -> Array:
    """A stand-in for a value in a branch that the call does not take."""
    return np.broadcast_to(np.zeros((), NUMPY_TYPES[tensor.dtype]), [evaluate(size, counts) for size in tensor.shape])


@contextmanager
def _memory_for(tensor: Tensor) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise Error(f"there is no memory for a tensor {tensor.type}", "make it smaller", tensor.origin) from None


def apply(op: Op, inputs: Sequence[Array], counts: Counts) -> Array:
    """One op's output. A write changes its first input in place."""
    return op.apply(inputs, counts)
