"""Gives chosen names tensors of their own, so that changing one changes only the code that reads that name.

After `h = x`, or a layer's `return y`, two names otherwise stand for one tensor.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from lanec.ir.graph import Tensor
from lanec.ir.ops import Reshape

from .scope import Frame
from .statements import Runner


class Separating(Runner):
    def __init__(self, names: Container[str], *arguments: Any) -> None:
        self._names = names
        super().__init__(*arguments)

    def named(self, name: str, value: Tensor, frame: Frame) -> Tensor:
        b = self.emitter
        if frame.path_to(name) in self._names and value.dtype == "f32" and value not in b.lengths.of and not b.in_score:
            value = b.add(Reshape(value, value.shape))
        return super().named(name, value, frame)


def is_separate(x: Tensor) -> bool:
    """No program reshapes a tensor to its own shape: `Builder.reshape` leaves that out."""
    return isinstance(x.op, Reshape) and x.op.x.shape == x.shape
