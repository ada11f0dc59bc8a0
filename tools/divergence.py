"""Finds where a program diverges from a reference that was written another way.

The interpreter's values are compared with the reference's where a layer of the same path begins and ends. Between those
places, a value agrees if the reference computes the same numbers anywhere, in any order. A value that agrees clears all
that it was computed from, so two layers that share a name but not a meaning mislead nobody. The first value that
differs and is not cleared names the layer, and the lines behind it that are not cleared are the suspects.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from lanec.ir.graph import Op, StepGraph, Tensor
from lanec.ir.interpreter import Constants, interpret
from lanec.ir.lengths import flag_name, thresholds_of
from lanec.ir.ops import Check, View, Write
from lanec.lanes.model.model import Model
from lanec.weights.names import aliases

from .reference import Ends, Reference
from .repeats import grouped
from .runs import Difference, error_of, line_of, result_name

MARGIN = 10  # a fault may be this much smaller where it starts than it is in the logits
LOOKED_INTO = 6  # values that differ; all that leads up to them is kept in memory


def find_divergence(model: Model, reference: Reference, tokens: list[int], tolerance: float) -> dict[str, Any] | None:
    """The first line that diverges; none if the program itself agrees, on its stored weights and with caches in f32."""
    graph = row_graph(model)
    logits = graph.outputs[0]
    expected = _counterparts(graph, reference.layers(tokens))
    expected[logits] = [reference.logits(tokens)]
    values = _interpreted(model, tokens, expected)
    compared = {x: nearest for x in values if (nearest := _nearest(x, values[x], expected[x], tolerance))}
    if logits not in compared or compared[logits].error <= tolerance:
        return None
    limit = min(tolerance, compared[logits].error / MARGIN)
    agreeing = [x for x, difference in compared.items() if difference.error <= limit]
    cleared = _behind(graph, agreeing)
    differing = [x for x in compared if x not in cleared][:LOOKED_INTO]
    unsure = _behind(graph, differing) - cleared - set(differing)
    inner = _interpreted(model, tokens, filter(_comparable, unsure))
    cleared |= _behind(graph, _computed_too(inner, reference, tokens, limit))
    first = next((x for x in compared if x not in cleared), logits)
    unsure = _behind(graph, [first]) - cleared
    lines = grouped((op for op in graph.ops if op.output in unsure), lambda op: str(op.origin))
    origins = [ops[0].origin for ops in sorted(lines, key=_only_prepares)]
    suspects = [line_of(origin) for origin in origins]
    record = compared[first]._replace(name=_name(graph, first)).record()
    if first is logits and origins:  # no layer's ends narrow it down
        record["path"] = origins[0].path
    return {**record, **next(iter(suspects), {}), "suspects": suspects[1:]}


def row_graph(model: Model) -> StepGraph:
    """The step that gives a row for each token."""
    graphs = model.lifted.graphs
    return graphs["decode" if "decode" in graphs else "encode"]


def _comparable(x: Tensor) -> bool:
    return x.role == "activation" and x.dtype == "f32"


def enclosing(path: str) -> set[str]:
    """A path, and those of the layers around it."""
    return set(accumulate(path.split("."), "{}.{}".format))


def _counterparts(graph: StepGraph, layers: Mapping[str, Ends]) -> dict[Tensor, list[np.ndarray]]:
    """For each value that enters or leaves a layer, what enters or leaves the reference's."""

    def ends(path: str) -> Ends:
        return next((layers[name] for name in aliases(path) if path and name in layers), Ends([], []))

    found: dict[Tensor, list[np.ndarray]] = defaultdict(list)
    for op in graph.ops:
        if _comparable(x := op.output):
            maker = enclosing(op.origin.path)
            readers = [enclosing(reader.origin.path) for reader in graph.users.get(x, ())]
            for path in {path for reader in readers for path in maker - reader}:
                found[x] += ends(path).outputs
            for path in {path for reader in readers for path in reader - maker}:
                found[x] += ends(path).inputs
    return dict(found)


