"""Device memory, as pages and frames use it. Every change, even freeing it, is queued on the lane's stream."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from lanec.base.units import size_text
from lanec.codegen.cuda.toolchain import core

from ..budget import OutOfMemory
from ..pool import Memory, Span
from .driver import Device, call
from .streams import Stream

MAKE_ROOM = "use smaller or quantised weights, a shorter context or fewer sequences, or free the device's memory"


class Allocation:
    """Uninitialised memory for work on `stream`, aligned to 256 bytes. `purpose` is a noun phrase: "the weights".

    Once this is collected, the memory is freed behind the work that is queued by then. The host does not wait.
    """

    def __init__(self, stream: Stream, size: int, purpose: str, tenancy: object = None) -> None:
        self._stream, device = stream, stream.device
        with device:
            try:  # the driver gives no address for 0 bytes
                self._buffer = device.pool.allocate(min(max(size, 1), 1 << 62), stream=stream.core)
            except core().CUDAOutOfMemoryError:
                sizes = f"{size_text(size)} needed, {size_text(call('cuMemGetInfo')[0])} free"
                raise OutOfMemory(f"{device.name} has no room for {purpose}: {sizes}", MAKE_ROOM) from None
        self.address = int(self._buffer.handle)
        self._free = device.after(self, lambda buffer, *_: buffer.close(), self._buffer, stream, tenancy)

    def lend(self) -> None:
        """Another library may now use the memory, on streams that it need not name."""
        if self._free.detach():
            self._stream.device.after(self, _free_behind_all_streams, self._stream, self._buffer)


def _free_behind_all_streams(owner: Stream, buffer: Any) -> None:
    """The free waits on a stream of its own, so that neither the host nor a lane is held up."""
    device = owner.device
    event, stream = device.core.create_event(), _freeing_stream(device)
    buffer.set_deallocation_stream(stream.core)
    call("cuCtxRecordEvent", device.context, event.handle)  # `cuda.core` records events only on streams
    stream.core.wait(event)
    buffer.close()


_freeing_stream = cache(Stream)


class _Tenancy:
    """It lasts as long as any of a lane's memory. Then the pool gives that back to the system."""

    def __init__(self, stream: Stream) -> None:
        stream.device.after(self, self._end, stream)

    @staticmethod
    def _end(stream: Stream) -> None:
        stream.core.sync()  # the pool keeps memory until the host has seen its free done
        stream.device.pool.trim()


class StreamMemory(Memory):
    def __init__(self, device: Device, stream: Stream) -> None:
        self.device, self.stream = device, stream
        self._tenancy = _Tenancy(stream)

    def allocate(self, size: int, purpose: str) -> Span:
        memory = Allocation(self.stream, size, purpose, self._tenancy)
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
        return self.stream.read(span.address, span.size) if span.size else np.empty(0, np.uint8)

    def write(self, span: Span, data: np.ndarray) -> None:
        self.stream.send(span.address, data)

    def clear(self, span: Span) -> None:
        self.stream.clear(span.address, span.size)

    def copy(self, to: Span, source: Span) -> None:
        self.stream.copy(to.address, source.address, source.size)
