"""Chooses the drafts that give a forward pass the most tokens a second, which may be none. They change no token."""

from __future__ import annotations

import math
import time
from itertools import islice
from typing import NamedTuple
from weakref import WeakKeyDictionary

from lanec.base.errors import Error

from ..state.executor import Executor
from .costs import RUNGS, Costs, Timings
from .drafters import Drafter
from .task import Task

LEAST_GAIN = 1.03  # a smaller one is within the estimates' error
LEAST_CHANCE = 0.05
PLAIN_PASSES = 3  # whose timings are the yardstick for those with drafts
LONGEST_RUN = 32  # forward passes with drafts, after which the yardstick is timed again
PAUSE = 8  # forward passes, after a failure

_costs: WeakKeyDictionary[Executor, dict[int, Costs]] = WeakKeyDictionary()  # they outlast a request


class Row(NamedTuple):
    """A token that could be drafted."""

    chance: float  # that it stands, with all before it
    risk: float  # that it is the first to be rejected
    cost: float  # of drafting it, in forward passes
    task: Task
    drafter: Drafter


class Speculation:
    """One loop's. It sees only batches in which each request consumes one token."""

    def __init__(self, lane: Executor, counts: dict[str, int]) -> None:
        self._lane, self._counts = lane, counts
        self._by_size = _costs.setdefault(lane, {})
        self._resume = 0  # the first forward pass that may have drafts
        self._resize(1)

    def _resize(self, size: int) -> None:
        self._size, self._plain, self._plain_seconds, self._run = size, Timings(PLAIN_PASSES), 0.0, 0
        self._costs = self._by_size.get(size) or self._by_size.setdefault(size, Costs(size))

    def draft(self, batch: list[Task]) -> None:
        if len(batch) != self._size:
            self._resize(len(batch))
        if len(self._plain.values) < 2 or self._run >= LONGEST_RUN:  # the first pass may have been cold
            return
        if self._counts["passes"] < self._resume or (self._lane.budget.others and self._is_crowded()):
            return
        rows = [row for task in batch for row in self._offer(task)]
        if not rows:
            return
        rows.sort(key=lambda row: -row.chance)
        lengths: dict[tuple[Task, Drafter], int] = {}
        for row in rows[: self._best(rows[: self._lane.chunk - len(batch)])[1]]:
            lengths[row.task, row.drafter] = lengths.get((row.task, row.drafter), 0) + 1
        for (task, drafter), length in lengths.items():
            try:
                task.add_draft(drafter.draft(task.sequence, task.tokens, length))
            except Error:
                self._drop(task, drafter)

    def timed(self, batch: list[Task], seconds: float) -> None:
        self._costs.passed()
        if drafted := sum([len(task.draft) for task in batch]):
            self._run += 1
            self._counts["guessed_tokens"] += drafted
            self._costs.checked(drafted, seconds / self._plain_seconds)
        else:
            self._run, self._plain_seconds = 0, self._plain.add(seconds)

    def failed(self) -> None:
        """A forward pass with drafts did not run. What it lacked is likely to be lacking for a while."""
        self._resume = self._counts["passes"] + PAUSE

    def reject(self, task: Task) -> None:
        """Undoes the rest of a task's draft."""
        began = time.perf_counter()
        task.reject()
        self._costs.rejected((time.perf_counter() - began) / self._plain_seconds)

    def _is_crowded(self) -> bool:
        """Lanes that share the budget take memory during this one's forward pass, and no draft may keep them out."""
        budget = self._lane.budget
        return 2 * sum(one.used for one in (budget, *budget.others)) > (budget.limit or math.inf)

    def _offer(self, task: Task) -> list[Row]:
        """The tokens that the task's best drafter could give."""
        offers = []
        for drafter in task.drafters if task.answer.tokens and task.pos + 1 == len(task.tokens) else ():
            try:
                chances = drafter.chances(task.sequence, task.tokens)
            except Error:
                self._drop(task, drafter)
                continue
            cost, standing, rows = drafter.token_seconds / self._plain_seconds, 1.0, []
            least = max(LEAST_CHANCE, self._size * (self._costs.cheapest_row + cost))  # or the row cannot pay
            for chance in islice(chances, RUNGS[-1]):
                if standing * chance <= least:
                    break
                rows.append(Row(standing * chance, standing * (1 - chance), cost, task, drafter))
                standing *= chance
            if rows:
                offers.append(rows[: task.room_for_draft()])
        return max(offers, key=self._best) if len(offers) > 1 else offers[0] if offers else []

    def _best(self, rows: list[Row]) -> tuple[float, int]:
        """The greatest speed-up that some of the first rows promise, and their number."""
        costs, best = self._costs, (LEAST_GAIN, 0)
        tokens, drafting, rejections = float(self._size), 0.0, 0.0
        for count, row in enumerate(rows, 1):
            tokens, drafting, rejections = tokens + row.chance, drafting + row.cost, rejections + row.risk
            if (extra := costs.extra.get(count)) is not None:
                undo = costs.rejection + self._lane.replays_drafts * extra / self._size
                best = max(best, (tokens / self._size / (1 + extra + drafting + rejections * undo), count))
        return best

    def _drop(self, task: Task, drafter: Drafter) -> None:
        """Its lane's context or memory is spent; the request goes on without it."""
        self._counts["draft_failures"] += 1
        task.drafters = [other for other in task.drafters if other is not drafter]