def _interpreted(model: Model, tokens: list[int], tensors: Iterable[Tensor]) -> dict[Tensor, np.ndarray]:
    """Each of these values, with a row for each token, in the order in which they are computed."""
    kept, rows = set(tensors), defaultdict(list)
    constants, state = Constants(lambda x: model.declared_sources[x].values()), dict[str, np.ndarray]()
    for threshold in thresholds_of((graph := row_graph(model)).tensors):
        state[flag_name(threshold)] = np.array(len(tokens) > threshold, np.int32)

    def watch(x: Tensor, value: np.ndarray) -> None:
        if x in kept:
            rows[x].append(value)

    if graph.name == "encode":
        interpret(graph, (np.asarray(tokens),), constants, state, watch)
        return {x: whole for x, (whole,) in rows.items() if x.shape[:1] == graph.params[0].shape}
    for pos, token in enumerate(tokens):
        interpret(graph, (np.asarray(token), np.asarray(pos)), constants, state, watch)
    return {x: np.stack(each) for x, each in rows.items()}


def _nearest(x: Tensor, ours: np.ndarray, candidates: list[np.ndarray], tolerance: float) -> Difference | None:
    """The difference from the most alike candidate, at the first position at which the error is plain."""
    rows = ours.reshape(len(ours), -1)
    layouts = [each for theirs in candidates if theirs.size == ours.size for each in _by_token(theirs, len(ours))]
    if not layouts:
        return None
    theirs = min(layouts, key=lambda each: error_of(rows, each))
    errors = [error_of(a, b)[0] for a, b in zip(rows, theirs, strict=True)]
    position = next(pos for pos, error in enumerate(errors) if error >= min(tolerance, max(errors)))
    return Difference(x.name, x, position, *error_of(rows, theirs))


def _by_token(array: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """The array with a row for each token, for each axis of the right length."""
    for axis, size in enumerate(array.shape):
        if size == count:
            yield np.moveaxis(array, axis, 0).reshape(count, -1)


def _behind(graph: StepGraph, values: Iterable[Tensor]) -> set[Tensor]:
    """These values and all that they were computed from, at this position and at earlier ones."""
    last_written = {op.output.storage: op.output for op in graph.ops if op.writes}
    seen, pending = set(), list(values)
    while pending:
        if (x := pending.pop()) not in seen:
            seen.add(x)
            pending += x.op.inputs if x.op else [last_written[x]] if x in last_written else []
    return seen


def _computed_too(
    values: Mapping[Tensor, np.ndarray], reference: Reference, tokens: list[int], limit: float
) -> list[Tensor]:
    """The values that the reference computes: for all tokens at once, or for each in a loop over time."""
    sought: dict[int, dict[Tensor, list[np.ndarray]]] = defaultdict(dict)  # by size: the parts that are still missing
    for x, value in values.items():
        if np.ptp(value) > 0:  # a value that is the same all over could match by chance
            sought[value.size][x] = [np.sort(value, axis=None)]
            sought[value[0].size][x] = [np.sort(row, axis=None) for row in value]
    found = []

    def see(array: np.ndarray) -> None:
        if alike := sought.get(array.size):
            theirs = np.sort(array, axis=None)
            for x, parts in list(alike.items()):
                while parts and error_of(parts[0], theirs)[0] <= limit:
                    del parts[0]
                if not parts:
                    found.append(x)
                    del alike[x]

    reference.watch(tokens, see)
    return found


def _only_prepares(ops: list[Op]) -> bool:
    """A line that only makes constants, views or copies is suspected last."""
    return all(op.output.role != "activation" or isinstance(op, View | Check | Write) for op in ops)


def _name(graph: StepGraph, x: Tensor) -> str:
    """A value's name; empty if the program never names it."""
    names = (name for name, bound in graph.bindings.items() if bound is x)
    return next(names, result_name(0) if x is graph.outputs[0] else "")
