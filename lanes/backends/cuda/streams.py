"""Queues of work on a device. Only the methods that say so wait for it."""

from __future__ import annotations

import threading
import time
import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.weights.packing import bytes_of

from .driver import Device, KernelLaunch, Pinned

NON_BLOCKING, DISABLE_TIMING = 1, 2  # CU_STREAM_NON_BLOCKING, CU_EVENT_DISABLE_TIMING
STAGES, STAGE_BYTES = 4, 4 << 20
LARGEST_KEPT = 64 << 20  # a larger download's pinned buffer is freed, not kept for the next
SPIN_SECONDS, LONGEST_NAP = 0.01, 0.001


def _wait(device: Device, query: str, handle: object) -> None:
    """Polls, because the driver's own waits hold back Ctrl-C. A nap adds about 1% to a long wait."""
    start = time.perf_counter()
    while not device.is_ready(query, handle):
        if (waited := time.perf_counter() - start) > SPIN_SECONDS:
            time.sleep(min(waited / 100, LONGEST_NAP))


class Event:
    """The point that a stream's queue had reached when this was made."""

    def __init__(self, stream: Stream) -> None:
        self._device = stream.device
        self.handle = self._device.call("cuEventCreate", DISABLE_TIMING)
        self._device.release_with(self, "cuEventDestroy", self.handle)
        self._device.call("cuEventRecord", self.handle, stream.handle)

    def done(self) -> bool:
        return self._device.is_ready("cuEventQuery", self.handle)

    def wait(self) -> None:
        _wait(self._device, "cuEventQuery", self.handle)


class Download:
    """Bytes on their way to the host."""

    def __init__(self, staged: np.ndarray, arrival: Event) -> None:
        self._staged = staged
        self._arrival = arrival

    def done(self) -> bool:
        return self._arrival.done()

    def result(self) -> np.ndarray:
        """Waits, and gives a copy that the caller owns."""
        self._arrival.wait()
        return self._staged.copy()


class _Stage:
    """One pinned buffer of the ring that uploads go through."""

    def __init__(self, device: Device) -> None:
        self.buffer = device.pinned(STAGE_BYTES)
        self.used = 0
        self.emptied: Event | None = None  # recorded when it is full


def _handle_of(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", stream)
    if protocol := getattr(stream, "__cuda_stream__", None):
        _, handle = protocol() if callable(protocol) else protocol
    if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 1 << 64:
        hint = "pass a stream's handle, or an object with `cuda_stream` or `__cuda_stream__`, such as torch's"
        raise Error(f"{stream!r:.80} is not a CUDA stream", hint)
    return handle


class Stream:
    """A stream of its own, or the caller's."""

    def __init__(self, device: Device, handle: object = None) -> None:
        self.device = device
        self._lender = handle  # the caller's stream may last only as long as its object
        if handle is None:
            self.handle = int(device.call("cuStreamCreate", NON_BLOCKING))
            device.release_with(self, "cuStreamDestroy", self.handle)
        else:
            self.handle = _handle_of(handle)
        self._sending = threading.Lock()
        self._stages: list[_Stage] = []  # the last is being filled
        self._spare: defaultdict[int, list[Pinned]] = defaultdict(list)  # for downloads, by size

    def send(self, address: int, array: np.ndarray) -> None:
        """The array may change as soon as this returns. It waits only when the whole ring is in flight."""
        data = bytes_of(array)
        with self._sending:
            while data.size:
                stage = self._stage_with_room()
                start, size = stage.used, min(data.size, STAGE_BYTES - stage.used)
                stage.used += size + -size % 256
                stage.buffer.array[start : start + size] = data[:size]
                self.device.call("cuMemcpyHtoDAsync", address, stage.buffer.address + start, size, self.handle)
                address, data = address + size, data[size:]

    def _stage_with_room(self) -> _Stage:
        if self._stages:
            if self._stages[-1].used < STAGE_BYTES:
                return self._stages[-1]
            self._stages[-1].emptied = Event(self)
        if len(self._stages) < STAGES:
            self._stages.append(_Stage(self.device))
        else:
            oldest, *others = self._stages
            assert oldest.emptied is not None
            oldest.emptied.wait()
            oldest.used = 0
            self._stages = [*others, oldest]
        return self._stages[-1]

    def receive(self, address: int, nbytes: int) -> Download:
        size = nbytes if nbytes > LARGEST_KEPT else max(4096, 1 << (nbytes - 1).bit_length())
        try:
            buffer = self._spare[size].pop()
        except IndexError:
            buffer = self.device.pinned(size)
        if nbytes:
            self.device.call("cuMemcpyDtoHAsync", buffer.address, address, nbytes, self.handle)
        download = Download(buffer.array[:nbytes], Event(self))
        if size <= LARGEST_KEPT:  # even if its copy is pending then, the next one into the buffer comes after it
            weakref.finalize(download, self._spare[size].append, buffer)
        return download

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """The two ranges must not overlap."""
        if nbytes:
            self.device.call("cuMemcpyDtoDAsync", to, source, nbytes, self.handle)

    def clear(self, address: int, nbytes: int) -> None:
        if nbytes:
            self.device.call("cuMemsetD8Async", address, 0, nbytes, self.handle)

    def launch(self, launch: KernelLaunch) -> None:
        shape = (*launch.grid, launch.block, 1, 1)
        self.device.call(
            "cuLaunchKernel", launch.kernel.handle, *shape, launch.shared, self.handle, launch.arguments, 0
        )

    def follow(self, other: Stream) -> None:
        """Work that is queued here from now on runs after all that `other` has queued so far."""
        if other.handle != self.handle:
            event = Event(other)
            self.device.call("cuStreamWaitEvent", self.handle, event.handle, 0)

    def synchronize(self) -> None:
        """Waits for all that is queued."""
        _wait(self.device, "cuStreamQuery", self.handle)
