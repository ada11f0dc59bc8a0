"""The tables through which a step's batches reach the C runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.codegen.abi import LOGITS_ROWS, NO_ERROR
from lanec.ir.graph import NUMPY_TYPES
from lanec.ir.plan import StepPlan

from ..planned import batch_shape
from .native import interface

Prepared = tuple[list[int], tuple[int, int]]  # a segment's rows in each domain, and the addresses of its state


class BatchTables:
    """The tables are rebuilt only when a batch differs from the last in more than its positions and arguments.

    A token's weights sweep the caches, so each object that Python touches between tokens costs a trip to memory.
    """

    def __init__(self, plan: StepPlan) -> None:
        self._plan, self._ffi = plan, interface()
        self._first_result = len(plan.signature.params)
        self.io = self._ffi.new("char *[]", self._first_result + len(plan.signature.results))
        self._prepared: list[Prepared] = []

    def fill(self, prepared: list[Prepared], positions: Sequence[int], args: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Gives the arrays that the batch will write. The caller must keep `args` alive until it has run."""
        if prepared != self._prepared:
            self._lay_out(prepared)
        for index, segment in enumerate(self.each):
            segment.pos, segment.error = positions[index], NO_ERROR
        io, pointer, results = self.io, self._ffi.from_buffer, []
        for index, arg in enumerate(args):  # `decode` has no second one: it takes its position from the row
            io[index] = pointer(arg)
        for index, shape, dtype in self._results:
            try:
                results.append(np.empty(shape, dtype))
            except MemoryError:
                raise Error("there is no memory for this call's results", "pass fewer rows") from None
            io[index] = pointer(results[-1])
        return results

    @property
    def activation_bytes(self) -> int:
        return sum(rows * size for rows, size in zip(self._totals, self._plan.row_bytes, strict=True))

    def _lay_out(self, prepared: list[Prepared]) -> None:
        plan, ffi, self._prepared = self._plan, self._ffi, []  # an interrupt must not leave half of it in use
        self._totals = [sum(column) for column in zip(*(counts for counts, _ in prepared), strict=True)]
        self._results = [
            (index, batch_shape(plan, port, self._totals, LOGITS_ROWS), np.dtype(NUMPY_TYPES[port.dtype]))
            for index, port in enumerate(plan.signature.results, self._first_result)
        ]
        domains = len(self._totals)
        self._numbers = ffi.new("int32_t[]", [n for counts, _ in prepared for n in counts * 2])  # and room for starts
        self.segments = ffi.new("lc_segment[]", len(prepared))
        for index, (_, (dense, pages)) in enumerate(prepared):
            own = self._numbers + 2 * domains * index
            state = {"dense": ffi.cast("char *", dense), "pages": ffi.cast("char **", pages)}
            self.segments[index] = state | {"counts": own, "starts": own + domains}
        self.each: list[Any] = list(self.segments)
        self._prepared = prepared
