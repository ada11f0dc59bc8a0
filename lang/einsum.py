"""`einsum`: a chain of `matvec` primitives, with views around them."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple

from lanec.base.errors import Error
from lanec.base.units import counted
from lanec.ir.affine import Dim, nominal
from lanec.ir.graph import Range, Tensor, shape_text, viewed
from lanec.ir.ops import Matvec, Reduce

from .emitter import Emitter
from .limits import MAX_EINSUM_OPERANDS
from .values import Value, describe

TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
SUBSCRIPTS = re.compile(rf"{TERM}(,{TERM})*(->{TERM})?")
USAGE = 'a letter names each axis, and `...` the rest: `einsum("...ij,jk->...ik", a, b)`'

Labels = Sequence[str]  # a letter for each axis. The axes of `...` are `...1`, `...2` and so on, from the last.


class Term(NamedTuple):
    """A tensor whose axes have distinct labels."""

    x: Tensor
    labels: Labels

    @property
    def sizes(self) -> dict[str, Dim]:
        return dict(zip(self.labels, self.x.shape, strict=True))


def einsum(b: Emitter, subscripts: Value, operands: Sequence[Value]) -> Tensor:
    if len(operands) > MAX_EINSUM_OPERANDS:
        raise Error("`einsum` has too many operands", f"the limit is {MAX_EINSUM_OPERANDS}; take it in steps")
    dtype = b.number_type(*operands)
    tensors = [b.tensor(x, dtype) for x in operands]
    inputs, output = _parsed(subscripts, tensors)
    sizes: dict[str, Dim] = {}
    tensors = [_measured(b, x, labels, sizes) for x, labels in zip(tensors, inputs, strict=True)]
    if any(not isinstance(sizes[label], int) for label in output[1:]):
        shape = shape_text(tuple(sizes[label] for label in output))
        raise Error(f"`einsum` cannot give the shape {shape}", "a row count must lead the result, or be summed")
    terms = [_term(b, x, labels, sizes) for x, labels in zip(tensors, inputs, strict=True)]
    terms = [_summed(b, term, _needed(terms, output, [at])) for at, term in enumerate(terms)]
    while len(terms) > 1:
        b.spend(len(terms) ** 3)
        pair = min(combinations(range(len(terms)), 2), key=lambda pair: _cost(terms, output, pair))
        product = _contracted(b, terms[pair[0]], terms[pair[1]], _needed(terms, output, pair))
        terms = [product, *(term for at, term in enumerate(terms) if at not in pair)]
    return _arranged(b, terms[0], [[label] for label in output])


def _parsed(subscripts: Value, tensors: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    """The labels of each operand, and of the result."""
    if not isinstance(subscripts, str) or not SUBSCRIPTS.fullmatch(text := subscripts.replace(" ", "")):
        raise Error(f"`einsum` cannot read {describe(subscripts)} as subscripts", USAGE)
    left, arrow, right = text.partition("->")
    if len(parts := left.split(",")) != len(tensors):
        raise Error(f'"{left}" names {counted(len(parts), "operand")}, but `einsum` got {len(tensors)}', USAGE)
    spare = [len(x.shape) - len(part.replace("...", "")) for part, x in zip(parts, tensors, strict=True)]
    for part, x, count in zip(parts, tensors, spare, strict=True):
        if count < 0 or (count and "..." not in part):
            raise Error(f'"{part}" does not fit the shape {shape_text(x.shape)}', USAGE)
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    for label in filter(str.isalpha, right):
        if label not in left or right.count(label) > 1:
            raise Error(f"the result cannot have this `{label}`", "it takes labels of the operands, each at most once")
    if max(spare) and "..." not in right:
        raise Error("the result leaves out the axes of `...`", "write `...` in it too; to sum those axes, name them")
    return list(map(_labels, parts, spare)), _labels(right, max(spare))


def _labels(part: str, spare: int) -> Labels:
    before, _, after = part.partition("...")
    return [*before, *(f"...{back}" for back in range(spare, 0, -1)), *after]


def _measured(b: Emitter, x: Tensor, labels: Labels, sizes: dict[str, Dim]) -> Tensor:
    """Adds an operand's sizes to those of the labels. A size of 1 broadcasts, but not within one operand."""
    if labels and labels[0] in sizes:
        x = b.with_rows(x, sizes[labels[0]])
    own: dict[str, Dim] = {}
    for label, size in zip(labels, x.shape, strict=True):
        known = own.get(label, sizes.get(label, 1))
        if size != known and (label in own or 1 not in (size, known)):
            name = label if label.isalpha() else "..."
            raise Error(f"`{name}` stands for axes of sizes {known} and {size}", "make them equal, or use two labels")
        own[label] = size
    sizes |= {label: size for label, size in own.items() if sizes.get(label, 1) == 1}
    return x


