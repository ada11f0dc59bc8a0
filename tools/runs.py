"""The ways to run tokens through a lane, and the differences between what two runs gave."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from lanec.base.errors import Origin
from lanec.ir.graph import StepGraph, Tensor
from lanec.lanes.lane import Lane
from lanec.lanes.state.sequence import Sequence

from .repeats import place

Values = dict[str, np.ndarray]
Run = dict[int, Values]  # by position: results, intermediates and, at the last, state


class Difference(NamedTuple):
    name: str
    tensor: Tensor
    position: int
    error: float
    largest: float  # absolute

    def record(self) -> dict[str, Any]:
        origin = self.tensor.op.origin if self.tensor.op else self.tensor.origin
        where = {**line_of(origin), "path": origin.path} if origin else {}
        return {"name": self.name, **where, "position": self.position, "error": self.error, "largest": self.largest}


def line_of(origin: Origin) -> dict[str, str]:
    return {"place": place(origin), "source": origin.span.text.strip()}


def result_name(index: int) -> str:
    return f"result {index}"


def decoded(lane: Lane, tokens: list[int]) -> Run:
    with lane.sequence() as sequence:
        sequence.expect(min(len(tokens), lane.context))  # so that it computes what one forward pass does
        run = {pos: _values(sequence, sequence.decode(token)) for pos, token in enumerate(tokens)}
        run[len(tokens) - 1].update(sequence.state)
        return run


def every_row(lane: Lane, tokens: list[int]) -> Run:
    with lane.sequence() as sequence:
        values = _values(sequence, sequence.prefill(tokens, all_logits=True))
        return {pos: {name: x[pos] for name, x in values.items()} for pos in range(len(tokens))}


def prefilled(lane: Lane, tokens: list[int]) -> Run:
    with lane.sequence() as sequence:
        return {len(tokens) - 1: {**_values(sequence, sequence.prefill(tokens)), **sequence.state}}


def called(lane: Lane, step: str, calls: Iterable[tuple[Any, ...]]) -> Run:
    """Each call on a sequence of its own. A call's number stands for a position."""
    run = {}
    for number, arguments in enumerate(calls):
        with lane.sequence() as sequence:
            run[number] = _values(sequence, sequence.call(step, *arguments))
            run[number].update(sequence.state if lane.written[step] != "none" else {})
    return run


def packed(lane: Lane, step: str, calls: Iterable[tuple[Any, ...]]) -> Run:
    return dict(enumerate(map(_results, lane.call(step, calls))))


def _values(sequence: Sequence, returned: Any) -> Values:
    return {**sequence.captured, **_results(returned)}


def _results(returned: Any) -> Values:
    results = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    return {result_name(index): x for index, x in enumerate(results)}


def differences(graph: StepGraph, found: Run, expected: Run) -> Iterator[Difference]:
    """How two runs differ: by position, and then in the order in which the step computes the values."""
    tensors = {**graph.bindings, **{result_name(index): x for index, x in enumerate(graph.outputs)}}
    tensors |= {op.output.storage.name: op.output for op in graph.ops if op.writes}
    order: Mapping[Tensor, int] = {op.output: index for index, op in enumerate(graph.ops)}
    names = sorted(tensors, key=lambda name: order.get(tensors[name], -1))
    for pos, values in found.items():
        for name in names:
            if name not in values or name not in expected[pos]:
                continue
            a, b = values[name], expected[pos][name]
            if np.shape(a) == np.shape(b):
                yield Difference(name, tensors[name], pos, *error_of(a, b))
            elif name not in graph.bindings:  # two steps may bind one name to unlike things
                yield Difference(name, tensors[name], pos, math.inf, math.inf)


def error_of(found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """The largest difference: over the largest expected magnitude, and as it is."""
    a, b = (np.asarray(x, np.float64).reshape(-1) for x in (found, expected))
    unlike = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not unlike.any():
        return 0.0, 0.0
    largest, scale = float(np.abs(a[unlike] - b[unlike]).max()), float(np.abs(b[np.isfinite(b)]).max(initial=0))
    return (largest / scale, largest) if scale and math.isfinite(largest) else (math.inf, largest)
