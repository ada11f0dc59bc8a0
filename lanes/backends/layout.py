"""A pass on a device whose host works out the addresses: what its segments hold, and where its tensors lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lanec.codegen.abi import CALLS, LOGITS_ROWS, ROW, TIME_STEP
from lanec.codegen.arguments import Argument
from lanec.ir.graph import NUMPY_TYPES
from lanec.ir.plan import Launch, StepPlan

from .base import Segment
from .planned import PlannedBackend, pass_shape
from .tables import Carver, Tables


class Pass(NamedTuple):
    """Each array has a row for each segment."""

    counts: np.ndarray  # its rows in each domain
    addresses: np.ndarray  # of its dense state and its page table
    positions: np.ndarray

    @staticmethod
    def prepared(backend: PlannedBackend, step: str, segments: Sequence[Segment]) -> Pass:
        counts, addresses = zip(*(backend.prepare(step, segment) for segment in segments), strict=True)
        return Pass(np.array(counts), np.array(addresses, np.uint64), np.array([x.pos or 0 for x in segments]))

    @property
    def rows(self) -> tuple[int, ...]:
        """In each domain."""
        return tuple(self.counts.sum(axis=0).tolist())

    @property
    def turns(self) -> tuple[int, ...]:
        """The rows in each turn of a loop over time: for each n, the segments that have more than n calls."""
        calls = self.counts[:, CALLS]
        return tuple((calls[:, None] > np.arange(calls.max())).sum(axis=0).tolist())


class Result(NamedTuple):
    offset: int
    size: int  # bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    def within(self, data: np.ndarray, start: int) -> np.ndarray:
        """`data` is the working memory from offset `start` on."""
        return data[self.offset - start :][: self.size].view(self.dtype).reshape(self.shape)


class Layout:
    """Offsets into working memory, for up to `capacity` rows in each domain: the tables, then the activations."""

    def __init__(self, plan: StepPlan, capacity: Sequence[int], segments: int, turns: Sequence[int]) -> None:
        self._plan, self._capacity, self._turns = plan, capacity, turns
        self.tables = Tables(plan, capacity, segments, len(turns))
        carver = Carver(self.tables.size)
        self._arenas = [carver.take(rows * each) for rows, each in zip(capacity, plan.row_bytes, strict=True)]
        self.size = carver.used

    def waves(self) -> Iterator[tuple[Sequence[Launch], int]]:
        """In the order in which they run, each with its turn. Those of a loop over time come once for each turn."""
        loops, index = {loop.start: loop for loop in self._plan.loops}, 0
        while index < len(self._plan.waves):
            stretch = loops.get(index, range(index, index + 1))
            for turn in range(len(self._turns) if index in loops else 1):
                yield from ((self._plan.waves[wave], turn) for wave in stretch)
            index = stretch.stop

    def rows(self, domain: int, turn: int) -> tuple[int, int]:
        """Where the rows of a launch start, and how many there can be."""
        if domain == TIME_STEP:
            return self.tables.rows[TIME_STEP] + ROW.size * sum(self._turns[:turn]), self._turns[turn]
        return self.tables.rows[domain], self._capacity[domain]

    def offset(self, argument: Argument, number: int) -> int | None:
        """Of the tensor that a launch's argument names. None if it does not lie in working memory."""
        if argument.space == "activation":
            return self._arenas[argument.domain] + number * self._capacity[argument.domain]
        return self.tables.io[number] if argument.space in ("argument", "result") else None

    def arguments(self, segments: Sequence[Segment]) -> Iterator[tuple[int, Any]]:
        """Each of the segments' arrays, after the offset at which kernels read it."""
        for offset, parts in zip(self.tables.io, zip(*(x.args for x in segments), strict=True), strict=False):
            for part in parts:
                yield offset, part
                offset += part.nbytes

    def results(self, rows: Sequence[int]) -> list[Result]:
        """Of a pass that has so many rows in each domain."""
        plan, results = self._plan, []
        for port, offset in zip(plan.signature.results, self.tables.io[len(plan.signature.params) :], strict=True):
            shape, dtype = pass_shape(plan, port, rows, LOGITS_ROWS), np.dtype(NUMPY_TYPES[port.dtype])
            results.append(Result(offset, prod(shape) * dtype.itemsize, shape, dtype))
        return results
