"""Follows values that are linear in a state through the ops of a step, and turns forms back into ops."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import reduce
from typing import NoReturn

import numpy as np

from ..builder import Builder
from ..constants import stored_behind
from ..graph import Array, Op, Tensor, fixed_sizes
from ..interpreter import Constants
from ..ops import Broadcast, Copy, Literal, Map, Matmul, Matvec, Reduce, Reshape, Transpose, Write, broadcast_shapes
from .terms import (
    Factor,
    Form,
    Label,
    Labels,
    Term,
    Unfit,
    atom,
    broadcast,
    inverted,
    labels_in,
    negated,
    plus,
    size_of,
    summed,
    times,
    transposed,
)

MOST_TERMS = 256
MOST_WRITES = 8  # the outer products that a state may gain in one step
DEEPEST = 24  # the ops that are looked through, behind a value that does not depend on the state
LARGEST_IDENTITY = 1 << 22  # elements


class Algebra:
    """`linear` holds the forms of the values that depend on the state. Each term has at most one factor that does.

    Any other value is one factor, unless it is a view, or is made of smaller values as an outer product is.
    """

    def __init__(self, linear: dict[Tensor, Form], opaque: Container[Tensor]) -> None:
        self.linear = linear
        self._opaque = opaque  # the values that are never looked through
        self._others: dict[Tensor, Form] = {}

    def follow(self, op: Op) -> Form:
        """The form of an op that reads a value in `linear`."""
        args = op.reads
        held = [x in self.linear for x in args]
        multiplied = (op.label == "mul" or isinstance(op, Matvec)) and all(held)
        if multiplied or (op.label == "div" and held[1]):
            raise Unfit(f"it is not linear: it is multiplied or divided by itself ({op.origin})")
        return self._applied(op, DEEPEST)

    def form(self, x: Tensor, depth: int = DEEPEST) -> Form:
        if x in self.linear:
            return self.linear[x]
        if x not in self._others:
            self._others[x] = self._expanded(x, depth)
        return self._others[x]

    def _expanded(self, x: Tensor, depth: int) -> Form:
        if size := _identity_size(x):
            return atom(x, (size, size), identity=True)
        if isinstance(x.op, Literal) and not x.op.value.any():
            return Form(atom(x).labels, ())
        if x.op is None or x.op.writes or x in self._opaque or not depth:
            return atom(x)
        try:
            form = self._applied(x.op, depth - 1)
        except Unfit:
            return atom(x)
        return form if isinstance(x.op, Reshape | Transpose | Broadcast) or self._is_wide(x.op, form) else atom(x)

    def _is_wide(self, op: Op, form: Form) -> bool:
        """Whether the form says more than the value does: that no one factor spans it."""
        if isinstance(op, Matvec | Matmul | Reduce):
            length = op.x.shape[op.axis] if isinstance(op, Reduce) else op.vector.shape[-1]
            if length not in range(MOST_WRITES + 1) and len(form.terms) == 1:
                return False
        factors = [factor for term in form.terms for factor in term.factors]
        spanned = set(form.labels).intersection(form.labels if len(form.terms) == 1 else labels_in(factors))
        return not any(spanned.issubset(factor.labels) and not factor.identity for factor in factors)

    def _applied(self, op: Op, depth: int) -> Form:
        shapes = [x.shape for x in (op.output, *op.reads)]
        if not all(isinstance(size, int) and size for shape in shapes for size in shape):
            _refuse(op)
        shape = fixed_sizes(op.output.shape)

        def spread(x: Tensor, single: bool = False) -> Form:
            return broadcast(self._single(x) if single else self.form(x, depth), fixed_sizes(x.shape), shape)

        match op:
            case Reshape(x) | Copy(x) | Broadcast(x) if x.row_size == op.output.row_size:
                return self.form(x, depth)
            case Write(value=x) if op.whole:
                return self.form(x, depth)
            case Broadcast(x):
                return spread(x)
            case Transpose(x, order):
                return transposed(self.form(x, depth), fixed_sizes(x.shape), order)
            case _ if op.output.dtype != "f32":
                _refuse(op)
            case Map((x,), "neg"):
                form = negated(spread(x))
            case Map((x,), "f32") if x.dtype == "f32":
                form = spread(x)
            case Map((x, y), "add"):
                form = plus(spread(x), spread(y))
            case Map((x, y), "sub"):
                form = plus(spread(x), negated(spread(y)))
            case Map((x, y), "mul"):
                form = times(spread(x), spread(y))
            case Map((x, y), "div"):
                form = times(spread(x), inverted(spread(y, single=True)))
            case Map((condition, x, y), "where"):
                mask = spread(condition, single=True)
                form = plus(times(mask, spread(x)), times(inverted(mask), spread(y)))
            case Reduce(x, "sum", axis):
                form = summed(self.form(x, depth), fixed_sizes(x.shape), axis)
            case Matvec(matrix, vector) | Matmul(matrix, vector, ()):
                sizes = fixed_sizes(matrix.shape), fixed_sizes((*vector.shape[:-1], 1, vector.shape[-1]))
                both = fixed_sizes(broadcast_shapes(*sizes))
                pair = (broadcast(self.form(x, depth), size, both) for x, size in zip(op.inputs, sizes, strict=True))
                form = summed(times(*pair), both, -1)
            case _:
                _refuse(op)
        if len(form.terms) > MOST_TERMS:
            raise Unfit(f"its update has over {MOST_TERMS} terms ({op.origin})")
        return form

    def _single(self, x: Tensor) -> Form:
        """As one factor."""
        form = self.form(x)
        match form.terms:
            case (Term(1, (Factor(inverse=False) as factor,)),) if set(factor.labels) <= set(form.labels):
                return form
        return atom(x)


def _refuse(op: Op) -> NoReturn:
    if isinstance(op, Write):
        raise Unfit(f"only a part of it is written ({op.origin})")
    what = {"product": "a matmul with weights"}.get(op.label, f"`{op.label}`")
    raise Unfit(f"it passes through {what} ({op.origin})")


def fixed_value(x: Tensor) -> Array | None:
    """The value of a constant that no weight enters."""
    if x.role != "constant" or any(stored_behind([x])):
        return None
    return Constants(lambda _: np.empty(0))[x]


def _identity_size(x: Tensor) -> int:
    match [size for size in x.shape if size != 1]:
        case [int(size), other] if size == other and x.row_size <= LARGEST_IDENTITY:
            value = fixed_value(x)
            if value is not None and np.array_equal(value.reshape(size, size), np.eye(size)):
                return size
    return 0


def arranged(builder: Builder, factor: Factor, labels: Labels) -> Tensor:
    """The factor's tensor with an axis for each label, of size 1 where it lacks the label."""
    own = factor.labels
    x = builder.reshape(factor.x, tuple(label.size for label in own))
    x = builder.transpose(x, [own.index(label) for label in labels if label in own])
    return builder.reshape(x, tuple(label.size if label in own else 1 for label in labels))


