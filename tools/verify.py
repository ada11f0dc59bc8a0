"""Holds a lane against the interpreter or another implementation, and finds the first statement that differs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lanec.base.checks import whole
from lanec.base.errors import Error
from lanec.base.progress import progress
from lanec.ir.formats import FORMATS
from lanec.ir.target import find_target
from lanec.lanes.lane import Lane
from lanec.lanes.model.model import Model

from .capture import capturing
from .divergence import find_divergence
from .reference import Reference
from .runs import Run, decoded, differences, every_row, prefilled, result_name
from .workload import random_tokens

LENGTH = 36  # tokens: more than a page
# A last bit that differs can round a cached value the other way. Compiled matmuls with quantised weights round
# their inputs to 8 bits, which the interpreter does not.
CACHE_TOLERANCES = {"f32": 1e-4, "f16": 5e-3, "q8_0": 5e-2}
QUANTISED_TOLERANCE = 0.15
HALF_TOLERANCE = 5e-2  # where tensor cores round their inputs: bf16 keeps 8 bits, as a q8_0 cache does

Way = Callable[[Lane, list[int]], Run]


class Check(NamedTuple):
    name: str
    step: str
    run: Way
    expected: Way
    own: bool = False  # whether the lane is held against itself


def default_tolerance(model: Model) -> float:
    quantised = any(name in FORMATS and FORMATS[name].rounds_inputs for name in model.matrix_formats)
    if quantised and model.options.precision == "auto":
        return QUANTISED_TOLERANCE
    return max(CACHE_TOLERANCES[_cache_format(model)], HALF_TOLERANCE * _rounds_inputs(model))


def _cache_format(model: Model) -> str:
    """An encoder has no KV cache to round."""
    has_cache = "decode" in model.graphs or any(graph.caches() for graph in model.graphs.values())
    return model.cache_format if has_cache else "f32"


def checked_tolerance(model: Model, tolerance: float | None) -> float:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise Error(f"`tolerance` cannot be {tolerance}", "give a number, 0 or more")
    return default_tolerance(model) if tolerance is None else tolerance


def _rounds_inputs(model: Model) -> bool:
    precision, narrow = model.options.precision, not model.matrix_formats <= {"f32", "i32", "i64"}
    return model.target.tensor_cores and (precision == "half" or (precision == "auto" and narrow))


def verify(
    model: Model,
    tokens: Sequence[int] | None = None,
    tolerance: float | None = None,
    length: int = LENGTH,
    seed: int = 0,
    reference: Reference | None = None,
) -> dict[str, Any]:
    """Compares a lane with the interpreter, or with `reference`. Errors are relative to a tensor's largest value."""
    limit = checked_tolerance(model, tolerance)
    lane = Lane(model)  # as users run it: capturing changes what is fused
    ids = list(tokens or random_tokens(lane, min(whole("length", length, 1, 1 << 24), lane.context), seed))
    checks = _checks(lane)
    ours: dict[Way, Run] = {way: way(lane, ids) for way in (prefilled, every_row, decoded)}
    ways = {check.expected for check in checks if not check.own}
    if reference is None:
        with progress("Interpreting"):
            interpreter = interpreter_of(model)
            exact = {way: way(interpreter, ids) for way in ways}
    else:
        exact = dict.fromkeys(ways, _logits_run(lane, reference, ids))
    rows, mismatch = [], None
    for check in checks:
        expected = (ours if check.own else exact)[check.expected]
        found = list(differences(model.graphs[check.step], ours[check.run], expected))
        error = max((x.error for x in found), default=0.0)
        rows.append({"name": check.name, "error": error, "ok": error <= limit})
        if error > limit and mismatch is None:
            with progress("Looking for the first line that differs"):
                seen = next(x for x in found if x.error > limit).record()
                mismatch = {"check": check.name, **_locate(model, check, ids, limit, reference, seen)}
    against = reference.name if reference else "interpreter"
    setting = {"target": lane.target, "against": against, "tokens": len(ids), "tolerance": limit}
    return {"ok": mismatch is None, **setting, "checks": rows, "mismatch": mismatch}


def _checks(lane: Lane) -> list[Check]:
    checks = [Check("decode", "decode", decoded, decoded), Check("prefill, every row", "decode", every_row, decoded)]
    if "prefill" not in lane.steps:
        return [*checks, Check("prefill", "decode", prefilled, decoded)]
    return [
        *checks,
        Check("authored prefill against decode", "prefill", prefilled, decoded, own=True),
        Check("authored prefill", "prefill", prefilled, prefilled),
    ]


def interpreter_of(model: Model) -> Lane:
    return capturing(replace(model, target=replace(find_target("numpy"), formats=model.target.formats)), "*")


def _logits_run(lane: Lane, reference: Reference, tokens: list[int]) -> Run:
    with progress(f"Running {reference.name}"):
        logits = reference.logits(tokens)
    shapes = [list(port.shape) for port in lane.signature("decode").results]
    if shapes[:1] != [[logits.shape[1]]]:
        message = f"`decode` returns {', '.join(map(str, shapes)) or 'nothing'}, and {reference.name} gives logits"
        raise Error(f"{message} of [{logits.shape[1]}]", "use a language model's program, and the same checkpoint")
    return {pos: {result_name(0): row} for pos, row in enumerate(logits)}


def _locate(
    model: Model, check: Check, tokens: list[int], limit: float, reference: Reference | None, seen: dict[str, Any]
) -> dict[str, Any]:
    """The first value that differs, and the `cause`. `seen` is what differs among the results and the state."""
    if reference and not check.own and (divergence := find_divergence(model, reference, tokens, limit)):
        return {"cause": "program", **divergence}
    probe = capturing(model, "*")
    expected = check.expected(probe if check.own else interpreter_of(model), tokens)
    for difference in differences(model.graphs[check.step], check.run(probe, tokens), expected):
        if difference.error > limit:
            return {"cause": "program" if check.own else "target", **difference.record()}
    return {"cause": "rounding" if reference and not check.own and is_rounded(model) else "fusion", **seen}


def is_rounded(model: Model) -> bool:
    return _cache_format(model) != "f32" or model.options.quant is not None or _rounds_inputs(model)
