"""Records what Python does to symbolic tensors as a `StepGraph`, through the language's own operators and built-ins."""

from __future__ import annotations

import hashlib
import linecache
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType

import numpy as np

from lanec.ir.builder import MAX_RUNTIME_ELEMENTS, check_shape
from lanec.ir.errors import Error, Origin, Span
from lanec.ir.graph import DType, Op, Score, StepGraph, Tensor

from .scope import Frame, Scope
from .statements import Runner
from .steps import Draft, assemble
from .values import Value

STEP = "trace"
CONTEXT = 1  # a trace has no positions
_LIBRARIES = (str(Path(__file__).parents[1] / folder) for folder in ("lang", "lanes", "lanec", "ops.py"))
NOT_THE_USER = (*_LIBRARIES, str(Path(np.__file__).parent))


class _Current(threading.local):
    def __init__(self) -> None:
        self.slot: list[Recording] = []

    @property
    def recording(self) -> Recording | None:
        return self.slot[0] if self.slot else None


current = _Current()


def python_origin() -> Origin:
    """The innermost line that is not ours or NumPy's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(NOT_THE_USER):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    text = linecache.getline(file, line).rstrip()
    indent = len(text) - len(text.lstrip())
    return Origin(Span(file, line, indent + 1, len(text) - indent, text))


class Recording:
    """The ops of one trace. It belongs to the thread that began it."""

    def __init__(self) -> None:
        if current.recording:
            raise Error("a trace is already open in this thread", "end or abort it first", python_origin())
        self._runner = Runner({})
        self._frame = Frame(Scope())
        self.emitter = self._runner.emitter
        self.params: list[Tensor] = []
        self.names: dict[str, None] = {}  # of what the user called, in order
        self.watcher: Callable[[object], None] | None = None  # is shown each new value
        self._slot = current.slot
        self._slot.append(self)

    def close(self) -> None:
        """From any thread."""
        if self in self._slot:
            self._slot.clear()

    def parameter(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        check_shape(shape, MAX_RUNTIME_ELEMENTS)
        self.params.append(Tensor(f"input{len(self.params)}", shape, dtype, "parameter", origin=python_origin()))
        return self.params[-1]

    def record(self, name: str, add_ops: Callable[[], Value]) -> Value:
        """An error takes the user's line, and leaves no op behind."""
        origin = self.emitter.origin = python_origin()
        count, depth = len(self.emitter.ops), self._runner.depth
        try:
            value = add_ops()
        except Error as error:
            self.emitter.ops[count:], self._runner.depth = [], depth
            raise error.at(origin) from None
        if name:
            self.names[name] = None
        return value

    def built_in(self, name: str, positional: list[Value], keywords: dict[str, Value]) -> Value:
        site = self.emitter.origin.span
        return self._runner.call(self._runner.built_in(name), positional, keywords, site, self._frame)

    def graph(self, outputs: Sequence[Tensor]) -> StepGraph:
        return assemble(Draft(STEP, self.params, [], self.emitter.ops, list(outputs), {}), [], {}, CONTEXT)


def signature_of(graph: StepGraph, types: Iterable[object]) -> str:
    """Equal for graphs that compute alike on arrays of these types, wherever they were written."""
    digest = hashlib.sha256(repr(list(types)).encode())
    for part in _parts(graph.params, graph.ops, graph.outputs):
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:32]


def _parts(params: Sequence[Tensor], ops: Sequence[Op], outputs: Sequence[Tensor]) -> Iterator[bytes]:
    numbers = {x: number for number, x in enumerate([*params, *(op.output for op in ops)])}
    yield repr(([x.type for x in params], [numbers[x] for x in outputs])).encode()
    for op in ops:
        yield repr((op.kind, [numbers[x] for x in op.inputs], list(op.attrs))).encode()
        for value in op.attrs.values():
            if isinstance(value, Score):
                yield from _parts(value.params, value.ops, [value.result])
            else:
                yield value if isinstance(value, bytes) else repr(value).encode()
