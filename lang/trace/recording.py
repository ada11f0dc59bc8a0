"""Records what Python does to symbolic tensors as a `StepGraph`, through the language's own operators and built-ins."""

from __future__ import annotations

import hashlib
import linecache
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from lanec.base.errors import Error, Origin, Span
from lanec.ir.builder import MAX_RUNTIME_ELEMENTS, assign_roles, check_shape
from lanec.ir.graph import DType, StepGraph, Tensor
from lanec.ir.ops import Literal
from lanec.ir.structure import structure

from ..scope import Frame, Scope
from ..statements import Runner
from ..steps import assemble
from ..values import Value

STEP = "trace"
WIDE = ("f64", "i64")
CONTEXT = 1  # a trace has no positions
NOT_THE_USER = tuple(f"{folder}/" for folder in (Path(__file__).parents[2], Path(np.__file__).parent))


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


class Feed:
    """What the host computes on each call, to make a graph's parameters from the call's arguments.

    Values are numbered in order. Each is the next argument, or a function of the list of earlier values.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[list[Any]], Any] | None] = []
        self.parameters: list[int] = []

    def add(self, step: Callable[[list[Any]], Any] | None = None) -> int:
        self._steps.append(step)
        return len(self._steps) - 1

    @property
    def is_identity(self) -> bool:
        return not any(self._steps) and len(self._steps) == len(self.parameters)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        given = iter(arguments)
        for step in self._steps:
            values.append(step(values) if step else next(given))
        return [values[number] for number in self.parameters]


class Recording:
    """The ops of one trace. It belongs to the thread that began it."""

    def __init__(self) -> None:
        if current.recording:
            raise Error("a trace is already open in this thread", "end or abort it first", python_origin())
        self._runner = Runner({})
        self._frame = Frame(Scope())
        self.emitter = self._runner.emitter
        self.params: list[Tensor] = []
        self.feed = Feed()
        self.names: dict[str, None] = {}  # of what the user called, in order
        self.on_value: Callable[[Any], None] = lambda _: None  # is shown each new traced value
        self.on_array: Callable[[np.ndarray], None] = lambda _: None  # and each array that is read from outside
        self.in_score = False  # attention's `score` computes in f32, whatever NumPy would promote to
        self._busy = False
        self._slot = current.slot
        self._slot.append(self)

    def close(self) -> None:
        """Ends the recording. Any thread may call this."""
        if self in self._slot:
            self._slot.clear()

    def parameter(self, shape: tuple[int, ...], dtype: DType, source: int) -> Tensor:
        """`source` is its value's number in the feed."""
        check_shape(shape, MAX_RUNTIME_ELEMENTS)
        self.params.append(Tensor(f"input{len(self.params)}", shape, dtype, "parameter", origin=python_origin()))
        self.feed.parameters.append(source)
        return self.params[-1]

    def feed_literals(self, literals: Collection[Literal]) -> None:
        """Makes literals into parameters, so that the code does not depend on their values."""
        for op in literals:
            op.output.op, op.output.role = None, "parameter"
            self.params.append(op.output)
            self.feed.parameters.append(self.feed.add(partial(_given, op.value)))
        self.emitter.ops[:] = [op for op in self.emitter.ops if op.output.op]
        assign_roles(self.emitter.ops)

    def record(self, name: str, add_ops: Callable[[], Value]) -> Value:
        """An error takes the user's line, and leaves no op behind. Operations made of others count as one."""
        if self._busy:
            return add_ops()
        origin = self.emitter.origin = python_origin()
        count, depth, self._busy = len(self.emitter.ops), self._runner.depth, True
        try:
            value = add_ops()
        except Error as error:
            self.emitter.ops[count:], self._runner.depth = [], depth
            raise error.at(origin) from None
        finally:
            self._busy = False
        if name:
            self.names[name] = None
        return value

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """The user's `score` function runs inside the operation that was given it."""
        self._busy, self.in_score = False, True
        try:
            yield
        finally:
            self._busy, self.in_score = True, False

    def built_in(self, name: str, /, *positional: Value, **keywords: Value) -> Value:
        site = self.emitter.origin.span
        return self._runner.call(self._runner.built_in(name), list(positional), keywords, site, self._frame)

    def graph(self, outputs: Sequence[Tensor]) -> StepGraph:
        draft = StepGraph(STEP, tuple(self.params), (), tuple(self.emitter.ops), tuple(outputs), CONTEXT)
        return assemble(draft, [], {})


def _given(value: np.ndarray, _: object) -> np.ndarray:
    return value


def signature_of(graph: StepGraph, types: Iterable[object] = (), literals: bool = True) -> str:
    """Equal for graphs that compute alike on arrays of these types, wherever they were written."""
    ops = structure(graph.params, graph.ops, graph.outputs, ignored=["data"])  # which fixes each literal's length
    digest = hashlib.sha256(repr((list(types), [x.type for x in graph.params], ops)).encode())
    for op in graph.ops:
        if literals and isinstance(op, Literal):
            digest.update(op.data)
    return digest.hexdigest()[:32]
