"""Seeded weights and arguments for the self-test, so that its verdict does not depend on a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from math import prod
from typing import NamedTuple

import numpy as np

from lanec.codegen import rows
from lanec.ir.affine import Symbol, evaluate, leaves
from lanec.ir.formats import FORMATS
from lanec.ir.graph import NUMPY_TYPES, Port, StepGraph, fixed_sizes, viewed
from lanec.ir.interpreter import Constants
from lanec.ir.ops import Check, Packed
from lanec.ir.plan import StepPlan
from lanec.weights.quantise import dequantise
from lanec.weights.random_weights import random_rows, random_source

from ..pool import Span
from .memory import StreamMemory

PERIOD = 61  # rows; a prime, so that no tile's size is a multiple of it
MOST_TRIES = 1 << 14  # of row counts


class Matrix(NamedTuple):
    """A matrix whose rows repeat. The device multiplies all of them, and the host only one period."""

    period: np.ndarray  # [PERIOD, inputs]
    first: int  # the row of the period that it starts with
    shape: tuple[int, ...]
    quantised: bool

    def rows(self, ids: np.ndarray) -> np.ndarray:
        return self.period[(self.first + ids.clip(0, self.shape[0] - 1)) % PERIOD]

    def times(self, vectors: np.ndarray, ids: np.ndarray | None = None) -> np.ndarray:
        outputs = self.shape[-2]
        chosen = 0 if ids is None else ids.astype(np.int64).clip(0, self.shape[0] - 1)
        starts = np.broadcast_to(self.first + chosen * outputs, vectors.shape[:-1])
        with np.errstate(all="ignore"):
            return np.take_along_axis(vectors @ self.period.T, (starts[..., None] + np.arange(outputs)) % PERIOD, -1)


class Weights:
    """Matrices of one format and width share their memory, and start at different rows of it."""

    def __init__(self, memory: StreamMemory, matrices: Mapping[Packed, int], formats: Sequence[str]) -> None:
        self.constants = Constants(lambda x: random_source(x, {}).values())
        self.matrices: dict[Packed, Matrix] = {}
        self.addresses = [0] * len(formats)
        self._spans: list[Span] = []
        shapes = {op: fixed_sizes(op.matrix.shape) for op in matrices}
        kinds = {op: (formats[number], shapes[op][-1]) for op, number in matrices.items()}
        for format, inputs in dict.fromkeys(kinds.values()):
            alike = [op for op, kind in kinds.items() if kind == (format, inputs)]
            blocks = random_rows(format, PERIOD, inputs)
            period, packed = dequantise(blocks, format), rows.to_panels(blocks, FORMATS[format])
            span = _repeated(memory, packed, PERIOD + max(prod(shapes[op][:-1]) for op in alike))
            self._spans.append(span)
            for op in alike:
                first = matrices[op] % PERIOD
                self.matrices[op] = Matrix(period, first, shapes[op], FORMATS[format].rounds_inputs)
                self.addresses[matrices[op]] = span.address + first * packed.shape[1]


def _repeated(memory: StreamMemory, packed: np.ndarray, count: int) -> Span:
    span, done = memory.allocate(count * packed.shape[1], "the self-test's weights"), packed.nbytes
    memory.write(span, packed)
    while size := min(done, span.size - done):
        memory.copy(span.part(done, size), span.part(0, size))
        done += size
    return span


def row_counts_near(plan: StepPlan, near: int) -> dict[str, int] | None:
    """Row counts that the step accepts, if any are found."""
    symbols = (leaf for port in plan.signature.params for size in port.shape[:1] for leaf in leaves(size))
    names = list(dict.fromkeys(symbol.name for symbol in symbols if isinstance(symbol, Symbol)))
    for sizes in _nearest_first(near, len(names)):
        counts = dict(zip(names, sizes, strict=True))
        excesses = ((evaluate(value, counts), exact) for value, exact, _ in plan.requirements)
        if all(excess == 0 if exact else excess >= 0 for excess, exact in excesses):
            return counts
    return None


def _nearest_first(near: int, length: int) -> Iterator[tuple[int, ...]]:
    sizes = sorted(range(1, MOST_TRIES), key=lambda size: abs(size - near)) if length else [near]
    yield from ((size,) * length for size in sizes)
    yield from islice(product(sizes[: round(MOST_TRIES ** (1 / max(1, length)))], repeat=length), MOST_TRIES)


def argument(graph: StepGraph, port: Port, counts: Mapping[str, int], random: np.random.Generator) -> np.ndarray:
    """A lone integer is often a length, so it is the row count. Other integers lie within the checks on them."""
    shape = tuple(evaluate(size, counts) for size in port.shape)
    if port.dtype == "i32" and not shape:
        return np.array(np.clip(max(counts.values(), default=1), *_checked_range(graph, port, 1 << 20)), np.int32)
    if port.dtype == "i32":
        return random.integers(*_checked_range(graph, port, 3), shape, np.int32, endpoint=True)
    if port.dtype == "i64":
        return np.asarray(random.integers(1, 3, shape, np.int64))
    if port.dtype == "bool":
        return np.asarray(random.random(shape) < 0.5)
    # A square root, a logarithm or a quotient is likelier to be meant for a positive scalar.
    values = random.uniform(-1, 1, shape) if shape else random.uniform(0.5, 1, shape)
    fixed_matrix = len(shape) > 1 and isinstance(port.shape[0], int)  # it may be a weight, as LoRA's factors are
    return np.asarray(values * (3 / max(1, shape[-1])) ** 0.5 if fixed_matrix else values, NUMPY_TYPES[port.dtype])


def _checked_range(graph: StepGraph, port: Port, usual: int) -> tuple[int, int]:
    param = graph.tensors[port.name]
    checks = [op for op in graph.ops if isinstance(op, Check) and param in viewed(op.x)]
    low, high = max([0, *(x.low for x in checks)]), min((x.high for x in checks), default=usual)
    return low, max(low, high)
