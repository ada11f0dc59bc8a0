"""A handle: a trace that can be run again on new arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from operator import call
from time import perf_counter
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.ir.graph import NUMPY_TYPES
from lanec.ir.target import Target
from lanec.lanes.backends.optional import DeviceArrays, NotContiguous
from lanec.lanes.loading import chosen_target
from lanec.lanes.model import options as checked
from lanec.lang.trace.array_types import F64, I32, I64, Bounds, as_numpy, held_as, limits, numpy_type, short_name
from lanec.lang.trace.casts import tensor_as
from lanec.lang.trace.recording import CONTEXT, Recording, python_origin, signature_of
from lanec.lang.trace.traced import HostScalar, Traced

from .compiled import ArrayType, capable_target, compiled_trace

DLPACK_HOST = (1, 3, 11)  # the CPU, and memory that CUDA or ROCm has pinned


def settings(
    target: str, threads: int | None, stream: Any, device_results: bool, device: int | None = None
) -> tuple[Target, checked.Options]:
    found = chosen_target(target, device)
    checked.check_device_options(found, stream, device_results)
    count, device = checked.thread_count(threads), checked.device_index(found, device)
    where = {"device": device, "stream": stream, "device_results": device_results}
    return found, checked.Options(CONTEXT, count, 1, None, "f32", (), (), precision="full", **where)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic | float | Traced) or hasattr(value, "__dlpack__")


def is_float(value: object) -> bool:
    """Whether it is a Python float, which takes the type of what it meets. An `np.float64` does not."""
    return isinstance(value, float) and not isinstance(value, np.generic)


def readable(value: Any) -> Any:
    """The value as a NumPy array, unless it lies on a device."""
    if isinstance(value, Traced):
        return value.numpy()
    on_device = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in DLPACK_HOST
    return value if on_device else as_numpy(value)


def type_of(array: Any) -> ArrayType:
    return ArrayType(tuple(map(int, array.shape)), _dtype_of(array.dtype))


@cache
def _dtype_of(dtype: Any) -> np.dtype:
    """NumPy's type for any library's. It is cached because NumPy takes microseconds to print one."""
    return numpy_type(dtype if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2])


def _is_wide(target: Target) -> bool:
    """Whether integers come and go in 64 bits. A device is slow with them, so there they are narrowed."""
    return "i64" in target.dtypes and not target.on_device


def traced_input(recording: Recording, value: Any, target: Target) -> Traced:
    """A target that is not wide takes integers that fit in 32."""
    if is_float(value):
        return HostScalar(float(value), recording.feed.add())
    shape, dtype = type_of(readable(value))
    low, high = limits(dtype)
    most = limits(I64 if _is_wide(target) else I32)
    bounds = Bounds(max(low, most.low), min(high, most.high))
    return Traced(recording.parameter(shape, held_as(dtype, bounds), recording.feed.add()), dtype, bounds)


class Handle:
    """Call it with arrays like those that were traced, in their order, and then the other buffers that it stores to."""

    def __init__(
        self,
        recording: Recording,
        inputs: Sequence[Traced],
        outputs: Sequence[Traced],
        where: tuple[Target, checked.Options],
        stores: Sequence[int] = (),
    ) -> None:
        """Closes the recording. The last outputs are stored, each in the argument that `stores` names."""
        began, (target, options) = perf_counter(), where
        writes_i64 = _is_wide(target)  # otherwise the host widens a result
        tensors = [tensor_as(x, "i64") if x.dtype == I64 and writes_i64 else x.tensor for x in outputs]
        recording.close()
        self.graph = graph = recording.graph(tensors)
        given = {x.tensor: x.dtype for x in inputs if not isinstance(x, HostScalar)}
        dtypes = [*(given.get(x, np.dtype(NUMPY_TYPES[x.dtype])) for x in graph.params), *(x.dtype for x in outputs)]
        self.signature = signature_of(graph, map(short_name, dtypes))
        target = capable_target(graph, target, options)
        self._compiled, self.cache_hit = compiled_trace(graph, self.signature, dtypes, target, options)
        self.nodes, self.launches = len(graph.ops), self._compiled.launches
        self.fusion = "_".join(recording.names) or "copy"
        self.compile_seconds = perf_counter() - began
        self.last_seconds: float | None = None
        # Given a call's arguments, this finds the handle that is valid now, since what a trace read may change.
        self.renewed: Callable[[Sequence[Any]], Handle] | None = None
        self._inputs = [float if isinstance(x, HostScalar) else ArrayType(x.shape, x.dtype) for x in inputs]
        self._feed = None if recording.feed.is_identity else recording.feed
        self._stores = stores
        self._quick = not stores and not self._compiled.converts

    def __call__(self, *arrays: Any) -> Any:
        alike = [(x.shape, x.dtype) if type(x) is np.ndarray else type(x) for x in arrays] == self._inputs
        args = arrays if alike else self._arguments(arrays)
        handle = self.renewed(args) if self.renewed else self
        began = perf_counter()
        results = handle.execute_alike(arrays) if alike else handle._run(args, arrays)
        self.last_seconds = perf_counter() - began
        return results[0] if len(results) == 1 else tuple(results) or None

    def execute(self, arrays: Sequence[Any]) -> list[Any]:
        return self._run(self._arguments(arrays), arrays)

    def execute_alike(self, arrays: Sequence[Any]) -> list[Any]:
        """The fast path, for floats and NumPy arrays that are known to have the traced shapes and types."""
        if not (self._quick and (direct := self._compiled.direct)):
            return self.execute(arrays)
        began = perf_counter()
        results = [*map(call, self._compiled.allocators)]
        try:
            direct((*(self._feed(arrays) if self._feed else arrays), *results))
        except NotContiguous:
            return self.execute(arrays)
        self.last_seconds = perf_counter() - began
        return results

    def _arguments(self, arrays: Sequence[Any]) -> list[Any]:
        if len(arrays) != (count := max([len(self._inputs), *(place + 1 for place in self._stores)])):
            hint = "pass its inputs in order, then the other buffers that it stores to"
            raise Error(f"this trace takes {count} array(s), not {len(arrays)}", hint, python_origin())
        return [self._argument(place, arrays[place], expected) for place, expected in enumerate(self._inputs)]

    def _argument(self, place: int, value: Any, expected: ArrayType | type[float]) -> Any:
        array = readable(value)
        if not isinstance(array, np.ndarray):
            backend = self._compiled.backend
            if not isinstance(backend, DeviceArrays) or (array := backend.adopt(value)) is value:
                raise Error(f"argument {place} lies on a device", 'copy it to the host, or use `target="cuda"`')
        if not isinstance(expected, ArrayType):
            _check_type(place, array, ArrayType((), array.dtype if array.dtype.kind == "f" else F64))
            return float(np.asarray(array))
        if is_float(value) and expected.dtype.kind == "f":
            array = array.astype(expected.dtype)
        _check_type(place, array, expected)
        return array

    def _run(self, args: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        began, compiled = perf_counter(), self._compiled
        parameters = compiled.prepared(self._feed(args) if self._feed else args)
        results = self._store(parameters, arrays) if self._stores else compiled.run(parameters)
        self.last_seconds = perf_counter() - began
        return results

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
            results[:first] = compiled.finished(results[:first])
        else:
            results = compiled.run(args)
        for index, buffer in buffers.items():
            if results[index] is not buffer:
                buffer[...] = np.asarray(results[index])
        return results[:first]

    def _writes_itself(self, index: int, buffers: dict[int, np.ndarray], args: Sequence[np.ndarray]) -> bool:
        """Whether the kernel may write a buffer in place. If not, the result is copied into it after the run."""
        compiled, buffer = self._compiled, buffers[index]
        plain = buffer.flags.c_contiguous and buffer.dtype == compiled.held[len(args) + index]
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


def _check_type(place: int, array: Any, expected: ArrayType) -> None:
    if (given := type_of(array)) != expected:
        hint = "a handle runs the shapes that were traced; `lanec.jit` traces new ones"
        raise Error(f"argument {place} is {given}, not {expected}", hint, python_origin())
