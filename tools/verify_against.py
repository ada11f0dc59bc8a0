"""`lanec verify` and `lanec.verify`: loads a model, and what it is held against."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lanec.base.checks import one_of
from lanec.base.errors import Error
from lanec.base.progress import progress
from lanec.lanes.loading import load_model
from lanec.lanes.model.model import Model
from lanec.weights.checkpoint import read_config
from lanec.weights.config import overlay

from . import reference as references
from .module_reference import UserModule
from .step_calls import StepCalls
from .thresholds import Outside, verify_thresholds

KNOWN = ("interpreter", "numpy", "transformers")


def is_module(against: object) -> bool:
    return not isinstance(against, str) or ":" in against or against.endswith(".py")


def verify_against(
    arguments: Mapping[str, Any],
    against: object,
    reference: str | None,
    rename: Mapping[str, str],
    tokens: Sequence[int] | None,
    length: int,
    seed: int,
    tolerance: float | None,
    calls: StepCalls,
) -> dict[str, Any]:
    """`arguments` are those of `lanec.compile`."""
    kind = "module" if is_module(against) else one_of("against", against, KNOWN)
    if reference is not None and kind != "transformers":
        raise Error("`--reference` goes with `--against transformers`", "add that, or leave it out")
    if rename and kind != "module":
        raise Error("`--rename` goes with a module of your own", "name it with `--against`, or leave this out")
    outside: Outside | None = None
    if kind == "module":
        model, outside = _with_module(arguments, against, rename, seed)
    elif kind == "transformers":
        model, outside = _with_transformers(arguments, reference)
    else:
        model = load_model(**arguments)
    decodes = calls.decodes(model.graphs)
    if tokens is not None and not decodes:
        calls = replace(calls, inputs={"tokens": tokens, **calls.inputs})
    cut_context = arguments.get("context") is None
    return verify_thresholds(model, tokens, tolerance, length, seed, outside, cut_context, None if decodes else calls)


def _unrounded(arguments: Mapping[str, Any]) -> Model:
    """A narrow cache, or rounded inputs, would need a tolerance that hides a small fault in the program."""
    model = load_model(**{**arguments, "cache": arguments.get("cache") or "f32"})
    if model.target.tensor_cores and model.options.precision == "auto":
        return replace(model, options=replace(model.options, precision="full"))
    return model


def _with_transformers(arguments: Mapping[str, Any], reference: str | None) -> tuple[Model, Outside]:
    model = _unrounded(arguments)
    theirs = model if reference is None else load_model(**{**arguments, "weights": reference})

    def load(config: Mapping[str, Any]) -> references.Reference:
        with progress("Loading transformers"):
            return references.Transformers(theirs.checkpoint, config, references.what_to_compare(model, config))

    return model, Outside(theirs.config, load)


def _with_module(
    arguments: Mapping[str, Any], against: object, rename: Mapping[str, str], seed: int
) -> tuple[Model, Outside]:
    weights, changes = arguments.get("weights"), arguments.get("config")
    stored = {} if weights is None else read_config(weights)
    with progress("Loading the module"):
        module = UserModule(against, overlay(stored, changes), rename, seed)
    config = changes if stored else overlay(module.config(), changes)
    model = _unrounded({**arguments, "weights": module.weights() if weights is None else weights, "config": config})
    module.pair_with(model, fill=weights is not None)
    return model, Outside(model.config, lambda _: module, fixed=True)
