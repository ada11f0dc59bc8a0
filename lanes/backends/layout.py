"""A batch on a device whose host works out the addresses: its row tables, and where its tensors lie."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lanec.codegen.abi import CALLS, LOGITS_ROWS, NO_ERROR, ROW, ROW_COUNTS, TIME_STEP
from lanec.codegen.arguments import Argument
from lanec.ir.graph import NUMPY_TYPES, Port
from lanec.ir.plan import Launch, StepPlan
from lanec.weights.packing import bytes_of

from .base import Segment
from .planned import PlannedBackend, batch_shape

ALIGNMENT = 256


class Batch:
    """Segments whose state is ready to be written. `counts` and `addresses` have a row for each."""

    def __init__(self, backend: PlannedBackend, step: str, segments: Sequence[Segment]) -> None:
        counts, addresses = zip(*(backend.prepare(step, segment) for segment in segments), strict=True)
        self.segments, self.counts, self.addresses = segments, np.array(counts), np.array(addresses, np.uint64)
        self.rows = tuple(self.counts.sum(axis=0).tolist())  # by domain

    @property
    def time_steps(self) -> tuple[int, ...]:
        """The rows in each step of a loop over time: for each n, the segments that have more than n calls."""
        calls = self.counts[:, CALLS]
        return tuple((calls[:, None] > np.arange(calls.max())).sum(axis=0).tolist())


class Carver:
    def __init__(self, used: int = 0) -> None:
        self.used = used

    def take(self, size: int) -> int:
        start, self.used = self.used, self.used + size + -size % ALIGNMENT
        return start


def put(image: np.ndarray, offset: int, values: np.ndarray) -> None:
    image[offset : offset + values.nbytes] = bytes_of(values)


class Result(NamedTuple):
    offset: int
    size: int  # bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    def within(self, data: np.ndarray, start: int) -> np.ndarray:
        """`data` is the working memory from offset `start` on."""
        return data[self.offset - start :][: self.size].view(self.dtype).reshape(self.shape)


class Layout:
    """Offsets into working memory, for up to `capacity` rows in each domain.

    The upload ends with the error slots, and the download starts there. The results follow, then the activations.
    """

    def __init__(self, plan: StepPlan, capacity: Sequence[int], segments: int, time_steps: Sequence[int]) -> None:
        self._plan, self._capacity, self._time_steps, carver = plan, capacity, time_steps, Carver()
        self.counts = carver.take(4 * (len(capacity) + len(time_steps)))  # of each domain, then of each time step
        self._segments = carver.take(8 * len(capacity) * segments)  # each one's counts, then its starts
        self.tables = [carver.take(ROW.size * rows) for rows in capacity]
        self.io = [carver.take(self._array(0, port, capacity, CALLS).size) for port in plan.signature.params]
        self.errors = carver.take(8 * segments)
        self.uploaded = carver.used
        self.io += [carver.take(self._array(0, port, capacity, LOGITS_ROWS).size) for port in plan.signature.results]
        self.downloaded = carver.used
        self._arenas = [carver.take(rows * each) for rows, each in zip(capacity, plan.row_bytes, strict=True)]
        self.size = carver.used

    def _array(self, offset: int, port: Port, rows: Sequence[int], domain: int) -> Result:
        shape, dtype = batch_shape(self._plan, port, rows, domain), np.dtype(NUMPY_TYPES[port.dtype])
        return Result(offset, prod(shape) * dtype.itemsize, shape, dtype)

    def results(self, batch: Batch) -> list[Result]:
        params, results = self._plan.signature[:2]
        return [self._array(self.io[at], x, batch.rows, LOGITS_ROWS) for at, x in enumerate(results, len(params))]

    def waves(self) -> Iterator[tuple[Sequence[Launch], int]]:
        """The waves in running order, with their time steps. Those of a loop over time come once for each."""
        loops, index = {loop.start: loop for loop in self._plan.loops}, 0
        while index < len(self._plan.waves):
            waves = loops.get(index, range(index, index + 1))
            for time_step in range(len(self._time_steps) if index in loops else 1):
                yield from ((self._plan.waves[wave], time_step) for wave in waves)
            index = waves.stop

    def rows(self, domain: int, time_step: int) -> tuple[int, int]:
        """Where the rows of a launch start, and how many there can be."""
        if domain == TIME_STEP:
            return self.tables[domain] + ROW.size * sum(self._time_steps[:time_step]), self._time_steps[time_step]
        return self.tables[domain], self._capacity[domain]

    def offset(self, argument: Argument, number: int) -> int | None:
        """Where the tensor lies that a launch's argument names. None if that is not in working memory."""
        if argument.space == "activation":
            return self._arenas[argument.domain] + number * self._capacity[argument.domain]
        return self.io[number] if argument.space in ("argument", "result") else None

    def image(self, base: int, batch: Batch, time_steps: Sequence[int]) -> tuple[np.ndarray, list[tuple[int, Any]]]:
        """The upload, for working memory at `base`; and the arguments that it lacks, being on the device already."""
        image, on_device, counts = np.zeros(self.uploaded, np.uint8), [], batch.counts
        starts = np.cumsum(counts, axis=0) - counts
        put(image, self.counts, np.array([*batch.rows, *time_steps], np.int32))
        put(image, self._segments, np.concatenate([counts, starts], axis=1, dtype=np.int32))
        put(image, self.errors, np.full(len(counts), NO_ERROR, np.uint64))
        for offset, rows in zip(self.tables, self._row_tables(base, batch, starts), strict=True):
            put(image, offset, rows)
        for offset, parts in zip(self.io, zip(*(x.args for x in batch.segments), strict=True), strict=False):
            for part in parts:
                if isinstance(part, np.ndarray):
                    put(image, offset, part)
                else:
                    on_device.append((offset, part))
                offset += part.nbytes
        return image, on_device

    def _row_tables(self, base: int, batch: Batch, starts: np.ndarray) -> Iterator[np.ndarray]:
        counts, domains, numbers = batch.counts, len(batch.rows), np.arange(len(batch.counts))
        first = np.zeros(len(counts), ROW.dtype)  # each segment's row for its first call
        first["dense"], first["pages"] = batch.addresses.T
        first["counts"] = base + self._segments + 8 * domains * numbers
        first["starts"] = first["counts"] + 4 * domains
        first["error"], first["segment"] = base + self.errors + 8 * numbers, numbers
        first["call"], first["pos"] = starts[:, CALLS], [segment.pos or 0 for segment in batch.segments]
        first["out"] = starts[:, LOGITS_ROWS] - (counts[:, CALLS] - counts[:, LOGITS_ROWS])  # they are the last calls
        if (counts == 1).all():
            yield from [first] * domains
            return
        for domain in range(domains):
            rows = np.repeat(first, counts[:, domain])
            within = np.arange(len(rows)) - starts[rows["segment"], domain]
            if domain >= ROW_COUNTS:
                rows["index"] = within
            else:
                rows["time_step"] = within + (counts[:, CALLS] - counts[:, domain])[rows["segment"]]
                for field in ("call", "pos", "out"):
                    rows[field] += rows["time_step"]
            yield rows[np.argsort(rows["time_step"], kind="stable")] if domain == TIME_STEP else rows
