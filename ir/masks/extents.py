"""What a mask leaves of an axis: a range of it, as functions of the position, and the one value that all others have.

What a mask leaves out is taken to be finite, so that `0 * x` is 0 there, and `x - inf` is `-inf`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from math import inf
from typing import NamedTuple

from ..affine import Affine, Dim, Opaque, Term, bounds, leaves, of, rebuild
from ..batching.positions import POS, extremes, greater, lesser
from ..batching.state import StateUses
from ..kernels.expr import Apply, Expr, Load, Position, Substitution, constant, dtype_of, symbols, walk
from ..ops import Reduce
from .elements import DEEPEST, Elements, folded, number, reduced_size

Analysis = Callable[[], StateUses]

LOW = -1e4  # a score this low has no weight beside one that is not masked
SWAMPS = 1e9  # adding this much to a score leaves nothing of it
MOST_EXTENTS = 3
EXACT = 2**24  # the whole numbers that an f32 holds

# For each function, the operands that decide its result alone.
ABSORBING = {"and": (0,), "or": (1,), "mul": (0,), "minimum": (-inf,), "maximum": (inf,), "add": (-inf, inf)}


class Extent(NamedTuple):
    span: tuple[Dim, Dim] | None  # the first index and the end; none if the value is the same all along the axis
    outside: Expr
    low: bool = False  # `outside` is a masked score, less some other
    faint: bool = False  # it is the weight of one, and so 0 unless every score is masked


class Extents:
    """Of the elements along one axis, whose index is `key`."""

    def __init__(self, elements: Elements, state: Analysis, size: int) -> None:
        self._elements, self._state, self.size = elements, state, size
        self.key = elements.index(size)
        self.name = symbols(Position(self.key)).pop()
        self._found: dict[tuple[Expr, bool], list[Extent]] = {}
        self._depth = 0

    def varies(self, value: Expr) -> bool:
        return self.name in symbols(value)

    def best(self, value: Expr) -> tuple[Dim, Dim, Expr] | None:
        """The range that is shortest at position 0, within the axis, and the value outside. None if it saves little."""
        found = []
        for span, outside, *_ in self._of(value, blank=False):
            end = lesser(greater(span[1], 0), self.size) if span else 0
            found.append((lesser(greater(span[0], 0), end) if span else 0, end, outside))
        lengths = [rebuild(end - first, lambda _: 0) for first, end, _ in found]
        return found[lengths.index(min(lengths))] if found and 2 * min(lengths) <= self.size else None  # type: ignore

    def shows(self, value: Expr, key: Dim) -> bool:
        """Whether no mask can hide one key, at any position."""

        def decided(value: Expr, depth: int = DEEPEST) -> Expr:
            value = self._elements.opened(value) if self.varies(value) and depth else value
            if not isinstance(value, Apply):
                return value
            if (sign := self._difference(value)) is not None:
                low, high = extremes(Substitution({self.name: key}).index(sign))
                if value.fn in ("lt", "le") and (high < 0 or low >= 0):
                    return constant(high < 0, "bool")
            value = value._replace(args=tuple(decided(arg, depth - 1) for arg in value.args))
            choice = number(value.args[0]) if value.fn == "where" else None
            return folded(value) if choice is None else value.args[1 if choice else 2]

        return not any((number(x) or 0) <= LOW for x in walk(decided(value)))

    def _of(self, value: Expr, blank: bool) -> list[Extent]:
        """Each is true. With `blank`, the rows of a cache that no call has written count as zeros."""
        if not self.varies(value):
            return [Extent(None, value)]
        if (value, blank) not in self._found:
            self._depth += 1
            found = self._find(self._elements.opened(value), blank) if self._depth <= DEEPEST else []
            self._depth -= 1
            self._found[value, blank] = _merged(found)
        return self._found[value, blank]

    def _find(self, value: Expr, blank: bool) -> list[Extent]:
        if isinstance(value, Load):
            return self._loaded(value, blank)
        if not isinstance(value, Apply):
            return []
        if (difference := self._difference(value)) is not None:
            return self._compared(value.fn, difference)
        options = [self._of(arg, blank) for arg in value.args]
        found = (_applied(value, chosen) for chosen in product(*([*each, None] for each in options)))
        extents = [extent for extent in found if extent]
        for side, other in ((0, 1), (1, 0)) if value.fn in ("add", "sub", "mul") else ():
            for own in options[side]:
                size = number(own.outside) or 0
                if value.fn != "mul" and abs(size) >= SWAMPS and not options[other]:
                    extents.append(own._replace(outside=constant(-size if side and value.fn == "sub" else size, "f32")))
                elif value.fn == "mul" and own.faint:
                    zeros = (x for x in self._of(value.args[other], blank=True) if number(x.outside) == 0)
                    extents += [x._replace(span=_hull([x, own])) for x in zeros]
        return [extent for extent in extents if dtype_of(extent.outside) == dtype_of(value)]

    def _loaded(self, load: Load, blank: bool) -> list[Extent]:
        x = self._elements.tensors[load.slot]
        if blank and x.storage.role == "state" and (use := self._state()[x.storage]).paged and use.kind != "unchanged":
            own = self._elements.read(self._elements.pos, ())
            assert isinstance(own, Position)
            written = self._compared("lt", load.at[0] - own.value // use.every - 1)
            return [Extent(x.span, constant(0, load.dtype)) for x in written if not number(x.outside)]
        if not (size := reduced_size(x.op)) or x.op is None or x.op.label == "argmax":
            return []
        scale = size if not isinstance(x.op, Reduce) or x.op.fn == "sum" else 1
        terms = self._of(self._elements.term(x.op, load.at, self._elements.index(size)), blank)
        known = (term for term in terms if number(term.outside) is not None)
        return [
            Extent(x.span, folded(Apply("mul", load.dtype, (x.outside, constant(scale, load.dtype))))) for x in known
        ]

    def _difference(self, value: Apply) -> Dim | None:
        """Of the two sides of a comparison of whole numbers. That of `<=` is one less, as if it were `<`."""
        if value.fn not in ("lt", "le", "eq", "ne"):
            return None
        left, right = map(self._whole, value.args)
        return None if left is None or right is None else left - right - (value.fn == "le")

    def _whole(self, value: Expr, depth: int = 4) -> Dim | None:
        value = self._elements.opened(value)
        if isinstance(value, Position):
            return value.value
        whole: Dim | None = None
        if (size := number(value)) is not None and abs(size) <= EXACT and size == int(size):
            whole = int(size)
        elif isinstance(value, Apply) and value.fn in ("f32", "add", "sub") and dtype_of(value) == "f32" and depth:
            first, *rest = parts = [self._whole(arg, depth - 1) for arg in value.args]
            if None not in parts:
                whole = first + sum(rest) * (-1 if value.fn == "sub" else 1)  # type: ignore
        return whole if whole is not None and max(map(abs, bounds(whole))) <= EXACT else None

    def _compared(self, fn: str, difference: Dim) -> list[Extent]:
        """Where `difference` is below zero, or is zero. It must be `factor * ((key + offset) // by) + rest`."""
        keyed = (
            [term for term in difference.terms if self.varies(Position(of(term[0])))]
            if isinstance(difference, Affine)
            else []
        )
        if len(keyed) != 1:
            return []
        ((atom, factor),) = keyed
        divided = isinstance(atom, Term) and atom.kind == "//"
        offset, by = (
            (atom.operand - self.key, atom.by) if isinstance(atom, Term) and divided else (of(atom) - self.key, 1)
        )
        rest = difference - of(atom) * factor
        if not symbols(Position(offset)) | symbols(Position(rest)) <= {POS} or any(map(has_data, (offset, rest))):
            return []
        no, yes = constant(False, "bool"), constant(True, "bool")

        def seam(rest: Dim) -> Dim:
            """The first key at which `abs(factor) * atom + rest` is no longer below zero."""
            return (abs(factor) - 1 - rest) // abs(factor) * by - offset

        if fn in ("eq", "ne"):
            rest = rest if factor > 0 else -rest
            return [Extent((seam(rest), seam(rest - 1)), no if fn == "eq" else yes)]
        at, before, after = (seam(rest), yes, no) if factor > 0 else (seam(-rest - 1), no, yes)
        return [Extent((0, at), after), Extent((at, self.size), before)]


def has_data(index: Dim) -> bool:
    return any(isinstance(leaf, Opaque) for leaf in leaves(index))


def _applied(value: Apply, args: Sequence[Extent | None]) -> Extent | None:
    """None stands for an operand of which nothing is assumed."""
    fn, known = value.fn, [arg for arg in args if arg]
    numbers = [number(arg.outside) if arg else None for arg in args]
    if fn == "where":
        condition, chosen = args[0], args[1 if numbers[0] else 2]
        if condition and numbers[0] is not None:
            return chosen and chosen._replace(span=_hull([condition, chosen]))
        if not condition and numbers[1] is not None and numbers[1] == numbers[2]:
            return Extent(_hull(known), known[0].outside)
    if len(known) == 1 and len(args) == 2:
        size = numbers[side := int(args[0] is None)]
        if size in ABSORBING.get(fn, ()) or (fn, side, size) == ("div", 0, 0):
            return Extent(known[0].span, known[0].outside)
        if fn == "sub" and size in (-inf, inf):
            return Extent(known[0].span, constant(-size if side else size, "f32"))
    if len(known) < len(args):
        return None
    outside = folded(value._replace(args=tuple(arg.outside for arg in known)))
    lows = [arg.low or (size or 0) <= LOW for arg, size in zip(known, numbers, strict=True)]
    faint = (
        (fn == "exp" and lows[0]) or (fn == "div" and known[0].faint) or (fn == "mul" and any(x.faint for x in known))
    )
    return Extent(_hull(known), outside, (fn == "sub" and lows[0]) or (fn == "add" and any(lows)), faint)


def _merged(extents: Sequence[Extent]) -> list[Extent]:
    """What holds outside each of two ranges holds outside their intersection. Constants come first."""
    merged: dict[Expr, Extent] = {}
    for extent in extents:
        outside = constant(0, dtype_of(extent.outside)) if number(extent.outside) == 0 else extent.outside
        one, other = merged.get(outside, extent).span, extent.span
        span = (greater(one[0], other[0]), lesser(one[1], other[1])) if one and other else None
        merged[outside] = extent._replace(span=span, outside=outside)
    return sorted(merged.values(), key=lambda extent: number(extent.outside) is None)[:MOST_EXTENTS]


def _hull(extents: Sequence[Extent]) -> tuple[Dim, Dim] | None:
    spans = [extent.span for extent in extents if extent.span]
    return (reduce(lesser, (x[0] for x in spans)), reduce(greater, (x[1] for x in spans))) if spans else None
