"""The `init` of a declaration: the value with which training starts. A lane never computes it."""

from __future__ import annotations

from lanec.ir.draws import Draw
from lanec.ir.graph import Shape, Tensor

from .emitter import Emitter
from .library import Builtin
from .values import Value


def distributions(shape: Shape) -> list[Builtin]:
    """The functions that only `init` knows. Each call draws a value for each of the tensor's elements."""

    def drawn(b: Emitter, distribution: str, offset: Tensor, scale: Tensor) -> Tensor:
        return b.map("add", offset, b.map("mul", scale, b.add(Draw(distribution, shape))))

    def normal(b: Emitter, mean: Value = 0, std: Value = 1) -> Tensor:
        return drawn(b, "normal", b.tensor(mean, "f32"), b.tensor(std, "f32"))

    def uniform(b: Emitter, low: Value = 0, high: Value = 1) -> Tensor:
        start = b.tensor(low, "f32")
        return drawn(b, "uniform", start, b.map("sub", b.tensor(high, "f32"), start))

    functions = {normal: ("mean", "std"), uniform: ("low", "high")}
    return [Builtin(run.__name__, params, frozenset(params), run) for run, params in functions.items()]
