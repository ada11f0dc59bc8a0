"""How much of what one row of a chunk wrote is left at a later row.

Vectors are [..., rows, vectors, features], and scores are [..., rows * queries, rows * keys]. A read with a `lag` of 1
comes before its own row's decay and write.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from .code import Value

NEGLIGIBLE = 0.75  # of the smallest normal float's exponent


class Decay:
    """No decay."""

    is_scalar = False

    def from_start(self, x: Value, lag: int) -> Value:
        """Each row, times the decays from the chunk's start."""
        return x

    def to_end(self, x: Value) -> Value:
        """Each row, times the decays of the chunk's later rows."""
        return x

    def total(self, new_axis: int) -> Value | None:
        """The product over the chunk, as a column if `new_axis` is -1, or a row if it is -2."""
        return None

    def scores(self, queries: Value, keys: Value, lag: int) -> Value:
        return _causal(_dots(queries, keys), queries.shape[-3], lag)

    def mixed(self, scores: Value, values: Value, lag: int) -> Value:
        return (scores @ values.flatten(-3, -2)).unflatten(-2, (values.shape[-3], -1))


class Diagonal(Decay):
    """A decay for each feature.

    The chunk is halved again and again. Two rows part at the middle of some block, and the decay between them is one
    row's product up to that middle times the other's from there. So each halving is one matmul.
    """

    def __init__(self, decay: Value) -> None:
        self.decay = decay
        self.levels: list[tuple[Value, Value]] = []  # [..., blocks, half, 1, features] to the middle, and from it
        before = after = torch.ones_like(decay[..., None, :, :])  # each row's product within its block, without its own
        whole = decay[..., None, :, :]
        while whole.shape[-4] > 1:
            (before0, before1), (after0, after1), (whole0, whole1) = (_pairs(x) for x in (before, after, whole))
            self.levels.append((after0, before1))
            before, after = torch.cat([before0, before1 * whole0], -3), torch.cat([after0 * whole1, after1], -3)
            whole = whole0 * whole1
        self.before, self.after, self.whole = before[..., 0, :, :, :], after[..., 0, :, :, :], whole[..., 0, 0, 0, :]

    def from_start(self, x: Value, lag: int) -> Value:
        return x * (self.before if lag else self.before * self.decay)

    def to_end(self, x: Value) -> Value:
        return x * self.after

    def total(self, new_axis: int) -> Value:
        return self.whole.unsqueeze(new_axis)

    def scores(self, queries: Value, keys: Value, lag: int) -> Value:
        blocks = _dots(queries[..., None, :, :], keys[..., None, :, :])
        blocks, queries = (torch.zeros_like(blocks), queries) if lag else (blocks, queries * self.decay)
        for half, to_middle, from_middle in self._halvings():
            below = _dots(_halves(queries, half)[1] * from_middle, _halves(keys, half)[0] * to_middle)
            first, second = blocks.expand(*below.shape[:-3], -1, -1, -1).unflatten(-3, (-1, 2)).unbind(-3)
            blocks = torch.cat([torch.cat([first, torch.zeros_like(first)], -1), torch.cat([below, second], -1)], -2)
        return blocks[..., 0, :, :]

    def mixed(self, scores: Value, values: Value, lag: int) -> Value:
        blocks, belows = scores[..., None, :, :], []
        for _ in self.levels:
            (first, _), (below, second) = (x.chunk(2, -1) for x in blocks.chunk(2, -2))
            belows.append(below)
            blocks = torch.stack([first, second], -3).flatten(-4, -3)
        own = blocks @ values
        earlier = own.new_zeros(())
        for half, to_middle, from_middle in self._halvings():
            sums = belows.pop() @ (_halves(values, half)[0] * to_middle).flatten(-3, -2)
            sums = sums.unflatten(-2, (half, -1)) * from_middle
            earlier = earlier + torch.cat([torch.zeros_like(sums), sums], -3).flatten(-4, -3)
        return own + (earlier if lag else earlier * self.decay)

    def _halvings(self) -> Iterator[tuple[int, Value, Value]]:
        for level, (to_middle, from_middle) in enumerate(self.levels):
            yield 1 << level, to_middle, from_middle


class Scalar(Diagonal):
    """One decay for each head. The heads that share queries and keys also share their dot products."""

    is_scalar = True

    def scores(self, queries: Value, keys: Value, lag: int) -> Value:
        ones = torch.ones_like(self.decay)
        return _weighed(_dots(queries, keys), super().scores(ones, ones, lag))


class Exponential(Decay):
    """One decay for each head, by its logarithm. Each span has its own sum: a difference of sums would lose digits."""

    is_scalar = True

    def __init__(self, log: Value) -> None:
        column = log[..., 0]
        # Subnormal numbers slow a matmul many times. So unless a decay is above 1, what has almost faded is dropped.
        negligible = NEGLIGIBLE * math.log(torch.finfo(log.dtype).tiny)
        self.floor = torch.where(log.amax() > 0, -math.inf, negligible)
        self.sums = column.cumsum(-2)
        spans = column.expand(*column.shape[:-1], column.shape[-2]).tril(-1).cumsum(-2)
        later = torch.ones(spans.shape[-2:], dtype=torch.bool, device=log.device).triu(1)
        self.between = torch.where((spans < self.floor) | later, -math.inf, spans).exp()

    def _exp(self, x: Value) -> Value:
        return torch.where(x < self.floor, -math.inf, x).exp()

    def from_start(self, x: Value, lag: int) -> Value:
        return x * self._exp(_lagged(self.sums, lag))[..., None]

    def to_end(self, x: Value) -> Value:
        return x * self.between[..., -1, :, None, None]

    def total(self, new_axis: int) -> Value:
        return self._exp(self.sums[..., -1:, :])

    def scores(self, queries: Value, keys: Value, lag: int) -> Value:
        return _weighed(_dots(queries, keys), _lagged(self.between, lag))


def decay_of(decay: Value | None, log: Value | None) -> Decay:
    if log is not None:
        return Exponential(log) if log.shape[-1] == 1 else Diagonal(log.exp())
    if decay is not None:
        return Scalar(decay) if decay.shape[-1] == 1 else Diagonal(decay)
    return Decay()


def _lagged(x: Value, lag: int) -> Value:
    return torch.nn.functional.pad(x, (0, 0, lag, -lag)) if lag else x


def _pairs(x: Value) -> tuple[Value, ...]:
    """The even blocks and the odd ones."""
    return tuple(x.unflatten(-4, (-1, 2)).unbind(-4))


def _halves(x: Value, half: int) -> tuple[Value, ...]:
    return _pairs(x.unflatten(-3, (-1, half)))


def _dots(queries: Value, keys: Value) -> Value:
    return queries.flatten(-3, -2) @ keys.flatten(-3, -2).mT


def _weighed(dots: Value, weights: Value) -> Value:
    """`weights` is [..., rows, rows]."""
    rows = weights.shape[-1]
    pairs = dots.unflatten(-1, (rows, -1)).unflatten(-3, (rows, -1)) * weights[..., :, None, :, None]
    return pairs.flatten(-2).flatten(-3, -2)


def _causal(dots: Value, rows: int, lag: int) -> Value:
    return _weighed(dots, dots.new_ones(rows, rows).tril(-lag))
