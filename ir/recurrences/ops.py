"""Ops that take the place of recurrent state in training. Each acts on all of a sequence's rows at once.

Shapes are those of one row, and `t` counts the rows. An operand that is left out is 1 if it is a decay, and else 0.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from ..graph import DType, Op, Shape, StepGraph, Tensor, Type, reachable
from ..ops import Write


class OverTime(Op):
    """Its result at one row depends on its operands at earlier rows."""

    foldable = False
    operands: tuple[Tensor, ...]
    names: tuple[str, ...]
    shape: Shape
    dtype: DType

    @classmethod
    def of(cls, operands: Mapping[str, Tensor | None], shape: Shape, dtype: DType, *attributes: object) -> Self:
        given = {name: x for name, x in operands.items() if x is not None}
        return cls(tuple(given.values()), tuple(given), shape, dtype, *attributes)

    def rule(self) -> Type:
        return self.shape, self.dtype


class History(OverTime):
    """`x[t - lag]` for each lag, on a new first axis. `initial` has the rows before the first, oldest first."""

    kind = "history"
    lags: tuple[int, ...]


class CausalConv(OverTime):
    """The sum of `weight[j] * x[t - lag]` over the lags, which fall in even steps. `weight` is constant."""

    kind = "causal_conv"
    lags: tuple[int, ...]


class ElementwiseScan(OverTime):
    """`h[t] = decay[t] * h[t - 1] + gain[t]`, from `initial`."""

    kind = "elementwise_scan"


class MatrixScan(OverTime):
    """Reads of a matrix `S[*heads, K, V]`, which starts as `initial`:

        S[t] = key_decay[t] * S[t - 1] * value_decay[t] + keys[t]ᵀ @ (values[t] + probes[t] @ S[t - 1])

    The result is `before[t] @ S[t - 1]` above `after[t] @ S[t]`. Operands are [*heads, vectors, K or V], and may
    broadcast along `heads`. A decay is one vector, or one number as `key_decay`. `log_key_decay` and `log_value_decay`
    stand for decays that are known by their logarithm. There is no `value_decay` beside `probes`.
    """

    kind = "matrix_scan"


class Recurrence(NamedTuple):
    """A state that a step writes."""

    graph: StepGraph
    state: Tensor
    writes: Sequence[Write]
    ops: Sequence[Op]  # those of the step, from the first that takes the state
    initial: Tensor | None  # in new ops, this stands for the state before the first row; none if that is zeros

    def behind(self, x: Tensor) -> set[Tensor]:
        """The values that `x` is made from, as far back as the state's first reader."""
        ops = set(self.ops)
        return set(reachable([x], lambda y: y.op.reads if y.op and y.op in ops else ()))


class Derived(NamedTuple):
    """How a step can do without its writes to a state."""

    form: str  # for users
    values: Mapping[Tensor, Tensor]  # what takes the place of each value that read the state
