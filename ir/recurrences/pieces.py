"""State that is written and read a piece at a time, as by a loop over heads, becomes one state for each piece."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import pairwise

from ..builder import Builder
from ..graph import Op, Range, StepGraph, Tensor, along
from ..ops import Slice, Write
from ..passes.rewrite import rewrite


def split_state(graph: StepGraph, started: Container[Tensor]) -> StepGraph:
    """The `started` state, which may not begin as zeros, stays whole."""
    uses: dict[Tensor, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for x in op.inputs:
            if x.storage.role == "state" and x.storage not in started:
                uses[x.storage].append(op)
    returned = {x.storage for x in graph.outputs}
    axes = {x: axis for x, ops in uses.items() if x not in returned and (axis := _axis(x, ops)) is not None}
    pieces: dict[Tensor, dict[Range, Tensor]] = {x: {} for x in axes}
    for x, axis in axes.items():
        for part in (_part(op, axis) for op in uses[x]):
            name = f"{x.name}[{':, ' * axis}{part.start}{f':{part.start + part.size}' * (part.size != 1)}]"
            pieces[x].setdefault(part, Tensor(name, along(x.shape, axis, part.size), x.dtype, "state", origin=x.origin))
    versions = dict(pieces)  # for each version of the whole state, those of its pieces

    def rule(builder: Builder, op: Op, old: Op) -> Tensor | None:
        if not old.inputs or old.inputs[0] not in versions:
            return None
        before, part = versions[old.inputs[0]], _part(old, axes[old.inputs[0].storage])
        if not isinstance(op, Write):
            return before[part]
        whole = [Range(0, 1, size) for size in before[part].shape]
        written = builder.write(before[part], builder.reshape(op.value, before[part].shape), whole)
        versions[old.output] = before | {part: written}
        return written

    declared = (piece for x in graph.declared for piece in (pieces[x].values() if x in pieces else [x]))
    return replace(rewrite(graph, rule), declared=tuple(declared)) if pieces else graph


def _axis(x: Tensor, ops: Sequence[Op]) -> int | None:
    """The axis along which the ops take fixed ranges, if any two of those are equal or apart."""
    first = next((op for op in ops if isinstance(op, Write)), None)
    if first is None or first.whole:
        return None
    axis = next(at for at, part in enumerate(first.index) if part != (0, 1, x.shape[at]))
    for op in ops:
        if isinstance(op, Write) and op.target.storage is x and op.value.storage is not x and not op.ids:
            if any(part != (0, 1, x.shape[at]) for at, part in enumerate(op.index) if at != axis):
                return None
        elif not isinstance(op, Slice) or op.axis != axis:
            return None
    parts = {_part(op, axis) for op in ops}
    spans = [(a, a + n) for a, step, n in parts if step == 1 and isinstance(a, int) and isinstance(n, int) and n]
    apart = len(spans) == len(parts) and all(end <= start for (_, end), (start, _) in pairwise(sorted(spans)))
    return axis if apart else None


def _part(op: Op, axis: int) -> Range:
    part = op.index[axis] if isinstance(op, Write) else op.range if isinstance(op, Slice) else None
    assert part is not None
    return part
