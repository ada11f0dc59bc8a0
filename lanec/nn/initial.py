"""The values with which training starts: what a declaration's `init` says, or else what suits the weight's use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from lanec.ir.constants import derive
from lanec.ir.draws import Draw
from lanec.ir.graph import Op, StepGraph, Tensor, fixed_sizes
from lanec.ir.ops import Concat, Copy, Gather, Lookup, Matmul, Matvec, Reduce, View

from . import functions as f
from .code import Value
from .idioms import number
from .naming import Made, Naming, names_in

TABLE_SPREAD = 0.02  # the standard deviation of an embedding's elements
NEED_NONZERO = ("div", "log", "sqrt", "pow", "abs")

Users = Mapping[Tensor, Sequence[Op]]


class Start(NamedTuple):
    """For some parameters, which are one weight's parts in order if it has a `formula`."""

    names: list[str]
    mean: float = 0
    spread: float = 0
    formula: Tensor | None = None

    def fill(self, parts: Sequence[Value]) -> None:
        whole = None if self.formula is None else torch.tensor(derive(self.formula, {}, _computed))
        for at, part in enumerate(parts):
            if whole is not None:
                _assign(part, whole if whole.shape == part.shape else whole[at])
            elif self.spread and part.is_floating_point():
                part.normal_(self.mean, self.spread)
            else:
                part.fill_(self.mean if part.is_floating_point() else 0)


def _assign(part: Value, whole: Value) -> None:
    if hasattr(part, "device_mesh"):  # FSDP has sharded it
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, part.device_mesh, part.placements)
    part.copy_(whole)


def _computed(x: Tensor, inputs: list[np.ndarray]) -> np.ndarray:
    """Draws come from torch's generator, so `torch.manual_seed` fixes them."""
    if isinstance(x.op, Draw):
        draw = torch.randn if x.op.distribution == "normal" else torch.rand
        return draw(x.shape, dtype=torch.float32, device="cpu").numpy()
    return x.op.apply(inputs, {}) if x.op else inputs[0]


def find_starts(steps: Collection[StepGraph], naming: Naming) -> list[Start]:
    users: dict[Tensor, list[Op]] = defaultdict(list)
    for op in (op for step in steps for op in step.ops):
        for x in op.inputs:
            users[x].append(op)
    starts = []
    for x, recipe in naming.recipes.items():
        names = [naming.ties.get(name, name) for name in names_in(recipe)]
        stated = x.init and (not isinstance(recipe, Made) or recipe.function is f.stack)
        starts.append(Start(names, formula=x.init) if stated else Start(names, *_by_use(x, users)))
    # Of weights that share a parameter, one with a formula decides, or else an embedding.
    starts.sort(key=lambda start: (start.formula is not None, start.spread == TABLE_SPREAD))
    return list({start.names[0]: start for start in starts if start.names}.values())


def _by_use(weight: Tensor, users: Users) -> tuple[float, float]:
    """The mean and the standard deviation. A matrix gets the variance that `torch.nn.Linear` gives."""
    if weight.role == "state":
        return 0, 0
    is_matrix = sum(size != 1 for size in weight.shape) > 1
    found = (0.0, TABLE_SPREAD if is_matrix else 0.0)
    for x, op in _uses(weight, users):
        if isinstance(op, Lookup | Gather) and is_matrix:
            return 0, TABLE_SPREAD
        if isinstance(op, Matmul | Matvec):
            found = 0, (3 * max(1, fixed_sizes(x.shape or (1,))[-1])) ** -0.5
        elif op.label == "mul" and (terms := _summed(op.output, users)) > 1:  # as a depthwise convolution's taps are
            found = 0, (3 * terms) ** -0.5
        elif op.label in NEED_NONZERO or (op.label == "mul" and all(number(y) is None for y in op.inputs)):
            found = 1, 0
        elif op.label in ("add", "sub") and any(number(y) == 1 for y in op.inputs):
            found = 0, 0
    return found


def _uses(weight: Tensor, users: Users) -> Iterator[tuple[Tensor, Op]]:
    """The ops that compute with a weight, each with the view of it that it takes. An embedding's lookup is one."""
    pending = [weight]
    for x in pending:
        for op in users.get(x, ()):
            chooses_matrices = isinstance(op, Gather) and any(isinstance(y, Matvec) for y in users.get(op.output, ()))
            if isinstance(op, View | Concat | Copy) or (chooses_matrices and len(op.output.shape) > 1):
                pending.append(op.output)
            else:
                yield x, op


def _summed(x: Tensor, users: Users) -> int:
    """How many of a value's elements are added up, if nothing else is done with it."""
    terms = 1
    while len(readers := users.get(x, ())) == 1 and (isinstance(op := readers[0], View) or op.label == "sum"):
        terms *= prod(fixed_sizes(x.shape[op.axis : op.axis + 1])) if isinstance(op, Reduce) else 1
        x = op.output
    return terms
