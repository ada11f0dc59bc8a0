"""What checking drafts costs on a lane, measured in forward passes of the same batch without drafts."""

from __future__ import annotations

from collections import deque

RUNGS = (1, 2, 3, 4, 5, 7, 11, 15, 23, 31, 47, 63)  # the drafted rows that a forward pass may have
KEPT = 5  # timings of each kind
FORGET_EVERY = 256  # forward passes
ROW_PRIOR = 0.15  # of a row beside one sequence's own
OPTIMISM = 0.9  # a rung that has not been timed is taken to be this cheap, so that it is tried


class Timings:
    """The median of the last few, since a busy machine and a cold start give outliers."""

    def __init__(self, kept: int = KEPT) -> None:
        self.values: deque[float] = deque(maxlen=kept)

    def add(self, value: float) -> float:
        self.values.append(value)
        return self.median

    @property
    def median(self) -> float:
        return sorted(self.values)[(len(self.values) - 1) // 2] if self.values else 0.0


class Costs:
    """For batches of one size. Old timings are forgotten, so that a rung that once looked dear is tried again."""

    def __init__(self, sequences: int) -> None:
        self._prior = ROW_PRIOR / (1 + ROW_PRIOR * (sequences - 1))
        self._checks = {rows: Timings() for rows in RUNGS}
        self._rejections = Timings()
        self._passes = 0
        self._estimate()

    def passed(self) -> None:
        self._passes += 1
        if not self._passes % FORGET_EVERY:
            for timings in (*self._checks.values(), self._rejections):
                if timings.values:
                    timings.values.popleft()
            self._estimate()

    def checked(self, rows: int, cost: float) -> None:
        if rows in self._checks:  # a drafter may give fewer than it was asked for
            self._checks[rows].add(max(0.0, cost - 1))
            self._estimate()

    def rejected(self, cost: float) -> None:
        self.rejection = self._rejections.add(cost)

    def _estimate(self) -> None:
        timed = {rows: timings.median for rows, timings in self._checks.items() if timings.values}
        slopes = sorted([self._prior, *(extra / rows for rows, extra in timed.items())])
        slope = OPTIMISM * slopes[(len(slopes) - 1) // 2]
        self.extra = {rows: timed.get(rows, slope * rows) for rows in RUNGS}  # what so many drafted rows add
        self.cheapest_row = min(extra / rows for rows, extra in self.extra.items())
        self.rejection = self._rejections.median
