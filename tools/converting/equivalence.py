"""Whether two lifted programs compute the same, given the same weights. Names play no part."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from lanec.ir.constants import derive
from lanec.ir.graph import Op, StepGraph, Tensor
from lanec.ir.interpreter import Constants
from lanec.ir.structure import attributes

ROUNDING = 2e-6  # a file holds its settings as f32, and constants are computed from those
WORDING = ("message", "hint")


def difference(first: Mapping[str, StepGraph], second: Mapping[str, StepGraph]) -> str | None:
    """The place in the first where they part, or none."""
    if lacking := sorted(first.keys() ^ second.keys()):
        return f"in the step `{lacking[0]}`"
    for name, graph in first.items():
        ours, theirs = _results(graph), _results(second[name])
        if len(ours) != len(theirs):
            return f"in the step `{name}`"
        if differing := _first_differing([*zip(ours, theirs, strict=True)], graph, second[name]):
            return f"at {differing.origin}" if differing.origin else f"in the step `{name}`"
    return None


def _results(graph: StepGraph) -> list[Tensor]:
    return [*graph.outputs, *(op.output for op in graph.ops if op.writes)]


def _first_differing(pending: list[tuple[Tensor, Tensor]], first: StepGraph, second: StepGraph) -> Tensor | None:
    seen, constants, weighted = set(), Constants(_no_weights), dict[Tensor, bool]()

    def is_plain(x: Tensor) -> bool:
        return x.role == "constant" and not derive(x, weighted, lambda y, parts: bool(y.sources) or any(parts))

    while pending:
        if (pair := pending.pop()) in seen:
            continue
        seen.add(pair)
        x, y = pair
        if (x.shape, x.dtype, x.role, bool(x.sources)) != (y.shape, y.dtype, y.role, bool(y.sources)):
            return x
        if is_plain(x) and is_plain(y):
            if not np.allclose(constants[x], constants[y], ROUNDING * (x.dtype == "f32"), 1e-20, equal_nan=True):
                return x
        elif x.op and y.op and _same_primitive(x.op, y.op):
            pending += zip(x.op.inputs, y.op.inputs, strict=True)
        elif x.op or y.op or bool(x.initial) != bool(y.initial):
            return x
        elif x.initial and y.initial:
            pending.append((x.initial, y.initial))
        elif x in first.params and (x, y) not in zip(first.params, second.params, strict=False):
            return x
    return None


def _same_primitive(first: Op, second: Op) -> bool:
    alike = type(first) is type(second) and len(first.inputs) == len(second.inputs)
    return alike and _close(attributes(first, WORDING), attributes(second, WORDING))


def _close(x: object, y: object) -> bool:
    if isinstance(x, float) and isinstance(y, float):
        return bool(np.isclose(x, y, ROUNDING, 0))
    if isinstance(x, list | tuple) and isinstance(y, list | tuple):
        return len(x) == len(y) and all(map(_close, x, y))
    return bool(x == y)


def _no_weights(tensor: Tensor) -> NoReturn:
    raise AssertionError(f"`{tensor.name}` is no plain constant")
