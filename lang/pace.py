"""Refuses a runaway loop by its pace, long before it would reach a limit.

The limits alone would do so only after several seconds, since they must admit the largest programs.
"""

from __future__ import annotations

import math
from functools import cached_property

from . import syntax as s
from .emitter import Emitter, check_limits

SAMPLE_WORK = 100_000  # the work over which one sample of the pace is taken
SAMPLES = 3  # Only the cheapest counts, so a costly start proves nothing.
MARGIN = 4  # for iterations that keep getting cheaper, as in `for j in range(n - i)`


class Pace:
    """One run of a loop."""

    def __init__(self, emitter: Emitter, node: s.Loop, iterations: int, outer: Pace | None) -> None:
        """`outer` is the loop around this one, in the same function."""
        self._emitter, self._node, self._iterations, self._outer = emitter, node, iterations, outer
        self._done, self._samples = -1, 0
        self._mark = (0, emitter.work, len(emitter.ops))  # where this sample began
        self._work = self._ops = math.inf  # for an iteration

    def check(self) -> None:
        """Refuses the loop if its pace will take it far past a limit. Call before each iteration."""
        b = self._emitter
        self._done += 1
        done, work, ops = self._mark
        if b.work - work < SAMPLE_WORK:
            return
        self._work = min(self._work, (b.work - work) / (self._done - done))
        self._ops = min(self._ops, (len(b.ops) - ops) / (self._done - done))
        self._mark = (self._done, b.work, len(b.ops))
        self._samples += 1
        if self._samples >= SAMPLES:
            iterations = self._iterations_left() / MARGIN
            check_limits(self._work * iterations, self._ops * iterations)

    @cached_property
    def _may_end_early(self) -> bool:
        return _may_return(self._node.body)

    def _iterations_left(self) -> int:
        """The iterations still to come, with those of the later runs that the outer loops are sure to start."""
        if self._may_end_early:
            return 0
        outer = self._outer
        runs = max(0, outer._iterations_left() - 1) if outer and self._node in outer._node.body else 0
        return self._iterations - self._done + runs * self._iterations


def _may_return(body: list[s.Node]) -> bool:
    blocks = [node.body for node in body if isinstance(node, s.Loop | s.Instance)]
    for branch in (node for node in body if isinstance(node, s.Branch)):
        blocks += [branch.otherwise, *(block for _, block in branch.arms)]
    return any(isinstance(node, s.Return) for node in body) or any(map(_may_return, blocks))