def _term(b: Emitter, x: Tensor, labels: Labels, sizes: dict[str, Dim]) -> Term:
    """Drops the axes that broadcast, and takes the diagonal where a label is repeated."""
    axes = [axis for axis, label in enumerate(labels) if x.shape[axis] == sizes[label]]
    x, labels = b.reshape(x, tuple(x.shape[axis] for axis in axes)), [labels[axis] for axis in axes]
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == twice][:2]
        rest, size = [axis for axis in range(len(labels)) if axis not in pair], nominal(sizes[twice])
        x = b.transpose(x, rest + pair)
        x = b.slice(b.reshape(x, (*x.shape[:-2], size * size)), len(rest), Range(0, size + 1, size))
        labels = [*(labels[axis] for axis in rest), twice]
    return Term(x, labels)


def _needed(terms: Sequence[Term], output: Labels, without: Collection[int]) -> set[str]:
    """The labels of the result, and of all the terms but some."""
    return set(output).union(*(term.labels for at, term in enumerate(terms) if at not in without))


def _cost(terms: Sequence[Term], output: Labels, pair: Sequence[int]) -> tuple[bool, bool, int]:
    """Pairs with two row counts come last, and outer products before them. The others go by their work."""
    first, second = (terms[at].sizes for at in pair)
    sizes, needed = first | second, _needed(terms, output, pair)
    written = prod(nominal(size) for label, size in sizes.items() if label in needed)
    counts = sum(not isinstance(size, int) for size in sizes.values())
    return counts > 1, first.keys().isdisjoint(second), prod(map(nominal, sizes.values())) + written


def _summed(b: Emitter, term: Term, needed: Collection[str]) -> Term:
    x = term.x
    for axis, label in reversed(list(enumerate(term.labels))):
        if label not in needed and x.shape[axis] != 1:
            x = b.add(Reduce(x, "sum", axis))
    kept = {label: size for label, size in term.sizes.items() if label in needed}
    return Term(b.reshape(x, tuple(kept.values())), list(kept))


def _arranged(b: Emitter, term: Term, axes: Sequence[Labels]) -> Tensor:
    """Each axis merges some labels. One that the term lacks has size 1."""
    sizes = term.sizes
    x = b.transpose(term.x, [term.labels.index(label) for axis in axes for label in axis if label in sizes])
    return b.reshape(x, tuple(prod(sizes.get(label, 1) for label in axis) for axis in axes))


def _contracted(b: Emitter, first: Term, second: Term, needed: Collection[str]) -> Term:
    """A matmul that keeps the order of the matrix's axes, so that stored weights keep their format."""
    vector, matrix = sorted((first, second), key=lambda term: (_holds_weights(term.x), term.x.rows is None))
    chosen = matrix.x.role != "constant" and _holds_weights(matrix.x)  # as in `experts[ids]`
    sizes = matrix.sizes | vector.sizes if chosen else vector.sizes | matrix.sizes
    own = [label for label in matrix.labels[-2 if chosen else 0 :] if isinstance(sizes[label], int)]
    inputs = [label for label in own if label not in needed]
    outputs = [label for label in own if label not in vector.labels]
    if not (inputs and outputs):
        inputs, outputs = [], []
    lead = [label for label in sizes if label not in inputs + outputs]
    lead.sort(key=lambda label: isinstance(sizes[label], int))
    axes = [[label] for label in lead]
    if inputs:
        batch = axes if len(matrix.labels) > len(inputs + outputs) else []
        x = b.add(Matvec(_arranged(b, matrix, [*batch, outputs, inputs]), _arranged(b, vector, [*axes, inputs])))
    else:
        x = b.map("mul", _arranged(b, vector, axes), _arranged(b, matrix, axes))
    labels = lead + outputs
    return _summed(b, Term(b.reshape(x, tuple(sizes[label] for label in labels)), labels), needed)


def _holds_weights(x: Tensor) -> bool:
    return len(x.shape) > 1 and (x.role == "constant" or all(y.role == "constant" for y in viewed(x)))
