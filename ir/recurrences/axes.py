"""Sorts the labels of a state into heads, keys and values, so that its update and its reads are products of vectors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from .algebra import MOST_WRITES
from .terms import Labels, Term, Unfit, labels_in, size_of
from .updates import Read, Update, with_labels

MOST_LABELS = 7  # of one state: each way to sort them is tried
MOST_QUERIES = 32  # vectors that one term may multiply the state by


class Axes(NamedTuple):
    """What each label of a state is."""

    heads: Labels
    keys: Labels
    values: Labels

    def swapped(self) -> Axes:
        return Axes(self.heads, self.values, self.keys)


class Product(NamedTuple):
    """A term as `left`, which has the labels of the keys, times `right`. They share the labels in `rank`."""

    left: Term
    right: Term
    rank: Labels


class Written(NamedTuple):
    """Keys that one step writes, with the terms of their values and of their probes."""

    key: Product
    values: list[Term]
    probes: list[Term]


class Query(NamedTuple):
    """One term of a read."""

    read: Read
    when: str  # "before" or "after" the step's writes
    side: Axes  # its keys are the labels that are summed
    product: Product
    outputs: Labels


def best_axes(update: Update, reads: Sequence[Read]) -> Axes:
    """Of the ways that fit: the one with the fewest diagonal decays, and then the largest matrices.

    If none fits, the reason is that of the one which got furthest.
    """
    labels, fitting = update.labels, list[tuple[tuple[int, ...], Axes]]()
    failure = (-1, Unfit("it is not a matrix that gains an outer product"))
    for roles in product(range(3), repeat=len(labels)) if len(labels) <= MOST_LABELS else ():
        axes = Axes(*(tuple(x for x, role in zip(labels, roles, strict=True) if role == n) for n in range(3)))
        if not axes.keys or not axes.values:
            continue
        passed = 0
        try:
            writes_of(update, axes)
            passed += 1
            diagonal = sum(is_diagonal(terms, axes) for terms in decays_of(update, axes))
            passed += 1
            swaps = sum(query.side != axes for query in queries_of(reads, labels, axes))
            fitting.append(((diagonal, size_of(axes.heads), swaps), axes))
        except Unfit as unfit:
            failure = max(failure, (passed, unfit), key=lambda pair: pair[0])
    if not fitting:
        raise failure[1]
    return min(fitting, key=lambda pair: pair[0])[1]


def writes_of(update: Update, axes: Axes) -> list[Written]:
    """Terms with the same keys share one write, as those of the delta rule do."""
    writes: dict[object, Written] = {}

    def write(found: Product) -> Written:
        return writes.setdefault((frozenset(Counter(found.left.factors).items()), found.rank), Written(found, [], []))

    for term in update.gains:
        found = _product(term, axes)
        write(found).values.append(found.right)
    for probe in update.probes:
        moved = {own: read for own, read in zip(update.labels, probe.labels, strict=True) if own is not read}
        found = _product(probe.term, axes)
        if tuple(moved) != axes.keys or set(moved.values()) & {*update.labels, *labels_in(found.left.factors)}:
            raise Unfit("its update mixes its elements in another way than the delta rule does")
        write(found).probes.append(with_labels(probe._replace(term=found.right), (), update.labels)[0])
    if not 0 < sum(size_of(each.key.rank) for each in writes.values()) <= MOST_WRITES:
        raise Unfit(f"it does not gain from 1 to {MOST_WRITES} outer products")
    return list(writes.values())


def decays_of(update: Update, axes: Axes) -> tuple[list[Term], list[Term]]:
    """The decay along the keys, and that along the values. Each is a sum of terms."""
    if any(set(labels_in(probe.term.factors)) & set(axes.values) for probe in update.probes):
        raise Unfit("its delta rule has a rate for each value")
    factors, one = [x for term in update.decays for x in term.factors], [Term(1, ())]
    along_values = tuple(x for x in factors if not set(x.labels).isdisjoint(axes.values))
    if not along_values:
        return update.decays, one
    if update.probes:
        raise Unfit("its delta rule reads it along one axis, and it decays along the other")
    if set(labels_in(factors)).isdisjoint(axes.keys):
        return one, update.decays
    if len(update.decays) > 1 or not set(labels_in(along_values)) <= set(axes.heads + axes.values):
        raise Unfit("each of its elements decays at its own rate")
    others = tuple(x for x in factors if x not in along_values)
    return [Term(update.decays[0].scale, others)], [Term(1, along_values)]


def is_diagonal(decay: Sequence[Term], axes: Axes) -> bool:
    return any(not set(labels_in(term.factors)).isdisjoint(axes.keys + axes.values) for term in decay)


def queries_of(reads: Sequence[Read], labels: Labels, axes: Axes) -> Iterator[Query]:
    for read in reads:
        for when, contraction in [("before", x) for x in read.before] + [("after", x) for x in read.after]:
            term, outputs = with_labels(contraction, read.labels, labels)
            side = axes if set(axes.keys).isdisjoint(outputs) else axes.swapped()
            spans = any(set(x.labels) & set(side.keys) and set(x.labels) & set(side.values) for x in term.factors)
            if spans or not set(side.keys).isdisjoint(outputs):
                raise Unfit(f"it is read in another way than by a product with a vector ({read.x.origin})")
            found = _product(term, side, outputs)
            if size_of(found.rank) > MOST_QUERIES:
                raise Unfit(f"it is multiplied by over {MOST_QUERIES} vectors at once ({read.x.origin})")
            yield Query(read, when, side, found, outputs)


def _product(term: Term, axes: Axes, outputs: Labels = ()) -> Product:
    """A mask on whole heads stands on both sides, so that it hides what is not finite on either."""
    left = [x for x in term.factors if not set(x.labels).isdisjoint(axes.keys)]
    right = [x for x in term.factors if set(x.labels).isdisjoint(axes.keys)]
    if not set(labels_in(left)).isdisjoint(axes.values):
        raise Unfit("it does not gain an outer product")
    left += [x for x in right if x.x.dtype == "bool" and set(x.labels) <= set(axes.heads)]
    shared = set(outputs + labels_in(right)).difference(axes.heads, axes.keys)
    rank = tuple(label for label in labels_in(left) if label in shared)
    return Product(Term(1, tuple(left)), Term(term.scale, tuple(right)), rank)
