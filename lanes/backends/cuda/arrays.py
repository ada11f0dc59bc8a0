"""Arguments and results that stay on the device."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from types import EllipsisType

import numpy as np

from ..pool import Span
from .dlpack import DeviceArray
from .memory import StreamMemory


class DeviceRows(DeviceArray):
    """A device array with as much of NumPy's interface as a sequence uses."""

    def __init__(self, memory: StreamMemory, span: Span, shape: tuple[int, ...], dtype: np.dtype) -> None:
        super().__init__(span.owner, span.address, shape, dtype, memory.device, memory.stream)
        self.span, self.ndim = span, len(shape)
        self._memory = memory

    @staticmethod
    def copied(memory: StreamMemory, parts: Sequence[Span], shape: tuple[int, ...], dtype: np.dtype) -> DeviceRows:
        span, offset = memory.allocate(prod(shape) * dtype.itemsize, "an array"), 0
        for part in parts:
            memory.copy(span.part(offset, part.size), part)
            offset += part.size
        return DeviceRows(memory, span, shape, dtype)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: tuple[int | slice, EllipsisType]) -> DeviceRows:
        """One row, as `rows[i, ...]`, or a run of them, as `rows[i:j, ...]`."""
        size = self.span.size // max(1, len(self))
        if isinstance(index[0], slice):
            run = range(len(self))[index[0]]
            span = self.span.part(run.start * size, len(run) * size)
            return DeviceRows(self._memory, span, (len(run), *self.shape[1:]), self.dtype)
        row = self.span.part(range(len(self))[index[0]] * size, size)
        return DeviceRows(self._memory, row, self.shape[1:], self.dtype)
