"""Finds the submodules that are a `Linear` or an `Embedding`.

Tools such as PEFT replace those, so one qualifies only if calling it is all that the program does with its weights.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Set
from typing import NamedTuple

from lanec.ir.constants import stored_behind
from lanec.ir.graph import Op, StepGraph, Tensor
from lanec.ir.ops import Check, Copy, Gather, Lookup, Matmul, Reshape, View

from .code import Path
from .naming import Naming, names_in


class Standard(NamedTuple):
    weights: Mapping[Tensor, Path]
    biases: Set[Tensor]
    embeddings: Set[Path]


def find_standard(steps: Collection[StepGraph], naming: Naming) -> Standard:
    users: dict[Tensor, list[Op]] = defaultdict(list)
    busy: dict[Path, set[Op]] = defaultdict(set)  # what runs in a layer and inside it
    otherwise_read = set()
    for step in steps:
        for op in step.ops:
            for x in op.inputs:
                users[x].append(op)
            path = naming.module_of(op.origin.layer)
            for depth in range(len(path)) if not isinstance(op, View | Check | Copy) else ():
                busy[path[: depth + 1]].add(op)
        otherwise_read |= {*step.outputs, *stored_behind(x.initial for x in step.declared if x.initial)}
    held: dict[Path, dict[Path, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for x, recipe in naming.recipes.items():
        for path in (tuple(name.split(".")) for name in names_in(recipe)):
            for depth in range(1, len(path)):
                held[path[:depth]][path[depth:]].append(x)

    weights: dict[Tensor, Path] = {}
    found = Standard(weights, biases := set[Tensor](), embeddings := set[Path]())
    for path, own in held.items():
        matrices, vectors = own.get(("weight",), []), own.get(("bias",), [])
        if not matrices or not own.keys() <= {("weight",), ("bias",)} or any(len(x.shape) != 2 for x in matrices):
            continue
        plain = (x.role == "constant" and isinstance(naming.recipes[x], str) for x in (*matrices, *vectors))
        calls, adds = ([op for x in some for op in users[x]] for some in (matrices, vectors))
        if not all(plain) or not otherwise_read.isdisjoint([*matrices, *vectors]) or not busy[path] <= {*calls, *adds}:
            continue
        if any(op.inputs[0] not in matrices or not set(matrices).isdisjoint(op.inputs[1:]) for op in calls):
            continue
        if not vectors and matrices[0].dtype == "f32" and all(map(_is_lookup, calls)):
            embeddings.add(path)
        elif not all(isinstance(op, Matmul) for op in calls) or (
            vectors
            and (
                any(x.shape != matrices[0].shape[:1] or x in otherwise_read for x in vectors)
                or [_sole_reader(op, users, otherwise_read) for op in calls] != adds
                or any(op.label != "add" for op in adds)
            )
        ):
            continue
        weights |= dict.fromkeys(matrices, path)
        biases.update(vectors)
    return found


def _is_lookup(op: Op) -> bool:
    return isinstance(op, Lookup) or (isinstance(op, Gather) and op.axis == 0 and len(op.ids) == 1)


def _sole_reader(op: Op, users: Mapping[Tensor, list[Op]], outputs: Set[Tensor]) -> Op | None:
    """Through the reshapes that keep the last axis."""
    while len(users[op.output]) == 1 and op.output not in outputs:
        size, op = op.output.shape[-1:], users[op.output][0]
        if not isinstance(op, Reshape) or op.output.shape[-1:] != size:
            return op
    return None
