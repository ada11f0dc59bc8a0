"""A lane's state lies in one buffer, since a kernel can follow a page table only within a binding."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from lanec.ir.kernels.storage import aligned

from ..budget import OutOfMemory
from ..pool import Memory, Span
from .device import Device


class _Lease:
    """A leased address is spare again once no span holds it."""

    def __init__(self, address: int, spare: list[int]) -> None:
        self._address, self._spare = address, spare

    def __del__(self) -> None:
        self._spare.append(self._address)


class Heap(Memory):
    """An address is an offset into `buffer`, which is replaced as it grows. Few sizes are ever asked for."""

    def __init__(self, device: Device) -> None:
        self._device, self._used = device, 0
        self._spare: dict[int, list[int]] = defaultdict(list)
        self.buffer = device.buffer(0, "state")

    def zeros(self, size: int, purpose: str) -> Span:
        spare = self._spare[aligned(size)]
        reused = bool(spare)
        address = spare.pop() if reused else self._extend(aligned(size), purpose)
        span = Span(_Lease(address, spare), address, size)
        if reused:
            self.clear(span)
        return span

    def _extend(self, size: int, purpose: str) -> int:
        start, end, limit = self._used, self._used + size, self._device.limits.binding_bytes
        if end > limit:
            message = f"with {purpose}, the lane's state would take {end:,} bytes, and the adapter binds {limit:,}"
            raise OutOfMemory(message, 'close some sequences, shorten them, or use `cache="q8_0"`')
        if end > self.buffer.size:
            larger = self._device.buffer(min(limit, max(end, 2 * self.buffer.size)), purpose)
            self._device.copy(larger, 0, self.buffer, 0, self.buffer.size)
            self.buffer = larger
        self._used = end
        return start

    def read(self, span: Span) -> np.ndarray:
        return self._device.read(self.buffer, span.address, span.size)

    def write(self, span: Span, data: np.ndarray) -> None:
        self._device.write(self.buffer, span.address, data)

    def clear(self, span: Span) -> None:
        if span.size:
            self._device.clear(self.buffer, span.address, span.size)

    def copy(self, to: Span, source: Span) -> None:
        """`source` may be the host's."""
        if isinstance(source.owner, np.ndarray):
            self.write(to, super().read(source))
        elif source.size:
            self._device.copy(self.buffer, to.address, self.buffer, source.address, source.size)
