"""`verify` for steps other than `decode`: an encoder's, or any that the user names."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lanec.base.errors import Error
from lanec.base.progress import progress
from lanec.lanes.lane import Lane
from lanec.lanes.model.model import Model
from lanec.lanes.state.batched import Arguments
from lanec.weights.config import overlay

from .capture import capturing
from .divergence import find_divergence
from .reference import Reference
from .runs import Difference, Run, called, differences, packed, result_name
from .step_calls import StepCalls
from .verify import checked_tolerance, interpreter_of, is_rounded

Finding = tuple[str, list[Difference], dict[str, Any] | None]  # a check's name, what it found, and any mismatch
PACKED_SHARES = (1, 3, 7)  # calls in one batch have the rows that are asked for, a third and a seventh


def verify_steps(
    model: Model, calls: StepCalls, tolerance: float | None, length: int, seed: int, reference: Reference | None
) -> dict[str, Any]:
    """Compares the step that is named, or else every step, as `verify` does `decode`."""
    limit, lane = checked_tolerance(model, tolerance), Lane(model)
    if reference is None:
        steps = [calls.chosen(lane)] if calls.step or calls.inputs or calls.rows else lane.steps
        lengths = [max(1, length // share) for share in PACKED_SHARES]
        batches = {step: [calls.arguments(lane, step, n, seed + n) for n in lengths] for step in steps}
        findings = [each for step in steps for each in _against_interpreter(lane, step, batches[step], limit)]
        first = batches[steps[0]][0]
    else:
        if calls.step not in (None, "encode", "score") or "encode" not in lane.steps or "decode" in lane.steps:
            message = f"{reference.name} can be compared with `decode`, or with an encoder's `encode` and `score`"
            raise Error(message, "leave `--step` out, or verify against the interpreter")
        first = calls.arguments(lane, "encode", length, seed)
        findings = list(_against_reference(lane, first[0].tolist(), reference, limit))
    errors = {name: max((x.error for x in found), default=0.0) for name, found, _ in findings}
    checks = [{"name": name, "error": error, "ok": error <= limit} for name, error in errors.items()]
    mismatch = next(({"check": name, **found} for name, _, found in findings if found), None)
    setting = {"target": lane.target, "against": reference.name if reference else "interpreter", "tolerance": limit}
    rows = max((len(x) for x in first if x.ndim), default=1)
    return {"ok": mismatch is None, **setting, "tokens": rows, "unit": "row", "checks": checks, "mismatch": mismatch}


def _against_interpreter(lane: Lane, step: str, batch: list[Arguments], limit: float) -> Iterator[Finding]:
    model = lane.model
    with progress("Interpreting"):
        exact = called(interpreter_of(model), step, batch)
    for name, run in ((step, called), (f"{step}, packed", packed)):
        found, mismatch = _differences(model, step, run(lane, step, batch), exact), None
        if seen := _first(found, limit):
            with progress("Looking for the first line that differs"):
                captured = called(capturing(model, "*"), step, batch)
            inner = _first(_differences(model, step, captured, exact), limit)
            mismatch = {"cause": "target", **inner} if inner else {"cause": "fusion", **seen}
        yield name, found, mismatch


def _against_reference(lane: Lane, tokens: list[int], reference: Reference, limit: float) -> Iterator[Finding]:
    model = lane.model
    with progress(f"Running {reference.name}"):
        states = reference.logits(tokens)
    found = _differences(model, "encode", packed(lane, "encode", [(tokens,)]), _as_run(states))
    cause = "rounding" if is_rounded(model) else "fusion"
    if mismatch := _first(found, limit):
        with progress("Looking for the first line that differs"):
            divergence = find_divergence(model, reference, tokens, limit)
        mismatch = {"cause": "program", **divergence} if divergence else {"cause": cause, **mismatch}
    yield "encode", found, mismatch
    if "score" in lane.steps and (scores := reference.scores(tokens)) is not None:
        raw = replace(model, config=overlay(model.config, {"pooling.activation": "torch.nn.Identity"}))
        ours = packed(Lane(raw), "score", [(tokens, [0] * len(tokens))])
        found = _differences(raw, "score", ours, _as_run(scores))
        mismatch = _first(found, limit)
        yield "score", found, mismatch and {"cause": "rounding" if is_rounded(model) else "program", **mismatch}


def _differences(model: Model, step: str, found: Run, expected: Run) -> list[Difference]:
    """A lone number, such as a score, may lie near 0 by chance, so its error is relative to at least 1."""
    return [
        x._replace(error=min(x.error, x.largest)) if np.size(expected[x.position][x.name]) == 1 else x
        for x in differences(model.graphs[step], found, expected)
    ]


def _as_run(result: np.ndarray) -> Run:
    return {0: {result_name(0): result}}


def _first(found: list[Difference], limit: float) -> dict[str, Any] | None:
    """A call is no position, so the record has none."""
    return next((x.record() | {"position": None} for x in found if x.error > limit), None)
