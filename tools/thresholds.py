"""Takes `verify` past each window and threshold in a config, which a few tokens would never reach."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from lanec.base.errors import Error
from lanec.lanes.lane import Lane
from lanec.lanes.model.model import Model
from lanec.weights.config import overlay
from lanec.weights.text_files import bundled

from .reference import Reference
from .runs import error_of
from .step_calls import StepCalls
from .verify import LENGTH, verify
from .verify_steps import verify_steps
from .workload import random_tokens

LONGEST_RUN = 8192  # tokens; the reference holds a score for each pair


class Threshold(NamedTuple):
    key: str
    value: int
    fixed: bool  # other values depend on it, so it cannot be lowered


class Outside(NamedTuple):
    """Another implementation, which can be loaded again with another config, unless it is `fixed`."""

    config: Mapping[str, Any]
    load: Callable[[Mapping[str, Any]], Reference]
    fixed: bool = False


def verify_thresholds(
    model: Model,
    tokens: Sequence[int] | None = None,
    tolerance: float | None = None,
    length: int = LENGTH,
    seed: int = 0,
    outside: Outside | None = None,
    cut_context: bool = True,
    calls: StepCalls | None = None,
) -> dict[str, Any]:
    """`verify`, and again for each threshold that lies within the context and that its tokens did not pass well.

    With `calls`, it is `verify_steps`.
    """

    def run(model: Model, config: Mapping[str, Any], tokens: Sequence[int] | None, length: int) -> dict[str, Any]:
        if calls is not None:
            sizes = [length, *calls.rows.values(), *(len(x) for x in map(np.atleast_1d, calls.inputs.values()))]
            model = _with_context(model, max(sizes)) if cut_context else model
            return verify_steps(model, calls, tolerance, length, seed, outside and outside.load(config))
        if cut_context:  # the interpreter copies a whole cache for each write
            model = _with_context(model, len(tokens) if tokens else length)
        return verify(model, tokens, tolerance, length, seed, outside and outside.load(config))

    theirs = outside.config if outside else model.config
    result = run(model, theirs, tokens, length)
    count = max(result["tokens"], LENGTH)
    for key, value, fixed in dict.fromkeys([*_thresholds(model.config), *_thresholds(theirs)]):
        if not result["ok"] or not result["tokens"] // 2 < value < model.options.context:
            continue
        low = min(value, count // 3)
        lowered = replace(model, config=_with_key(model.config, key, low))
        if fixed or (outside and outside.fixed) or not _lifts(lowered):
            if value > LONGEST_RUN:
                raise Error(f"`{key}` is {value:,}, too far to verify, and cannot be lowered", f"`--set {key}=` less")
            more, how = run(model, theirs, None, value + LENGTH), f"past `{key}`"
        else:
            more, how = run(lowered, _with_key(theirs, key, low), None, count), f"`{key}` lowered to {low}"
            # A program may hard-code the right number itself, and a converted file may hold what follows from it.
            unfair = theirs != model.config or _text(model, count) == _text(lowered, count)
            if not more["ok"] and outside and calls is None and unfair and value <= LONGEST_RUN:
                error = _error_past(model, value, outside.load(theirs), seed)
                if error <= result["tolerance"]:
                    more, how = {"checks": [{"name": "prefill", "error": error, "ok": True}]}, f"past `{key}`"
        result["checks"] += [{**check, "name": f"{check['name']}, {how}"} for check in more["checks"]]
        if mismatch := more.get("mismatch"):
            result |= {"ok": False, "mismatch": {**mismatch, "check": f"{mismatch['check']}, {how}", "key": key}}
    return result


def _thresholds(config: Mapping[str, Any]) -> Iterator[Threshold]:
    entries = [(path[-1], value) for path, value in _entries(config)]
    words = {word for entry in entries for word in entry if isinstance(word, str)}
    for key, value in entries:
        for pattern, rule in bundled("thresholds.json")["keys"].items():
            applies = fnmatchcase(key, pattern) and not words.isdisjoint(rule.get("with", [key]))
            if applies and type(value) in (int, float) and 1 < value < 2**31:
                yield Threshold(key, int(value), rule.get("fixed", False))


def _entries(config: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The config's entries for the language model, at any depth."""
    for key, value in config.items():
        if not isinstance(value, Mapping):
            yield (*path, str(key)), value
        elif key not in bundled("thresholds.json")["other_parts"]:
            yield from _entries(value, (*path, key))


def _with_key(config: Mapping[str, Any], key: str, value: int) -> dict[str, Any]:
    return overlay(config, {".".join(path): value for path, old in _entries(config) if path[-1] == key and old})


def _with_context(model: Model, tokens: int) -> Model:
    return replace(model, options=replace(model.options, context=min(model.options.context, tokens)))


def _lifts(model: Model) -> bool:
    try:
        model.sources  # noqa: B018  it lifts the program, and binds its weights
    except Error:
        return False
    return True


def _text(model: Model, tokens: int) -> str:
    return "".join(map(str, _with_context(model, tokens).lifted.graphs.values()))


def _error_past(model: Model, threshold: int, reference: Reference, seed: int) -> float:
    """The error of the last logits, a quarter past a threshold."""
    lane = Lane(_with_context(model, threshold + max(LENGTH, threshold // 4)))
    ids = random_tokens(lane, lane.context, seed)
    return error_of(lane.sequence().prefill(ids), reference.logits(ids)[-1])[0]
