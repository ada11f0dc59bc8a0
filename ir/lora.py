"""Gives each product with a stored matrix a low-rank branch, whose factors are state: each sequence has its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .builder import Builder
from .errors import Error
from .graph import Op, Range, StepGraph, Tensor, fixed_sizes
from .passes.rewrite import made_by, rewrite, swap_last

LOAD_STEP = "load_lora"  # it has a parameter for each factor, under the factor's name and `PARAMETER`
PARAMETER = ".new"
DOWN, UP = ".lora_down", ".lora_up"  # they follow a module's path


class Branch(NamedTuple):
    """`(down @ x) @ up` is added to the product. Both start as zeros, which add nothing."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs], so that vector lanes run along the long axis


def with_lora(graphs: Mapping[str, StepGraph], rank: int) -> dict[str, StepGraph]:
    if LOAD_STEP in graphs:
        raise Error(f"`lora_rank` adds a step `{LOAD_STEP}`, and the program already has one", "rename that step")
    branches = {weight: _branch(weight, shape, rank) for weight, shape in _adaptable(graphs).items()}
    if not branches:
        raise Error("this program has no product with a stored matrix, so `lora_rank` has nothing to adapt")
    factors = tuple(x for branch in branches.values() for x in branch)

    def rule(builder: Builder, op: Op, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if op.kind != "matvec" or (branch := branches.get(_matrix(op))) is None:
            return None
        low = builder.add("matvec", branch.down, inputs[1])
        change = builder.add("matvec", swap_last(builder, branch.up), low)
        return builder.map("add", builder.add("matvec", *inputs), change)

    adapted = {step: rewrite(replace(g, declared=(*g.declared, *factors)), rule) for step, g in graphs.items()}
    return adapted | {LOAD_STEP: _loader(factors, next(iter(graphs.values())).context)}


def _matrix(product: Op) -> Tensor:
    transposed = made_by(product.inputs[0], "transpose")
    return transposed.inputs[0] if transposed else product.inputs[0]


def _module(weight: Tensor) -> str:
    return (weight.name if weight.name.endswith(".weight") else weight.sources[0]).removesuffix(".weight")


def _adaptable(graphs: Mapping[str, StepGraph]) -> dict[Tensor, tuple[int, ...]]:
    """The matrices that only products read, always the same way round. A branch would miss any other use."""
    shapes: dict[Tensor, tuple[int, ...]] = {}
    ways: dict[Tensor, set[bool | None]] = {}  # whether it is transposed; none for any other use
    for op in (op for graph in graphs.values() for op in graph.ops if op.kind != "transpose"):
        for index, x in enumerate(op.inputs):
            weight = x
            while transposed := made_by(weight, "transpose"):
                weight = transposed.inputs[0]
            if weight.sources and weight.role == "constant" and weight.dtype == "f32" and len(weight.shape) == 2:
                product = op.kind == "matvec" and index == 0 and op.output.role != "constant" and _matrix(op) is weight
                ways.setdefault(weight, set()).add(x is not weight if product else None)
                shapes[weight] = fixed_sizes(x.shape)
    plain = [weight for weight, found in ways.items() if len(found) == 1 and None not in found]
    sharing = Counter(map(_module, plain))
    return {weight: shapes[weight] for weight in plain if sharing[_module(weight)] == 1}


def _branch(weight: Tensor, shape: tuple[int, ...], rank: int) -> Branch:
    def factor(ending: str, width: int) -> Tensor:
        return Tensor(_module(weight) + ending, (rank, width), "f32", "state", origin=weight.origin)

    return Branch(factor(DOWN, shape[1]), factor(UP, shape[0]))


def _loader(factors: tuple[Tensor, ...], context: int) -> StepGraph:
    builder = Builder()
    params = tuple(Tensor(x.name + PARAMETER, x.shape, "f32", "parameter", origin=x.origin) for x in factors)
    for factor, param in zip(factors, params, strict=True):
        builder.origin = factor.origin or builder.origin
        builder.write(factor, param, [Range(0, 1, size) for size in factor.shape])
    return StepGraph(LOAD_STEP, params, factors, tuple(builder.ops), (), context)
