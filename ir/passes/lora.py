"""Gives each matmul with a stored matrix a low-rank branch, whose factors are state: each sequence has its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from lanec.base.errors import Error

from ..builder import Builder
from ..drafts import draft_only
from ..graph import Op, Range, StepGraph, Tensor, fixed_sizes
from ..lora import DOWN, LOAD_STEP, PARAMETER, PIECE, UP, Regrouping
from ..ops import Concat, Matvec, Transpose
from .rewrite import rewrite


class Branch(NamedTuple):
    """`(down @ x) @ up` is added to the matmul. Both start as zeros, which add nothing."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs], so that vector lanes run along the long axis


def with_lora(
    graphs: Mapping[str, StepGraph], rank: int, regroupings: Mapping[str, Regrouping]
) -> dict[str, StepGraph]:
    if LOAD_STEP in graphs:
        raise Error(f"`lora_rank` adds a step `{LOAD_STEP}`, and the program already has one", "rename that step")
    branches = {weight: _branch(weight, shape, rank) for weight, shape in _adaptable(graphs).items()}
    if not branches:
        raise Error("this program has no matmul with a stored matrix, so `lora_rank` has nothing to adapt")
    factors = tuple(x for branch in branches.values() for x in branch)

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if not isinstance(op, Matvec) or (branch := branches.get(_matrix(op))) is None:
            return None
        low = builder.add(Matvec(branch.down, op.vector))
        change = builder.add(Matvec(builder.swap_last(branch.up), low))
        return builder.map("add", builder.add(Matvec(op.matrix, op.vector)), change)

    adapted = {step: rewrite(replace(g, declared=(*g.declared, *factors)), rule) for step, g in graphs.items()}
    return adapted | {LOAD_STEP: _loader(branches.values(), regroupings, next(iter(graphs.values())).context)}


def _matrix(op: Matvec) -> Tensor:
    return op.matrix.op.x if isinstance(op.matrix.op, Transpose) else op.matrix


def _module(weight: Tensor) -> str:
    return (weight.name if weight.name.endswith(".weight") else weight.sources[0]).removesuffix(".weight")


def _adaptable(graphs: Mapping[str, StepGraph]) -> dict[Tensor, tuple[int, ...]]:
    """The matrices that only matmuls read, always the same way round. A branch would miss any other use."""
    shapes: dict[Tensor, tuple[int, ...]] = {}
    ways: dict[Tensor, set[bool | None]] = {}  # whether it is transposed; none for any other use
    for op in (op for graph in graphs.values() for op in graph.ops if not isinstance(op, Transpose)):
        for index, x in enumerate(op.inputs):
            weight = x
            while isinstance(weight.op, Transpose):
                weight = weight.op.x
            if weight.sources and weight.role == "constant" and weight.dtype == "f32" and len(weight.shape) == 2:
                matmul = isinstance(op, Matvec) and index == 0 and _matrix(op) is weight
                matmul = matmul and op.output.role != "constant"
                ways.setdefault(weight, set()).add(x is not weight if matmul else None)
                shapes[weight] = fixed_sizes(x.shape)
    plain = [weight for weight, found in ways.items() if len(found) == 1 and None not in found]
    drafted = draft_only(graphs.values())  # adapters are not trained for them
    plain = [weight for weight in plain if weight not in drafted]
    per_module = Counter(map(_module, plain))
    return {weight: shapes[weight] for weight in plain if per_module[_module(weight)] == 1}


def _branch(weight: Tensor, shape: tuple[int, ...], rank: int) -> Branch:
    def factor(ending: str, width: int) -> Tensor:
        return Tensor(_module(weight) + ending, (rank, width), "f32", "state", origin=weight.origin)

    return Branch(factor(DOWN, shape[1]), factor(UP, shape[0]))


def _loader(branches: Iterable[Branch], regroupings: Mapping[str, Regrouping], context: int) -> StepGraph:
    """The step that loads an adapter. It takes factors for the original checkpoint, so they serve a GGUF file too."""
    originals: dict[str, list[Branch]] = {}
    for branch in branches:
        originals.setdefault(_original(branch.up.name.removesuffix(UP), regroupings), []).append(branch)
    builder, params, factors = Builder(), list[Tensor](), list[Tensor]()
    for module, pieces in originals.items():
        regrouping = regroupings.get(module.rpartition(".")[2])
        if regrouping and len(pieces) > 1:
            pieces.sort(key=lambda piece: regrouping.pieces.index(piece.up.name.split(".")[-2]))
        builder.origin = pieces[0].up.origin or builder.origin
        names = [module + PIECE * index for index in range(len(pieces))]
        given = [
            Branch(_parameter(name + DOWN, down), _parameter(name + UP, up))
            for name, (down, up) in zip(names, pieces, strict=True)
        ]
        params += (x for branch in given for x in branch)
        factors += (x for branch in pieces for x in branch)
        for piece, values in zip(pieces, _regrouped(builder, regrouping, given) if regrouping else given, strict=True):
            for factor, value in zip(piece, values, strict=True):
                builder.write(factor, value, [Range(0, 1, size) for size in factor.shape])
    return StepGraph(LOAD_STEP, tuple(params), tuple(factors), tuple(builder.ops), (), context)


def _parameter(name: str, factor: Tensor) -> Tensor:
    return Tensor(name + PARAMETER, factor.shape, "f32", "parameter", origin=factor.origin)


def _joined(builder: Builder, parts: list[Tensor]) -> Tensor:
    return builder.add(Concat(tuple(parts), 1)) if len(parts) > 1 else parts[0]


def _original(module: str, regroupings: Mapping[str, Regrouping]) -> str:
    """The matrix that this one was cut from, or else itself."""
    layer, _, name = module.rpartition(".")
    return next((f"{layer}.{whole}" for whole, regrouping in regroupings.items() if name in regrouping.pieces), module)


def _regrouped(builder: Builder, order: Regrouping, pieces: list[Branch]) -> list[Branch]:
    """The factors of a matrix's pieces, from the original order to that of the stored ones."""
    if order.columns:
        return [Branch(_moved(builder, order, down), up) for down, up in pieces]
    ups = _moved(builder, order, _joined(builder, [up for _, up in pieces]))
    widths = [fixed_sizes(up.shape)[1] for _, up in pieces]
    ranges = (Range(end - width, 1, width) for end, width in zip(accumulate(widths), widths, strict=True))
    return [Branch(down, builder.slice(ups, 1, part)) for (down, _), part in zip(pieces, ranges, strict=True)]


def _moved(builder: Builder, order: Regrouping, factor: Tensor) -> Tensor:
    rank, size = fixed_sizes(factor.shape)
    unit, rest = divmod(size - order.start, order.groups * sum(order.parts) or size + 1)
    if rest or unit < 1:
        raise Error(f"a matrix with a side of {size} is not in {order.groups} groups, as its file says")
    grouped = builder.slice(factor, 1, Range(order.start, 1, size - order.start))
    grouped = builder.reshape(grouped, (rank, order.groups, unit * sum(order.parts)))
    moved = [builder.slice(factor, 1, Range(0, 1, order.start))] if order.start else []
    for first, part in zip(accumulate(order.parts, initial=0), order.parts, strict=False):
        of_each_group = builder.slice(grouped, 2, Range(first * unit, 1, part * unit))
        moved.append(builder.reshape(of_each_group, (rank, order.groups * part * unit)))
    return _joined(builder, moved)
