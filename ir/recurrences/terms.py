"""Values as sums of products in index notation, where every spelling of one formula looks the same.

A label is one digit of a value's flat index. So a reshape changes nothing, and other ops split labels as they need to.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import NamedTuple

from ..graph import Tensor


class Unfit(Exception):
    """A recurrence is not of the form that was tried. The message says why, to users."""


@dataclass(frozen=True, eq=False)
class Label:
    size: int


Labels = tuple[Label, ...]


class Factor(NamedTuple):
    x: Tensor  # if it is a bool, its term is zero wherever it is false
    labels: Labels  # of its elements, in row-major order
    inverse: bool = False  # `1 / x`, or `not x`
    identity: bool = False  # whether it is the identity matrix


class Term(NamedTuple):
    """A product, summed over the labels that its form lacks."""

    scale: int
    factors: tuple[Factor, ...]


class Form(NamedTuple):
    labels: Labels
    terms: tuple[Term, ...]


def size_of(labels: Iterable[Label]) -> int:
    return prod(label.size for label in labels)


def labels_in(factors: Iterable[Factor]) -> Labels:
    return tuple(dict.fromkeys(label for factor in factors for label in factor.labels))


def cuts(sizes: Iterable[int]) -> set[int]:
    """Where axes of these sizes cut a flat index."""
    return set(accumulate(sizes, mul, initial=1))


def cuts_of(labels: Labels) -> set[int]:
    return cuts(label.size for label in labels)


def labels_at(points: Set[int]) -> Labels:
    """New labels, which cut an index at those points."""
    pairs = list(pairwise(sorted(points)))
    if any(after % before for before, after in pairs):
        raise Unfit("a reshape mixes its axes")
    return tuple(Label(after // before) for before, after in pairs)


def runs(labels: Labels, sizes: Iterable[int]) -> list[Labels]:
    """The labels of each axis."""
    rest, axes = list(labels), list[Labels]()
    for size in sizes:
        axis: Labels = ()
        while size_of(axis) < size:
            axis += (rest.pop(0),)
        axes.append(axis)
    return axes


def atom(x: Tensor, sizes: Iterable[int] = (), identity: bool = False) -> Form:
    labels = labels_at(cuts(sizes) | {1, x.row_size})
    return Form(labels, (Term(1, (Factor(x, labels, identity=identity),)),))


def renamed(term: Term, names: Mapping[Label, Labels]) -> Term:
    def rename(labels: Labels) -> Labels:
        return tuple(new for label in labels for new in names.get(label, (label,)))

    return Term(term.scale, tuple(factor._replace(labels=rename(factor.labels)) for factor in term.factors))


def relabelled(form: Form, labels: Labels) -> Form:
    """With labels that cut at least as finely. Those that it sums over are new too, so that it can meet itself."""
    names: dict[Label, Labels] = {x: (Label(x.size),) for term in form.terms for x in labels_in(term.factors)}
    names |= zip(form.labels, runs(labels, (label.size for label in form.labels)), strict=True)
    return Form(labels, tuple(renamed(term, names) for term in form.terms))


def by_axis(form: Form, shape: Sequence[int]) -> tuple[tuple[Term, ...], list[Labels]]:
    """The terms, and the labels of each axis."""
    form = relabelled(form, labels_at(cuts_of(form.labels) | cuts(shape)))
    return form.terms, runs(form.labels, shape)


def transposed(form: Form, shape: Sequence[int], order: Sequence[int]) -> Form:
    terms, axes = by_axis(form, shape)
    return Form(tuple(label for axis in order for label in axes[axis]), terms)


def broadcast(form: Form, shape: Sequence[int], to: Sequence[int]) -> Form:
    terms, axes = by_axis(form, [1] * (len(to) - len(shape)) + list(shape))
    grown = (axis or labels_at({1, size}) for axis, size in zip(axes, to, strict=True))
    return Form(sum(grown, ()), terms)


def aligned(forms: Sequence[Form]) -> list[Form]:
    """Forms of one size, with the same labels."""
    labels = labels_at(set[int]().union(*(cuts_of(form.labels) for form in forms)))
    return [relabelled(form, labels) for form in forms]


def negated(form: Form) -> Form:
    return Form(form.labels, tuple(Term(-term.scale, term.factors) for term in form.terms))


def inverted(form: Form) -> Form:
    """Of a form that is one factor."""
    ((_, (factor,)),) = form.terms
    return Form(form.labels, (Term(1, (Factor(factor.x, factor.labels, inverse=True),)),))


def plus(first: Form, second: Form) -> Form:
    first, second = aligned([first, second])
    return Form(first.labels, first.terms + second.terms)


def times(first: Form, second: Form) -> Form:
    first, second = aligned([first, second])
    terms = (Term(a.scale * b.scale, a.factors + b.factors) for a in first.terms for b in second.terms)
    return Form(first.labels, tuple(terms))


def summed(form: Form, shape: Sequence[int], axis: int) -> Form:
    terms, axes = by_axis(form, shape)
    for label in axes.pop(axis):
        terms = tuple(_summed_over(term, label) for term in terms)
    return Form(sum(axes, ()), terms)


def _summed_over(term: Term, label: Label) -> Term:
    if label not in labels_in(term.factors):
        return Term(term.scale * label.size, term.factors)
    for at, factor in enumerate(term.factors):
        rest, pair = term.factors[:at] + term.factors[at + 1 :], set(factor.labels)
        links = factor.identity and len(pair) == 2 and label in pair and label in labels_in(rest)
        if links and not any(pair <= set(x.labels) for x in rest):  # the identity matrix only renames the label
            return renamed(Term(term.scale, rest), {label: tuple(pair - {label})})
    return term
