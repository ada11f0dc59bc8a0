"""Device memory, as pages and frames use it. Every change is queued on the lane's stream."""

from __future__ import annotations

import numpy as np

from ..pool import Memory, Span
from .driver import Device
from .streams import Stream


class StreamMemory(Memory):
    def __init__(self, device: Device, stream: Stream) -> None:
        self.device, self.stream = device, stream

    def allocate(self, size: int, purpose: str) -> Span:
        memory = self.device.allocate(max(1, size), purpose)
        return Span(memory, memory.address, size)

    def zeros(self, size: int, purpose: str) -> Span:
        span = self.allocate(size, purpose)
        self.clear(span)
        return span

    def holding(self, data: np.ndarray, purpose: str) -> Span:
        span = self.allocate(data.nbytes, purpose)
        self.write(span, data)
        return span

    def read(self, span: Span) -> np.ndarray:
        return self.stream.receive(span.address, span.size).result() if span.size else np.empty(0, np.uint8)

    def write(self, span: Span, data: np.ndarray) -> None:
        self.stream.send(span.address, data)

    def clear(self, span: Span) -> None:
        self.stream.clear(span.address, span.size)

    def copy(self, to: Span, source: Span) -> None:
        self.stream.copy(to.address, source.address, source.size)
