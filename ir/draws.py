"""Random numbers, which only a declaration's `init` can draw. No step's graph holds them."""

from __future__ import annotations

from .graph import Op, Shape, Type


class Draw(Op):
    kind = "draw"
    distribution: str  # "normal", with mean 0 and variance 1, or "uniform", from 0 to 1
    shape: Shape

    def rule(self) -> Type:
        return self.shape, "f32"
