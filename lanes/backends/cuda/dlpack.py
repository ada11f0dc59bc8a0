"""Arrays on the device, exchanged with other libraries by DLPack, without a copy."""

from __future__ import annotations

import contextlib
import ctypes
import math
import weakref
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lanec.base.errors import Error

from .driver import Device
from .streams import Stream

CUDA, CUDA_MANAGED = 2, 13  # of DLDeviceType
LEGACY_STREAM, NO_ORDERING = 1, -1  # both protocols forbid the handle 0, and write 1 for it
TYPE_CODES = {  # of DLDataTypeCode, with the bits
    **{f"{kind}{bits}": (code, bits) for code, kind in enumerate(("int", "uint")) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
}


class _Tensor(ctypes.Structure):
    """DLTensor, with which a DLManagedTensor starts."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),  # in elements; null for a contiguous array
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule: object) -> _Tensor:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return _Tensor.from_address(signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


class DeviceArray:
    """A contiguous array, whose values are there for work that is queued on `stream`."""

    def __init__(
        self,
        memory_owner: object,
        address: int,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        device: Device,
        stream: Stream,
    ) -> None:
        self._memory_owner = memory_owner
        self.address = address
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.device = device
        self.stream = stream

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype}{list(self.shape)} on {self.device.name})"

    def numpy(self) -> np.ndarray:
        """Waits, and gives a copy on the host."""
        return self.stream.receive(self.address, self.nbytes).result().view(self.dtype).reshape(self.shape)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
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
        """Gives the unversioned capsule, which the protocol allows for any `max_version`."""
        if copy or dl_device not in (None, self.__dlpack_device__()):  # the protocol prescribes the exception
            raise BufferError("a DeviceArray is shared where it is; `.numpy()` copies it to the host")
        if stream != NO_ORDERING:
            Stream(self.device, stream or LEGACY_STREAM).follow(self.stream)
        # NumPy makes the capsule, from a view that is never read, because its deleter is in C: one in Python
        # could not run during an exception or at exit. The view keeps this array alive.
        view = {"version": 3, "shape": self.shape, "typestr": f"<u{self.dtype.itemsize}", "data": (self.address, False)}
        capsule = np.asarray(SimpleNamespace(__array_interface__=view, owner=self)).__dlpack__()
        tensor = _tensor_in(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = TYPE_CODES[self.dtype.name][0]
        return capsule


def is_device_array(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)


def from_dlpack(value: Any, stream: Stream) -> DeviceArray:
    """Shares another library's array. Work that is queued on `stream` from now on sees its values."""
    if not is_device_array(value):
        raise Error(f"a {type(value).__name__} is not an array on a CUDA device", "pass one that supports DLPack")
    kind, ordinal = value.__dlpack_device__()
    if kind == CUDA and ordinal != stream.device.ordinal:
        raise Error(f"the array is on CUDA device {ordinal}, not {stream.device.ordinal}", "move it there first")
    try:
        capsule = value.__dlpack__(stream=stream.handle or LEGACY_STREAM)
    except (BufferError, RuntimeError) as error:
        raise Error(f"the array cannot be shared: {error}", "pass a plain, detached copy of it") from None
    tensor = _tensor_in(capsule)
    names = {(*code, 1): name for name, code in TYPE_CODES.items()}
    if (name := names.get((tensor.code, tensor.bits, tensor.lanes))) is None:
        raise Error(
            f"the array has DLPack's type {tensor.code} of {tensor.bits} bits", "convert it to float32 or int32"
        )
    dtype = np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)  # it is slow to import
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if tensor.strides and math.prod(shape):
        for axis, size in enumerate(shape):
            if size > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise Error("the device array is not contiguous", "pass a contiguous copy of it")
    # The capsule is kept whole, so its own destructor calls the lender's deleter.
    array = DeviceArray(capsule, tensor.data + tensor.byte_offset, shape, dtype, stream.device, stream)
    weakref.finalize(array, _give_back, capsule, stream).atexit = False
    return array


def _give_back(capsule: object, stream: Stream) -> None:
    """Holds the capsule until the stream is done with its memory, which the lender may reuse at once."""
    with contextlib.suppress(Error):  # a broken context reports that to the next call that has a caller
        stream.synchronize()
