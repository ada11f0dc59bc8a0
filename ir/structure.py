"""Ops as plain data, to hash or compare them: equal for equal computations, whatever their names and lines."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from .graph import Op, Score, Tensor


def structure(
    params: Sequence[Tensor], ops: Sequence[Op], outputs: Sequence[Tensor], ignored: Collection[str] = ()
) -> list[object]:
    """An item for each op, then one for the outputs. The attributes named in `ignored` are left out."""
    numbers = {x: number for number, x in enumerate([*params, *(op.output for op in ops)])}

    def operands(tensors: Sequence[Tensor]) -> list[object]:
        return [numbers.get(x, (x.name, x.sources)) for x in tensors]

    items = ((op.kind, attributes(op, ignored), op.output.shape, operands(op.inputs)) for op in ops)
    return [*items, operands(outputs)]


def attributes(op: Op, ignored: Collection[str] = ()) -> list[object]:
    kept = (x for name, x in op.attrs.items() if name not in ignored)
    return [structure(x.params, x.ops, [x.result], ignored) if isinstance(x, Score) else x for x in kept]
