"""The submodules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanec.base.errors import Error

from .code import Block, Path, Value, run
from .functions import is_autocast


class Layer(torch.nn.Module):  # type: ignore[misc]
    """Holds the weights under one path, and runs that layer's ops. It has a block for each of its calls."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        super().__init__()
        self._blocks = tuple(blocks)

    def forward(self, *values: Any, block: int = 0) -> Any:
        if not self._blocks:
            raise Error("this submodule only holds weights", "call the layer around it, which reads them")
        results = run(self, self._blocks[block], *values)
        return results[0] if len(results) == 1 else tuple(results)


class Linear(torch.nn.Linear):  # type: ignore[misc]
    """Its input may be wider than its weights, as after a rotation by 32-bit angles."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias, device="meta")  # its parameters are put in afterwards

    def forward(self, x: Value) -> Value:
        return super().forward(x if is_autocast(x) else x.to(self.weight.dtype))


def submodule(module: Any, path: Path) -> Any:
    """A program's name may be that of a method. Wrappers and parametrisations answer only to `getattr`."""
    for name in path:
        module = module._modules[name] if name in module._modules else getattr(module, name)
    return module


def parameter(module: Any, path: Path) -> Value:
    owner, name = submodule(module, path[:-1]), path[-1]
    if name in owner._parameters:
        return owner._parameters[name]
    return owner._buffers[name] if name in owner._buffers else getattr(owner, name)


def call(module: Any, path: Path, block: int, *values: Any) -> Any:
    inner = submodule(module, path)
    return inner(*values, block=block) if block else inner(*values)
