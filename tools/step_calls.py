"""Calls of any step but `decode` and `prefill`, with seeded arguments for those that the user leaves out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error, suggest
from lanec.ir.affine import MAX_ROWS, Symbol, evaluate, leaves
from lanec.ir.graph import StepGraph, Tensor
from lanec.ir.interpreter import row_counts
from lanec.ir.ops import Check
from lanec.lanes.lane import Lane
from lanec.lanes.state.arguments import as_arguments, as_array
from lanec.lanes.state.batched import Arguments
from lanec.lanes.tasks.encoder_texts import longest_text

EVERY_COUNT = ""  # as a key of `rows`
TIMED_ROWS = 128
UNCHECKED_IDS = 256  # for a program that takes any number as a token
USUAL_STEPS = ("embed", "score", "encode")


@dataclass(frozen=True)
class StepCalls:
    """What the user has said about the calls."""

    step: str | None = None
    rows: Mapping[str, int] = field(default_factory=dict)  # by the row count's name
    inputs: Mapping[str, Any] = field(default_factory=dict)  # by the parameter's name
    count: int | None = None

    def decodes(self, steps: Iterable[str]) -> bool:
        """Whether the tools should run prefill and decoding, as they do by default where a program has them."""
        if self.step not in (None, "decode", "prefill") or (self.step is None and "decode" not in steps):
            return False
        if self.rows or self.inputs or self.count:
            raise Error("`--rows`, `--input` and `--calls` are not for `decode`", "name another step with `--step`")
        return True

    def chosen(self, lane: Lane) -> str:
        step = self.step or next((name for name in USUAL_STEPS if name in lane.steps), None)
        if step is None and len(lane.steps) > 1:
            raise Error("the program has no step `decode`", f"choose one of {', '.join(lane.steps)} with `--step`")
        lane.signature(step := step or lane.steps[0])
        return step

    def arguments(self, lane: Lane, step: str, usual_rows: int, seed: int = 0) -> Arguments:
        """One call's. `usual_rows` is for the row counts that the user's rows and inputs leave open."""
        graph, random = lane.graphs[step], np.random.default_rng(seed)
        params = {x.name.removeprefix("%"): x for x in graph.params}
        names = [leaf.name for x in graph.params if x.shape for leaf in leaves(x.shape[0]) if isinstance(leaf, Symbol)]
        _check_names(step, "parameter", self.inputs, params)
        _check_names(step, "row count", self.rows.keys() - {EVERY_COUNT}, names)
        given = {params[name]: as_array(name, value, params[name].dtype) for name, value in self.inputs.items()}
        given = {x: np.atleast_1d(value) if x.shape else value for x, value in given.items()}
        counts = dict.fromkeys(names, self.rows.get(EVERY_COUNT, min(usual_rows, longest_text(lane))))
        counts |= {name: rows for name, rows in self.rows.items() if name} | row_counts([*given], [*given.values()])
        counts = {name: whole(name, rows, 1, MAX_ROWS) for name, rows in counts.items()}
        values = [given[x] if x in given else _seeded(graph, x, counts, random) for x in graph.params]
        return as_arguments(step, lane.signature(step).params, values)

    def warmed(self, lane: Lane) -> tuple[str, list[Arguments], dict[str, int]]:
        """The step, the calls to time, which have run once, and each one's row counts. By default they fill a batch."""
        step = self.chosen(lane)
        counts = row_counts(lane.signature(step).params, self.arguments(lane, step, TIMED_ROWS))
        usual = max(1, lane.chunk // max(counts.values())) if counts else 1
        count = usual if self.count is None else whole("calls", self.count, 1, 1 << 16)
        calls = [self.arguments(lane, step, TIMED_ROWS, seed) for seed in range(count)]
        lane.call(step, calls)
        return step, calls, counts


def id_range(graph: StepGraph, param: Tensor) -> range:
    """The values that the step's checks of a parameter let through."""
    checks = [op for op in graph.users.get(param, ()) if isinstance(op, Check)]
    low = max((op.low for op in checks), default=0)
    return range(low, min((op.high + 1 for op in checks), default=low + UNCHECKED_IDS))


def _seeded(graph: StepGraph, param: Tensor, counts: Mapping[str, int], random: np.random.Generator) -> np.ndarray:
    """A whole scalar is more often a place or a size than an id, so it gets its least value."""
    shape = tuple(evaluate(size, counts) for size in param.shape)
    if param.dtype == "f32":
        return random.standard_normal(shape, np.float32)
    ids = id_range(graph, param)
    return random.integers(ids.start, max(ids.stop, ids.start + 1), shape) if shape else np.array(ids.start)


def _check_names(step: str, noun: str, given: Iterable[str], known: Iterable[str]) -> None:
    for name in sorted(set(given) - set(known)):
        hint = suggest(name, known, f"it has {', '.join(dict.fromkeys(known)) or 'none'}")
        raise Error(f"`{step}` has no {noun} `{name}`", hint)
