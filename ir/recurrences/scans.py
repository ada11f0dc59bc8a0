"""Linear recurrences that run on all rows at once: matrices that gain outer products, and elementwise ones."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ..builder import Builder
from ..graph import Op, Tensor, reachable
from ..ops import Map, Matvec, Reduce, View
from .algebra import evaluated, merged
from .axes import best_axes
from .matrices import Matrices
from .ops import Derived, ElementwiseScan, History, Recurrence
from .terms import Term, cuts_of
from .updates import Update, find_reads, find_update


def derive_scan(recurrence: Recurrence, builder: Builder, opaque: Collection[Tensor]) -> Derived:
    update = find_update(recurrence, opaque, set())
    if not update.probes and not _is_widened(recurrence):
        return _elementwise(recurrence, builder, update)
    while True:
        reads = find_reads(recurrence, opaque, update.labels)
        points = cuts_of(update.labels).union(*(cuts_of(x.labels) for read in reads for x in read.before + read.after))
        if points == cuts_of(update.labels):
            return Matrices(builder, update, best_axes(update, reads), recurrence.initial).derived(reads)
        update = find_update(recurrence, opaque, points)


def _is_widened(recurrence: Recurrence) -> bool:
    """Whether the update makes a value of the state's size from smaller ones. It is too large to keep for each row."""
    size = recurrence.state.row_size

    def behind(x: Tensor) -> Sequence[Tensor]:
        own = x.storage is recurrence.state or isinstance(x.op, Map | View | Matvec | Reduce)
        return x.op.reads if x.op and own and x.role != "constant" and x.row_size >= size else ()

    made = reachable([recurrence.writes[-1].output], behind)
    return any(x.op and behind(x) and is_outer_product(x.op) for x in made)


def is_outer_product(op: Op) -> bool:
    """Whether it spreads each of two values along an axis of the other. So does a value that scales a weight."""
    if not isinstance(op, Map | Matvec):
        return False
    smaller = all(x.role == "constant" or x.row_size < op.output.row_size for x in op.inputs)
    return smaller and sum(x.row_size > 1 for x in op.inputs) > 1


def _elementwise(recurrence: Recurrence, builder: Builder, update: Update) -> Derived:
    state, size = recurrence.state, recurrence.state.row_size

    def flat(terms: Sequence[Term]) -> Tensor:
        return merged(builder, evaluated(builder, terms, update.labels), 0, [update.labels])

    initial = recurrence.initial and builder.reshape(recurrence.initial, (size,))
    decay = None if update.decays == [Term(1, ())] else flat(update.decays)
    operands = {"decay": decay, "gain": flat(update.gains), "initial": initial}
    new = builder.add(ElementwiseScan.of(operands, (size,), "f32"))
    operands = {"x": new, "initial": initial and builder.reshape(initial, (1, size))}
    old = builder.add(History.of(operands, (1, size), "f32", (1,)))
    values = {write.output: write.value for write in recurrence.writes if write.whole}
    for version, value in ((state, old), (recurrence.writes[-1].output, new)):
        values[version] = builder.reshape(value, state.shape)
    return Derived("a linear recurrence in each element: a parallel scan", values)
