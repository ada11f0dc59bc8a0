"""Arguments and results that stay on the device, and their exchange with other libraries."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from math import prod
from types import EllipsisType
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.codegen.cuda.toolchain import core

from ..pool import Span
from .memory import Allocation
from .streams import Stream

CUDA, CUDA_MANAGED = 2, 13  # of DLDeviceType
LEGACY_STREAM, NO_ORDERING = 1, -1  # both protocols forbid the handle 0, and write 1 for it


def _view_class() -> Any:
    return importlib.import_module("cuda.core.utils").StridedMemoryView


class DeviceArray:
    """A contiguous array, whose values are there for work that is queued on `stream`.

    It has as much of NumPy's interface as a sequence uses.
    """

    def __init__(self, stream: Stream, span: Span, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.stream, self.device, self.span, self.address, self.nbytes = stream, stream.device, span, *span[1:]
        self.shape, self.ndim, self.dtype = tuple(shape), len(shape), np.dtype(dtype)

    @staticmethod
    def copied(stream: Stream, parts: Sequence[Span], shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        size, offset = prod(shape) * dtype.itemsize, 0
        memory = Allocation(stream, size, "an array")
        for part in parts:
            stream.copy(memory.address + offset, part.address, part.size)
            offset += part.size
        return DeviceArray(stream, Span(memory, memory.address, size), shape, dtype)

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on {self.device.name})"

    def numpy(self) -> np.ndarray:
        """Waits, and gives a copy on the host."""
        return self.stream.read(self.address, self.nbytes).view(self.dtype).reshape(self.shape)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: tuple[int | slice, EllipsisType]) -> DeviceArray:
        """One row, as `rows[i, ...]`, or a run of them, as `rows[i:j, ...]`."""
        size = self.span.size // max(1, len(self))
        if isinstance(index[0], slice):
            run = range(len(self))[index[0]]
            span = self.span.part(run.start * size, len(run) * size)
            return DeviceArray(self.stream, span, (len(run), *self.shape[1:]), self.dtype)
        row = self.span.part(range(len(self))[index[0]] * size, size)
        return DeviceArray(self.stream, row, self.shape[1:], self.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        self.span.owner.lend()
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "data": (self.address if self.nbytes else 0, False),
            "strides": None,
            "stream": self.stream.handle or LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """`cuda.core` makes the capsule, but orders no streams."""
        if copy or dl_device not in (None, self.__dlpack_device__()):  # the protocol prescribes the exception
            raise BufferError("a DeviceArray is shared where it is; `.numpy()` copies it to the host")
        self.span.owner.lend()
        with self.device:
            if stream != NO_ORDERING:
                core().Stream.from_handle(stream or LEGACY_STREAM).wait(self.stream.core)
            # An empty slice may start past the end of its memory, where the driver could not name the device.
            address = self.address if self.nbytes else self.span.owner.address
            buffer = core().Buffer.from_handle(address, self.nbytes, owner=self)
            return _view_class().from_buffer(buffer, self.shape, dtype=self.dtype).__dlpack__(max_version=max_version)


def is_device_array(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)


def copy_of(value: Any, stream: Stream) -> DeviceArray:
    """Copies another library's array, and waits. The caller may then reuse that, on any stream."""
    kind, ordinal = value.__dlpack_device__()
    if kind == CUDA and ordinal != stream.device.ordinal:
        message = f"the array is on CUDA device {ordinal}, not {stream.device.ordinal}"
        raise Error(message, f"move it there first, or compile with `device={ordinal}`")
    with stream.device:
        try:
            view = _view_class().from_dlpack(value, stream.handle or LEGACY_STREAM)
        except (BufferError, RuntimeError, TypeError) as error:
            raise Error(f"the array cannot be shared: {error}", "pass a plain, detached copy of it") from None
    try:
        shape, strides, dtype = view.shape, view.strides, view.dtype
    except (NotImplementedError, TypeError, ValueError) as error:
        raise Error(f"the array's type is not supported: {error}", "convert it to float32 or int32") from None
    for axis, size in enumerate(shape if strides and prod(shape) else ()):
        if size > 1 and strides[axis] != prod(shape[axis + 1 :]):
            raise Error("the device array is not contiguous", "pass a contiguous copy of it")
    try:
        return DeviceArray.copied(stream, [Span(view, view.ptr, prod(shape) * dtype.itemsize)], shape, dtype)
    finally:
        stream.synchronize()
