"""Holds a lane against the interpreter, and finds the first statement that differs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lanec.ir.errors import Error
from lanec.ir.formats import FORMATS
from lanec.ir.graph import StepGraph, Tensor
from lanec.ir.target import find_target

from ..lane import Lane
from ..model import Model
from ..options import whole
from ..progress import progress
from ..sequence import Sequence as Running
from .capture import capturing
from .folding import place
from .workload import random_tokens

LENGTH = 36  # tokens: more than a page
CONTEXT = 64
# A last bit that differs can round a cached value the other way. Compiled products with quantised weights round
# their inputs to 8 bits, which the interpreter does not.
CACHE_TOLERANCES = {"f32": 1e-4, "f16": 5e-3, "q8_0": 5e-2}
QUANTISED_TOLERANCE = 0.15

Values = dict[str, np.ndarray]
Trace = dict[int, Values]  # by position: results, intermediates and, at the last, state


def default_tolerance(model: Model) -> float:
    matrices = {(x.transposed or x).format for x in model.sources.values() if len(x.shape) > 1}
    formats = {model.options.quant} if model.options.quant else matrices
    quantised = any(name in FORMATS and FORMATS[name].quantised for name in formats)
    return QUANTISED_TOLERANCE if quantised else CACHE_TOLERANCES[model.cache_format]


def with_small_context(model: Model, tokens: int) -> Model:
    """The interpreter copies a whole cache for each write."""
    return replace(model, options=replace(model.options, context=min(model.options.context, max(CONTEXT, tokens))))


def verify(
    model: Model,
    tokens: Sequence[int] | None = None,
    tolerance: float | None = None,
    length: int = LENGTH,
    seed: int = 0,
) -> dict[str, Any]:
    """An error is a tensor's largest difference over its largest expected magnitude."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"`tolerance` cannot be {tolerance}", "give a number, 0 or more")
    limit = default_tolerance(model) if tolerance is None else tolerance
    lane = Lane(model)  # as users run it: capturing changes what is fused
    ids = list(tokens or random_tokens(lane, min(whole("length", length, 1, 1 << 24), lane.context), seed))
    checks = [Check("decode", "decode", _decoded, _decoded), Check("prefill, every row", "decode", _rows, _decoded)]
    if "prefill" in lane.steps:
        checks.append(Check("authored prefill", "prefill", _prefilled, _prefilled))
        checks.append(Check("authored prefill against decode", "prefill", _prefilled, _decoded, own=True))
    else:
        checks.append(Check("prefill", "decode", _prefilled, _decoded))
    ours = {way: way(lane, ids) for way in (_prefilled, _rows, _decoded)}
    with progress("Interpreting"):
        interpreter = capturing(replace(model, target=replace(find_target("numpy"), formats=model.target.formats)), "*")
        exact = {way: way(interpreter, ids) for way in {check.expected for check in checks if not check.own}}
    rows, mismatch = [], None
    for check in checks:
        expected = (ours if check.own else exact)[check.expected]
        differences = list(_differences(model.graphs[check.step], ours[check.run], expected))
        error = max((x.error for x in differences), default=0.0)
        rows.append({"name": check.name, "error": error, "ok": error <= limit})
        if error > limit and mismatch is None:
            probe = capturing(model, "*")
            expected = check.expected(probe, ids) if check.own else expected
            inner = _differences(model.graphs[check.step], check.run(probe, ids), expected)
            first = next((x for x in inner if x.error > limit), None)
            found = first or next(x for x in differences if x.error > limit)
            mismatch = {"check": check.name, "only_when_fused": first is None, **found.record()}
    setting = {"target": lane.target, "against": "interpreter", "tokens": len(ids), "tolerance": limit}
    return {"ok": mismatch is None, **setting, "checks": rows, "mismatch": mismatch}


class Check(NamedTuple):
    name: str
    step: str
    run: Callable[[Lane, list[int]], Trace]
    expected: Callable[[Lane, list[int]], Trace]
    own: bool = False  # whether the lane is held against itself


class Difference(NamedTuple):
    name: str
    tensor: Tensor
    position: int
    error: float
    largest: float  # absolute

    def record(self) -> dict[str, Any]:
        origin = self.tensor.op.origin if self.tensor.op else self.tensor.origin
        where = {"place": place(origin), "path": origin.path, "source": origin.span.text.strip()} if origin else {}
        return {"name": self.name, **where, "position": self.position, "error": self.error, "largest": self.largest}


def _values(sequence: Running, returned: Any) -> Values:
    results = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    return {**sequence.captured, **{f"result {index}": x for index, x in enumerate(results)}}


def _decoded(lane: Lane, tokens: list[int]) -> Trace:
    with lane.sequence() as sequence:
        trace = {pos: _values(sequence, sequence.decode(token)) for pos, token in enumerate(tokens)}
        trace[len(tokens) - 1].update(sequence.state)
        return trace


def _rows(lane: Lane, tokens: list[int]) -> Trace:
    with lane.sequence() as sequence:
        values = _values(sequence, sequence.prefill(tokens, all_logits=True))
        return {pos: {name: x[pos] for name, x in values.items()} for pos in range(len(tokens))}


def _prefilled(lane: Lane, tokens: list[int]) -> Trace:
    with lane.sequence() as sequence:
        return {len(tokens) - 1: {**_values(sequence, sequence.prefill(tokens)), **sequence.state}}


def _differences(graph: StepGraph, found: Trace, expected: Trace) -> Iterator[Difference]:
    """By position, and then in the order in which the step computes them."""
    tensors = {**graph.bindings, **{f"result {index}": x for index, x in enumerate(graph.outputs)}}
    tensors |= {op.output.storage.name: op.output for op in graph.ops if op.kind == "write"}
    order: Mapping[Tensor, int] = {op.output: index for index, op in enumerate(graph.ops)}
    names = sorted(tensors, key=lambda name: order.get(tensors[name], -1))
    for pos, values in found.items():
        for name in names:
            if name not in values or name not in expected[pos]:
                continue
            a, b = values[name], expected[pos][name]
            if np.shape(a) == np.shape(b):
                yield Difference(name, tensors[name], pos, *_error(a, b))
            elif name not in graph.bindings:  # two steps may bind one name to unlike things
                yield Difference(name, tensors[name], pos, math.inf, math.inf)


def _error(found: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    a, b = (np.asarray(x, np.float64).reshape(-1) for x in (found, expected))
    unlike = (a != b) & ~(np.isnan(a) & np.isnan(b))
    if not unlike.any():
        return 0.0, 0.0
    largest, scale = float(np.abs(a[unlike] - b[unlike]).max()), float(np.abs(b[np.isfinite(b)]).max(initial=0))
    return (largest / scale, largest) if scale and math.isfinite(largest) else (math.inf, largest)
