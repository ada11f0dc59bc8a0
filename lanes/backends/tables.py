"""The tables of a pass: where they lie in device memory, and what the host writes into them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from lanec.codegen.abi import CALLS, LOGITS_ROWS, NO_ERROR, ROW, ROW_COUNTS, TIME_STEP
from lanec.ir.graph import NUMPY_TYPES, Port
from lanec.ir.plan import StepPlan
from lanec.weights.packing import bytes_of

from .planned import pass_shape

ALIGNMENT = 256


class Carver:
    def __init__(self, used: int = 0) -> None:
        self.used = used

    def take(self, size: int) -> int:
        start, self.used = self.used, self.used + size + -size % ALIGNMENT
        return start


def put(image: np.ndarray, offset: int, values: np.ndarray) -> None:
    image[offset : offset + values.nbytes] = bytes_of(values)


def port_bytes(plan: StepPlan, port: Port, rows: Sequence[int], domain: int) -> int:
    return prod(pass_shape(plan, port, rows, domain)) * np.dtype(NUMPY_TYPES[port.dtype]).itemsize


class Tables:
    """Offsets, for up to `capacity` rows in each domain. The upload ends with the errors; the download starts there."""

    def __init__(self, plan: StepPlan, capacity: Sequence[int], segments: int, turns: int) -> None:
        carver, self._domains = Carver(), len(capacity)
        self.counts = carver.take(4 * (len(capacity) + turns))  # of each domain, then of each turn
        self._segments = carver.take(8 * len(capacity) * segments)  # each one's counts, then its starts
        self.rows = [carver.take(ROW.size * rows) for rows in capacity]
        self.io = [carver.take(port_bytes(plan, port, capacity, CALLS)) for port in plan.signature.params]
        self.errors = carver.take(8 * segments)
        self.uploaded = carver.used
        self.io += [carver.take(port_bytes(plan, port, capacity, LOGITS_ROWS)) for port in plan.signature.results]
        self.size = carver.used

    def image(
        self, base: int, counts: np.ndarray, addresses: np.ndarray, positions: np.ndarray, turns: Sequence[int]
    ) -> np.ndarray:
        """All that is uploaded but the arguments. `counts`, `addresses` and `positions` have a row for each segment."""
        image = np.zeros(self.uploaded, np.uint8)
        numbers = np.arange(len(counts))
        starts = np.cumsum(counts, axis=0) - counts
        put(image, self.counts, np.array([*counts.sum(axis=0), *turns], np.int32))
        put(image, self._segments, np.concatenate([counts, starts], axis=1, dtype=np.int32))
        put(image, self.errors, np.full(len(counts), NO_ERROR, np.uint64))
        first = np.zeros(len(counts), ROW.dtype)  # each segment's row for its first call
        first["dense"], first["pages"] = addresses.T
        first["counts"] = base + self._segments + 8 * self._domains * numbers
        first["starts"] = first["counts"] + 4 * self._domains
        first["error"], first["segment"] = base + self.errors + 8 * numbers, numbers
        first["call"], first["pos"] = starts[:, CALLS], positions
        skipped = counts[:, CALLS] - counts[:, LOGITS_ROWS]  # the logits rows are the last calls
        first["out"] = starts[:, LOGITS_ROWS] - skipped
        if (counts == 1).all():
            for offset in self.rows:
                put(image, offset, first)
            return image
        for domain, offset in enumerate(self.rows):
            rows = np.repeat(first, counts[:, domain])
            within = np.arange(len(rows)) - starts[rows["segment"], domain]
            if domain >= ROW_COUNTS:
                rows["index"] = within
            else:
                rows["time_step"] = within + (counts[:, CALLS] - counts[:, domain])[rows["segment"]]
                for field in ("call", "pos", "out"):
                    rows[field] += rows["time_step"]
            put(image, offset, rows[np.argsort(rows["time_step"], kind="stable")] if domain == TIME_STEP else rows)
        return image
