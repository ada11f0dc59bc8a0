"""`lanec.trace`: the explicit form of a trace, which runs when it ends."""

from __future__ import annotations

import weakref
from typing import Any, Self

from lanec.ir.errors import Error
from lanec.lang.recording import Recording, current, python_origin
from lanec.lang.traced import Traced, apply, cast

from .handle import Handle, settings, traced_input, type_of, writable


class Trace:
    """Use it in `with`, or call `begin` and then `end` or `abort`. Nothing runs or is stored before its end."""

    def __init__(
        self, *, target: str = "cpu", threads: int | None = None, stream: Any = None, device_results: bool = False
    ) -> None:
        self._where = settings(target, threads, stream, device_results)
        self._recording: Recording | None = None
        self._inputs: list[tuple[Any, Traced]] = []
        self._stores: list[tuple[Any, Traced]] = []
        self._made: list[weakref.ref[Any]] = []
        self.handle: Handle | None = None
        self.outputs: tuple[Any, ...] = ()  # the values that were still held at the end, oldest first

    def begin(self) -> Self:
        self._recording, self.handle, self.outputs = Recording(), None, ()
        self._recording.watcher = lambda value: self._made.append(weakref.ref(value))
        return self

    def input(self, array: Any) -> Traced:
        """A value that stands for the array, and for the one in its place when the handle is called."""
        self._inputs.append((array, traced_input(self._open(), array)))
        self._made.pop()
        return self._inputs[-1][1]

    def store(self, buffer: Any, value: Any) -> None:
        """Writes a value into an array, which may be an input. All reads see the old contents."""
        self._open()
        (shape, name), count = type_of(writable(buffer)), len(self._made)
        fitted = apply(
            "", lambda recording, x: recording.emitter.spread(recording.emitter.tensor(x), shape, "it"), value
        )
        self._stores.append((buffer, fitted if fitted.type == name else cast(fitted, name)))
        del self._made[count:]

    def end(self) -> Handle:
        """Compiles and runs the trace."""
        recording = self._open()
        try:
            held = [value for reference in self._made if (value := reference()) is not None]
            arrays = [array for array, _ in self._inputs]
            places = [_place(arrays, buffer) for buffer, _ in self._stores]
            inputs, stored = ([value for _, value in pairs] for pairs in (self._inputs, self._stores))
            handle = Handle(recording, inputs, [*held, *stored], self._where, places)
        finally:
            self.abort()
        self.handle, self.outputs = handle, tuple(handle.execute(arrays))
        for value, result in zip(held, self.outputs, strict=True):
            value.value = result
        return handle

    def abort(self) -> None:
        if self._recording:
            self._recording.close()
            self._recording.watcher = None
        self._recording, self._inputs, self._stores, self._made = None, [], [], []

    def __enter__(self) -> Self:
        return self.begin()

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._recording and kind is None:
            self.end()
        self.abort()

    def _open(self) -> Recording:
        if self._recording is None:
            raise Error("this trace is not open", "use it in `with`, or call `begin`", python_origin())
        if self._recording is not current.recording:
            raise Error("this trace belongs to another thread", "begin one in this thread", python_origin())
        return self._recording


def _place(arrays: list[Any], buffer: Any) -> int:
    """Its place among a handle's arguments, to which it is added if it is new."""
    if not any(array is buffer for array in arrays):
        arrays.append(buffer)
    return next(place for place, array in enumerate(arrays) if array is buffer)


trace = Trace
