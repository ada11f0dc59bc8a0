"""Seeded tokens, and lengths that fit the context, for the tools that run a lane."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error, Notice
from lanec.lanes.lane import Lane
from lanec.lanes.model.options import MAX_CONTEXT
from lanec.lanes.state.sequence import Sequence

from .step_calls import id_range

WARM_ROWS = 64  # enough for a router to reach nearly all of its experts


def random_tokens(lane: Lane, count: int, seed: int = 0) -> list[int]:
    lane.signature("decode")
    ids = lane.config.get("vocab_size")
    if not isinstance(ids, int) or ids < 1:
        graph = lane.graphs["decode"]
        ids = id_range(graph, graph.params[0]).stop
    return np.random.default_rng(seed).integers(ids, size=count).tolist()


class Workload(NamedTuple):
    start: Sequence  # filled to the depth; each run takes a fork of it
    prefill: list[int]
    decode: list[int]

    @staticmethod
    def warmed(lane: Lane, prefill: int, decode: int, depth: int) -> Workload:
        """A workload whose weights, and the memory of a full forward pass, have been touched on return."""
        prefill, decode, depth = _fitted(lane.context, prefill, decode, depth)
        with lane.sequence() as warm:
            warm.prefill(random_tokens(lane, min(max(prefill, WARM_ROWS), lane.chunk, lane.context)))
        start = lane.sequence()
        if depth:
            start.prefill(random_tokens(lane, depth, seed=1))
        with start.fork() as warm:
            for token in random_tokens(lane, min(decode, 2)):
                warm.decode(token)
        return Workload(start, random_tokens(lane, prefill, seed=2), random_tokens(lane, decode, seed=3))

    def phases(self) -> dict[str, int]:
        """The tokens of each phase that is not skipped."""
        return {name: len(tokens) for name, tokens in (("prefill", self.prefill), ("decode", self.decode)) if tokens}

    def run(self, phase: str, sequence: Sequence) -> None:
        if phase == "prefill":
            sequence.prefill(self.prefill)
        else:
            for token in self.decode:
                sequence.decode(token)


def _fitted(context: int, prefill: int, decode: int, depth: int) -> tuple[int, int, int]:
    asked = {"prefill": prefill, "decode": decode, "depth": depth}
    for name, value in asked.items():
        whole(name, value, 0, MAX_CONTEXT)
    if not prefill and not decode:
        raise Error("`prefill` and `decode` are both 0, so there is nothing to measure", "raise one of them")
    if depth >= context:
        depth = context - min(max(prefill, decode), -(-context // 2))
    fitted = min(prefill, context - depth), min(decode, context - depth), depth
    for (name, value), kept in zip(asked.items(), fitted, strict=True):
        if kept != value:
            message = f"`{name}` is cut from {value:,} to {kept:,}, to fit the context of {context:,}"
            warnings.warn(message, Notice, stacklevel=1)
    return fitted
