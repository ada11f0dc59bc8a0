"""`lanec.trace`: the explicit form of a trace, which runs when it ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from lanec.base.errors import Error
from lanec.lang.trace.casts import cast, operand
from lanec.lang.trace.recording import Recording, current, python_origin
from lanec.lang.trace.traced import Traced

from .handle import Handle, settings, traced_input, type_of, writable
from .watch import Watch


class Trace:
    """A trace, for `with`, or for `begin` and then `end` or `abort`. Nothing runs or is stored before its end."""

    def __init__(
        self,
        *,
        target: str = "cpu",
        threads: int | None = None,
        stream: Any = None,
        device_results: bool = False,
        device: int | None = None,
    ) -> None:
        self._where = settings(target, threads, stream, device_results, device)
        self._recording: Recording | None = None
        self._inputs: list[tuple[Any, Traced]] = []
        self._stores: list[tuple[Any, Traced]] = []
        self._made: list[weakref.ref[Any]] = []
        self._read: list[Callable[[], np.ndarray | None]] = []  # the arrays from outside
        self.handle: Handle | None = None
        self.outputs: tuple[Any, ...] = ()  # the values that were still held at the end, oldest first

    def begin(self) -> Self:
        self._recording, self.handle, self.outputs = Recording(), None, ()
        self._recording.on_value = lambda value: self._made.append(weakref.ref(value))
        # A view may go while its memory stays; but no one can write an array that has its own, once it has gone.
        self._recording.on_array = lambda x: self._read.append(weakref.ref(x) if x.base is None else lambda: x)
        return self

    def input(self, array: Any) -> Traced:
        """A value that stands for the array, and for the one in its place when the handle is called."""
        self._inputs.append((array, traced_input(self._open(), array, self._where[0])))
        self._made.pop()
        return self._inputs[-1][1]

    def store(self, buffer: Any, value: Any) -> None:
        """Writes a value into an array, which may be an input. All reads see the old contents."""
        recording, (shape, dtype), count = self._open(), type_of(writable(buffer)), len(self._made)

        def fitted() -> Traced:
            x = cast(operand(value), dtype)
            return x.like(recording.emitter.spread(x.tensor, shape, "it"))

        self._stores.append((buffer, recording.record("", fitted)))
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
            if read := {id(array): array for reference in self._read if (array := reference()) is not None}:
                handle.renewed = partial(_unless_stale, handle, Watch(list(read.values())))
        finally:
            self.abort()
        self.handle, self.outputs = handle, tuple(handle.execute(arrays))
        for value, result in zip(held, self.outputs, strict=True):
            value.value = result
        return handle

    def abort(self) -> None:
        if self._recording:
            self._recording.close()
        self._recording, self._inputs, self._stores, self._made, self._read = None, [], [], [], []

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


def _unless_stale(handle: Handle, watch: Watch, _: Sequence[Any]) -> Handle:
    """The block cannot run again, and it may have worked out anything from those arrays."""
    if not watch.holds():
        hint = "pass that array through `input`, or trace again"
        raise Error("an array that this trace took as a constant has been written since", hint, python_origin())
    watch.warn_if_slow()
    return handle


def _place(arrays: list[Any], buffer: Any) -> int:
    """A buffer's place among a handle's arguments, to which it is added if it is new."""
    if not any(array is buffer for array in arrays):
        arrays.append(buffer)
    return next(place for place, array in enumerate(arrays) if array is buffer)


trace = Trace
