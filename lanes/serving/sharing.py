"""Loads the models of one server, and has them share its memory budget and its cores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lanec.base.machine import default_budget, default_threads

from ..backends.budget import share
from ..backends.turns import Cores, Turn
from ..lane import Lane
from ..loading import load_model
from ..model.model import Model

FIRST_ONLY = ("program", "weights", "config", "context", "lora_rank", "chat_template", "draft")  # of one model


def further_model(arguments: Mapping[str, Any], weights: str) -> Model:
    """A model after the first, whose `arguments` for `lanec.compile` these are. Their `context` only shortens its."""
    model = load_model(weights=weights, **{key: value for key, value in arguments.items() if key not in FIRST_ONLY})
    context = min(model.options.context, arguments.get("context") or model.options.context)
    return replace(model, options=replace(model.options, context=context))


def share_machine(lanes: Sequence[Lane], drafts: Sequence[Lane | None]) -> None:
    """`drafts` has each lane's draft lane. Lanes whose threads all find a core of their own take no turns."""
    weight_bytes = sum(lane.backend.weight_bytes for lane in (*lanes, *drafts) if lane)
    share([lane.budget for lane in lanes], lanes[0].model.options.memory or default_budget(weight_bytes))
    threads = [lane.threads for lane in lanes]
    if max(threads) > 1 and sum(threads) > default_threads():
        cores = Cores()
        for pair in zip(lanes, drafts, strict=True):
            turn = Turn(cores)
            for lane in filter(None, pair):
                lane.take_turns(turn)
