"""A handle: a trace that can be run again on new arrays."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from operator import call
from time import perf_counter
from typing import Any

import numpy as np

from lanec.ir.errors import Error, Notice
from lanec.ir.target import Target, find_target
from lanec.lang.recording import CONTEXT, Recording, python_origin, signature_of
from lanec.lang.traced import HALVES, WEAK, Traced, as_numpy, cast, computed_as, converted, numpy_type, type_name

from .. import options as checked
from ..backends.base import NotContiguous
from ..loading import automatic_target
from .compiled import ArrayType, compiled_trace

DLPACK_HOST = (1, 3, 11)  # the CPU, and memory that CUDA or ROCm has pinned


def settings(target: str, threads: int | None, stream: Any, device_results: bool) -> tuple[Target, checked.Options]:
    found = automatic_target() if target == "auto" else find_target(str(target))
    checked.check_device_options(found, stream, device_results)
    count = checked.thread_count(threads)
    return found, checked.Options(CONTEXT, count, 1, None, "f32", (), (), stream=stream, device_results=device_results)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic | float | Traced) or hasattr(value, "__dlpack__")


def readable(value: Any) -> Any:
    """A NumPy array, unless it lies on a device."""
    if isinstance(value, Traced):
        return value.numpy()
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return np.array(value, np.float32)
    if not hasattr(value, "__dlpack_device__"):
        return np.asarray(value)
    return as_numpy(value) if value.__dlpack_device__()[0] in DLPACK_HOST else value


def type_of(array: Any) -> ArrayType:
    return ArrayType(tuple(map(int, array.shape)), _name_of(array.dtype))


@cache
def _name_of(dtype: Any) -> str:
    """Any library's type. NumPy takes microseconds to spell one."""
    return type_name(str(dtype).rpartition(".")[2])


def traced_input(recording: Recording, value: Any) -> Traced:
    array = readable(value)
    shape, name = type_of(array)
    if isinstance(array, np.ndarray) and array.dtype == np.float64 and array.ndim:
        warnings.warn("float64 arrays are copied to f32 on each call, and computed in f32", Notice, stacklevel=4)
    return Traced(recording, recording.parameter(shape, computed_as(name)), WEAK if isinstance(value, float) else name)


class Handle:
    """Call it with arrays like those that were traced, in their order, and then the other buffers that it stores to."""

    def __init__(
        self,
        recording: Recording,
        inputs: Sequence[Traced],
        outputs: Sequence[Any],
        where: tuple[Target, checked.Options],
        stores: Sequence[int] = (),
    ) -> None:
        """Closes the recording. The last outputs are stored, each in the argument that `stores` names."""
        began, names = perf_counter(), list(recording.names)
        outputs = [cast(x, x.type) if x.type in HALVES else x for x in outputs]
        recording.close()
        types = [ArrayType(x.shape, x.type) for x in (*inputs, *outputs)]
        self.graph = recording.graph([x.tensor for x in outputs])
        self.signature = signature_of(self.graph, types)
        self._compiled, self.cache_hit = compiled_trace(self.graph, self.signature, types, *where)
        self.nodes, self.launches = len(self.graph.ops), self._compiled.launches
        self.fusion = "_".join(names) or "copy"
        self.compile_seconds = perf_counter() - began
        self.last_seconds: float | None = None
        self._stores = stores
        self._plain = None if stores else [(x.shape, x.dtype) for x in inputs]  # arrays that need no more checks

    def __call__(self, *arrays: Any) -> Any:
        alike = [(x.shape, x.dtype) if type(x) is np.ndarray else None for x in arrays] == self._plain
        results = self.execute_alike(arrays) if alike else self.execute(arrays)
        return results[0] if len(results) == 1 else tuple(results) or None

    def execute(self, arrays: Sequence[Any]) -> list[Any]:
        inputs = self._compiled.inputs
        if len(arrays) != (count := max([len(inputs), *(place + 1 for place in self._stores)])):
            hint = "pass its inputs in order, then the other buffers that it stores to"
            raise Error(f"this trace takes {count} array(s), not {len(arrays)}", hint, python_origin())
        args = [self._argument(place, arrays[place], wanted) for place, wanted in enumerate(inputs)]
        began = perf_counter()
        results = self._store(args, arrays) if self._stores else self._compiled.run(args)
        self.last_seconds = perf_counter() - began
        return results

    def execute_alike(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        """For NumPy arrays that are known to have the traced shapes and types."""
        began, compiled = perf_counter(), self._compiled
        if not compiled.direct:
            return self.execute(arrays)
        results = [*map(call, compiled.allocators)]
        try:
            compiled.direct((*arrays, *results))
        except NotContiguous:
            return self.execute(arrays)
        self.last_seconds = perf_counter() - began
        return results

    def _argument(self, place: int, value: Any, wanted: ArrayType) -> Any:
        array = readable(value)
        if not isinstance(array, np.ndarray) and (array := self._compiled.backend.adopt(value)) is value:
            raise Error(f"argument {place} lies on a device", 'copy it to the host, or use `target="cuda"`')
        _check_type(place, array, wanted)
        return converted(array, wanted.name) if isinstance(array, np.ndarray) else array

    def _store(self, args: list[Any], arrays: Sequence[Any]) -> list[Any]:
        compiled, first = self._compiled, len(self._compiled.results) - len(self._stores)
        buffers = {index: writable(arrays[place]) for index, place in enumerate(self._stores, first)}
        for (index, buffer), place in zip(buffers.items(), self._stores, strict=True):
            _check_type(place, buffer, compiled.results[index])
        if compiled.direct:
            results = [
                buffers[index] if index in buffers and self._writes_itself(index, buffers, args) else allocate()
                for index, allocate in enumerate(compiled.allocators)
            ]
            compiled.direct((*args, *results))
        else:
            results = compiled.run(args)
        for index, buffer in buffers.items():
            if results[index] is not buffer:
                buffer[...] = np.asarray(results[index])
        return results[:first]

    def _writes_itself(self, index: int, buffers: dict[int, np.ndarray], args: Sequence[np.ndarray]) -> bool:
        """Otherwise the result is copied, once nothing can fail or read the buffer any more."""
        compiled, buffer = self._compiled, buffers[index]
        plain = buffer.flags.c_contiguous and buffer.dtype == numpy_type(compiled.results[index].name)
        if not plain or compiled.can_fail or sum(np.may_share_memory(buffer, x) for x in buffers.values()) > 1:
            return False
        return all(
            (x.ctypes.data, x.itemsize) == (buffer.ctypes.data, buffer.itemsize)
            and (place, len(args) + index) in compiled.in_place
            for place, x in enumerate(args)
            if np.may_share_memory(buffer, x)
        )

    def __repr__(self) -> str:
        return f"<Handle {self.fusion}: {self.nodes} nodes in {self.launches} launch(es), {self.signature[:8]}>"


def writable(buffer: Any) -> np.ndarray:
    array = readable(buffer) if hasattr(buffer, "__dlpack__") else None
    if not isinstance(array, np.ndarray) or not array.flags.writeable:
        raise Error("cannot store into this buffer", "pass a writable array that lies on the CPU", python_origin())
    return array


def _check_type(place: int, array: Any, wanted: ArrayType) -> None:
    if (given := type_of(array)) != wanted:
        message = f"argument {place} is {given.name}{list(given.shape)}, not {wanted.name}{list(wanted.shape)}"
        raise Error(message, "a handle runs the shapes that were traced; `lanec.jit` traces new ones", python_origin())
