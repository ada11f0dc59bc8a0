"""Queues of work on a device. Only the methods that say so wait for it."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.codegen.cuda.toolchain import core
from lanec.weights.packing import bytes_of

from .driver import Device, KernelLaunch, call
from .staging import LARGEST_COPY, UPLOAD_BYTES, Stage, staging_of, wait


class Download:
    """Bytes on their way to the host."""

    def __init__(self, device: Device, stage: Stage, nbytes: int) -> None:
        self._device, self._stage, self._nbytes = device, stage, nbytes
        weakref.finalize(self, stage.give_back)

    def done(self) -> bool:
        with self._device:
            return self._stage.copied.is_done

    def result(self) -> np.ndarray:
        """Waits, and gives a copy that the caller owns."""
        with self._device:
            wait(self._stage.copied)
        return self._stage.array[: self._nbytes].copy()


def _handle_of(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", stream)
    if protocol := getattr(stream, "__cuda_stream__", None):
        _, handle = protocol() if callable(protocol) else protocol
    if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 1 << 64:
        hint = "pass a stream's handle, or an object with `cuda_stream` or `__cuda_stream__`, such as torch's"
        raise Error(f"{stream!r:.80} is not a CUDA stream", hint)
    return handle


def _at(address: int, nbytes: int) -> Any:
    return core().Buffer.from_handle(address, nbytes)


class Stream:
    """A stream of its own, or the caller's."""

    def __init__(self, device: Device, handle: object = None) -> None:
        self.device, self._staging = device, staging_of(device)
        self._lender = handle  # the caller's stream may last only as long as its object
        with device:
            self.core = device.core.create_stream() if handle is None else core().Stream.from_handle(_handle_of(handle))
            if handle is not None and (ordinal := self.core.device.device_id) != device.ordinal:
                message = f"the stream is on CUDA device {ordinal}, and the lane on device {device.ordinal}"
                raise Error(message, f"pass `device={ordinal}`, or a stream of device {device.ordinal}")
        self.handle = int(self.core.handle)

    def send(self, address: int, array: np.ndarray) -> None:
        """The array may change as soon as this returns. It waits only when much is in flight."""
        data = bytes_of(array)
        with self.device:
            for start in range(0, data.size, UPLOAD_BYTES):
                piece = data[start : start + UPLOAD_BYTES]
                stage = self._staging.take(piece.size)
                stage.array[: piece.size] = piece
                self._copy(address + start, stage.address, piece.size)
                self.core.record(stage.copied)
                stage.give_back()

    def set_flag(self, address: int) -> None:
        """Writes a 32-bit 1. Unlike `send`, it can neither wait nor pin memory."""
        self.copy(address, self._staging.one.address, 4)

    def receive(self, address: int, nbytes: int) -> Download:
        """Pinned memory is kept for good, so `read` is for what may be large."""
        with self.device:
            stage = self._staging.take(nbytes)
            self._copy(stage.address, address, nbytes)
            self.core.record(stage.copied)
        return Download(self.device, stage, nbytes)

    def read(self, address: int, nbytes: int) -> np.ndarray:
        """Waits, and gives a copy of any size."""
        if nbytes <= LARGEST_COPY:
            return self.receive(address, nbytes).result()
        data = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, LARGEST_COPY):
            data[start : start + LARGEST_COPY] = self.read(address + start, min(LARGEST_COPY, nbytes - start))
        return data

    def copy(self, to: int, source: int, nbytes: int) -> None:
        """The two ranges must not overlap."""
        with self.device:
            self._copy(to, source, nbytes)

    def _copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            _at(to, nbytes).copy_from(_at(source, nbytes), stream=self.core)

    def clear(self, address: int, nbytes: int) -> None:
        if nbytes:
            with self.device:
                _at(address, nbytes).fill(0, stream=self.core)

    def launch(self, launch: KernelLaunch) -> None:
        shape = (*launch.grid, launch.block, 1, 1)
        with self.device:
            call("cuLaunchKernel", launch.kernel.handle, *shape, launch.shared, self.handle, launch.arguments, 0)

    def record(self, event: Any = None) -> Any:
        """An event of `cuda.core`, at the point that the queue has reached."""
        with self.device:
            return self.core.record(event)

    def synchronize(self) -> None:
        """Waits for all that is queued."""
        with self.device:
            wait(self.core.record())