def evaluated(builder: Builder, terms: Iterable[Term], labels: Labels) -> Tensor:
    """Ops for a sum of terms. The result has an axis for each label, of size 1 if no term has the label."""
    parts = [arranged(builder, _contracted(builder, term, labels), labels) for term in terms]
    if not parts:
        return builder.literal(np.zeros((1,) * len(labels)), "f32")
    return reduce(lambda x, y: builder.map("add", x, y), parts)


def merged(builder: Builder, x: Tensor, lead: int, axes: Sequence[Labels]) -> Tensor:
    """`x` has `lead` axes, and then one for each label. Each run of labels becomes one axis of its full size."""
    kept = x.shape[:lead]
    x = builder.broadcast(x, (*kept, *(label.size for axis in axes for label in axis)))
    return builder.reshape(x, (*kept, *map(size_of, axes)))


def _contracted(builder: Builder, term: Term, labels: Labels) -> Factor:
    factors = list(term.factors)
    if term.scale != 1:
        factors.append(Factor(builder.literal(term.scale, "f32"), ()))
    for label in (label for label in labels_in(term.factors) if label not in labels):
        x, own, *_ = _multiplied(builder, [factor for factor in factors if label in factor.labels], (*labels, label))
        total = builder.add(Reduce(x, "sum", own.index(label)))
        factors = [factor for factor in factors if label not in factor.labels]
        factors.append(Factor(total, tuple(other for other in own if other is not label)))
    return _multiplied(builder, factors, labels)


def _multiplied(builder: Builder, factors: Sequence[Factor], order: Sequence[Label]) -> Factor:
    """The smallest factors come first. Masks come last, and hide what is not finite, as `where` does."""
    present = labels_in(factors)
    labels = tuple(label for label in dict.fromkeys((*order, *present)) if label in present)
    product: Tensor | None = None
    for factor in sorted(factors, key=lambda factor: (factor.x.dtype == "bool", factor.x.row_size)):
        x = arranged(builder, factor, labels)
        if product is None and x.dtype != "bool" and not factor.inverse:
            product = x
            continue
        product = product or builder.literal(1, "f32")
        if x.dtype == "bool":
            arms = (product, builder.literal(0, "f32"))
            product = builder.map("where", x, *arms[:: -1 if factor.inverse else 1])
        else:
            product = builder.map("div" if factor.inverse else "mul", product, x)
    return Factor(product or builder.literal(1, "f32"), labels)
