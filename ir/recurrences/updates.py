"""A linear recurrence, taken apart: what one step does to the state, and what is read from it."""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import NamedTuple

from ..graph import Op, Tensor, fixed_sizes
from ..ops import Reshape
from .algebra import Algebra
from .ops import Recurrence
from .terms import Factor, Form, Labels, Term, Unfit, atom, cuts, cuts_of, labels_at, relabelled, renamed


class Contraction(NamedTuple):
    """A term in which the state is summed along some labels."""

    term: Term  # without the state
    labels: Labels  # the state's own, in this term


class Update(NamedTuple):
    """The new state is the old one times the sum of `decays`, plus `gains` and `probes`."""

    labels: Labels
    decays: list[Term]
    gains: list[Term]
    probes: list[Contraction]  # as in the delta rule


class Read(NamedTuple):
    """A value in which the state is summed along some labels, before the step's writes or after them."""

    x: Tensor
    labels: Labels
    before: list[Contraction]
    after: list[Contraction]
    rest: list[Term]
    depth: int  # the reads of this state that it waits for, one after the other


def find_update(recurrence: Recurrence, opaque: Container[Tensor], points: set[int]) -> Update:
    """The state's labels cut it at `points`, and wherever else the update does."""
    state, final = recurrence.state, recurrence.writes[-1]
    points = points | cuts(fixed_sizes(state.shape))
    labels = labels_at(points)
    algebra, needed = Algebra({state: relabelled(atom(state), labels)}, opaque), recurrence.behind(final.output)
    for op in recurrence.ops:
        if op.output in needed and (op.output.storage is state or not algebra.linear.keys().isdisjoint(op.reads)):
            algebra.linear[op.output] = algebra.follow(op)
    form = algebra.linear[final.output]
    form = relabelled(form, labels_at(points | cuts_of(form.labels)))
    held, gains = _split(form, state)
    if (finer := cuts_of(form.labels).union(*(cuts_of(x.labels) for x in held))) != points:
        return find_update(recurrence, opaque, finer)
    decays = [x.term for x in held if x.labels == form.labels]
    return Update(form.labels, decays, gains, [x for x in held if x.labels != form.labels])


def find_reads(recurrence: Recurrence, opaque: Collection[Tensor], labels: Labels) -> list[Read]:
    """Every use of the state outside its own update, as far as the first sum. Its labels cut at least as `labels`."""
    graph, state, final = recurrence.graph, recurrence.state, recurrence.writes[-1]
    written = [final.output, final.value]
    while isinstance(written[-1].op, Reshape):
        written.append(written[-1].op.x)
    if state in written:
        raise Unfit("it is written with its own value")
    linear = dict.fromkeys(written, relabelled(atom(final.output), labels)) | {state: relabelled(atom(state), labels)}
    reads, opaque = list[Read](), set(opaque)
    algebra, depths = Algebra(linear, opaque), dict[Tensor, int]()
    for op in _outside_update(recurrence, written):
        depth = max((depths.get(x, 0) for x in op.reads), default=0)
        depths[op.output] = depth
        if linear.keys().isdisjoint(op.reads):
            continue
        if op.writes and op.output.storage is not state:
            raise Unfit(f"it is written to other state ({op.origin})")
        form = algebra.follow(op)
        (before, rest), (after, _) = _split(form, state), _split(form, final.output)
        if op.writes or any(set(x.labels) <= set(form.labels) for x in before + after):
            linear[op.output] = form
            continue
        rest = [term for term in rest if all(factor.x is not final.output for factor in term.factors)]
        reads.append(Read(op.output, form.labels, before, after, rest, depth))
        opaque.add(op.output)
        depths[op.output] = depth + 1
    if not linear.keys().isdisjoint(graph.outputs):
        raise Unfit("the step returns all of it")
    return reads


def with_labels(contraction: Contraction, outputs: Labels, labels: Labels) -> tuple[Term, Labels]:
    """The term and the labels of its result, once the state's own labels are called `labels`."""
    names = dict(zip(contraction.labels, labels, strict=True))
    term = renamed(contraction.term, {old: (new,) for old, new in names.items()})
    return term, tuple(names.get(label, label) for label in outputs)


def _split(form: Form, state: Tensor) -> tuple[list[Contraction], list[Term]]:
    """The terms that hold the state, and the others."""
    held, rest = [], []
    for term in form.terms:
        own: Factor | None = next((factor for factor in term.factors if factor.x is state), None)
        if own:
            held.append(Contraction(Term(term.scale, tuple(x for x in term.factors if x is not own)), own.labels))
        else:
            rest.append(term)
    return held, rest


def _outside_update(recurrence: Recurrence, written: Container[Tensor]) -> list[Op]:
    """The ops that are still needed once the state's last version is given."""
    needed, ops = set(recurrence.graph.outputs), []
    for op in reversed(recurrence.ops):
        if op.output not in written and (op.output in needed or (op.effect and op not in recurrence.writes)):
            needed.update(op.reads)
            ops.append(op)
    return ops[::-1]
