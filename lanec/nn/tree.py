"""Builds the submodules and their parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Any

import torch

from lanec.base.errors import Error
from lanec.ir.constants import ingredients
from lanec.ir.graph import StepGraph, Tensor, reachable

from .code import Block, Path, Value
from .elementwise import INTEGERS
from .layers import Layer, Linear
from .naming import Naming, Stored, names_in
from .standard import Standard

STEPWISE = ("floor", "ceil", "round", "floordiv")


class Tree:
    def __init__(self, naming: Naming, standard: Standard, layers: Iterable[Path]) -> None:
        self._naming, self._embeddings = naming, standard.embeddings
        self._standard = set(standard.weights.values())
        self._held: dict[Path, list[str]] = defaultdict(list)
        self._children: dict[Path, dict[str, None]] = defaultdict(dict)
        for name in naming.stored:
            self._held[tuple(name.split(".")[:-1])].append(name)
        for path in (*self._held, *layers):
            for depth, name in enumerate(path):
                self._children[path[:depth]][name] = None
        if any("training" in names for names in (*self._children.values(), *(x.split(".") for x in naming.stored))):
            raise Error("a layer or a weight is named `training`, as every torch module's mode is", "rename it")
        self._lists = {
            path
            for path, names in self._children.items()
            if path and path not in self._held and names.keys() == set(map(str, range(len(names))))
        }

    @property
    def inert(self) -> Set[Path]:
        """The submodules that can hold no instructions."""
        return self._lists | self._standard

    def build(self, root: Any, blocks: Mapping[Path, list[Block]], trained: Set[str]) -> None:
        """Names go straight into torch's tables, since a program's name may also be that of a method."""
        naming, made = self._naming, dict[str, Value]()
        pending: list[tuple[Path, Any]] = [((), root)]
        for path, module in pending:
            for name in self._held.get(path, ()):
                first = naming.ties.get(name, name)
                if first not in made:
                    made[first] = _loaded(naming.stored[first], first in trained)
                table = module._parameters if made[first].is_floating_point() else module._buffers
                table[name.rpartition(".")[2]] = made[first]
            names = self._children.get(path, {})
            for name in sorted(names, key=int) if path in self._lists else names:
                module._modules[name] = self._module((*path, name), blocks)
                pending.append(((*path, name), module._modules[name]))

    def _module(self, path: Path, blocks: Mapping[Path, list[Block]]) -> Any:
        if path not in self._standard:
            return torch.nn.ModuleList() if path in self._lists else Layer(blocks.get(path, []))
        rows, columns = self._naming.stored[".".join([*path, "weight"])].shape
        if path in self._embeddings:
            return torch.nn.Embedding(rows, columns, _weight=torch.empty(rows, columns, device="meta"))
        return Linear(columns, rows, bias=len(self._held[path]) > 1)


def _loaded(stored: Stored, trained: bool) -> Value:
    """On torch's default device, and in its default float type."""
    tensor = torch.empty(stored.shape, dtype=INTEGERS.get(stored.dtype))
    if (source := stored.source) and not tensor.is_meta and tensor.numel():
        for start, stop in source.chunks():
            part = (tensor[start:stop], source.values(start, stop)) if tensor.dim() > 1 else (tensor, source.values())
            part[0].copy_(torch.from_numpy(part[1] if part[1].flags.writeable else part[1].copy()))
    return torch.nn.Parameter(tensor, trained) if tensor.is_floating_point() else tensor


def trained_names(steps: Collection[StepGraph], naming: Naming) -> set[str]:
    """Those that a gradient can reach. A router's bias that only sways the choice of experts is not one."""

    versions = defaultdict(list)
    for op in (op for step in steps for op in step.ops if op.writes):
        versions[op.output.storage].append(op.output)

    def behind(x: Tensor) -> Iterable[Tensor]:
        earlier = () if x.op and x.op.label in STEPWISE else (*ingredients(x), *versions.get(x, ()))
        return (y for y in earlier if y.dtype == "f32")

    ends = [x for step in steps for x in step.outputs if x.dtype == "f32"]
    names = (name for x in reachable(ends, behind) if x in naming.recipes for name in names_in(naming.recipes[x]))
    return {naming.ties.get(name, name) for name in names}
