"""Integer expressions, kept in a normal form: row counts in shapes, and indices in kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

MAX_ROWS = 1 << 28  # in one argument of one call
NOMINAL_ROWS = 64  # stands in for a row count when work is estimated
INT_MAX = 2**31 - 1


class Symbol(NamedTuple):
    """A row count or a loop variable, which lies in `low..high`, both included."""

    name: str
    low: int = 1
    high: int = MAX_ROWS


class Term(NamedTuple):
    """`operand // by`, `operand % by`, or `max(operand, 0)`."""

    kind: str  # "//", "%" or "max"
    operand: Affine
    by: int


class Opaque(NamedTuple):
    """An index computed from data, clamped to `0..size - 1`."""

    value: Any
    size: Dim


Atom: TypeAlias = "Symbol | Term | Opaque"


@dataclass(frozen=True)
class Affine:
    """`sum(coefficient * atom) + offset`. Arithmetic gives a plain `int` once no atom is left."""

    terms: tuple[tuple[Atom, int], ...]
    offset: int = 0

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return Affine(self.terms, self.offset + other) if other else self
        merged = dict(self.terms)
        for atom, coefficient in other.terms:
            merged[atom] = merged.get(atom, 0) + coefficient
        return _normal(merged, self.offset + other.offset)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Dim:
        if not isinstance(factor, int):
            return NotImplemented
        if factor in (0, 1):
            return self if factor else 0
        return Affine(tuple((atom, c * factor) for atom, c in self.terms), self.offset * factor)

    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: int) -> Dim:
        return self * -1 + other

    def __floordiv__(self, by: int) -> Dim:
        """`by` must be positive."""
        whole, rest = self._split(by)
        low, high = bounds(rest)
        if isinstance(rest, int) or low // by == high // by:
            return whole + low // by
        for factor in {c for _, c in rest.terms if c > 1 and by % c == 0}:
            outer, inner = rest._split(factor)
            if bounds(inner)[0] >= 0 and bounds(inner)[1] < factor:
                return whole + outer // (by // factor)
        return whole + of(Term("//", rest, by))

    def __mod__(self, by: int) -> Dim:
        """`by` must be positive."""
        _, rest = self._split(by)
        low, high = bounds(rest)
        if isinstance(rest, int) or low // by == high // by:
            return rest - low // by * by
        for factor in {c for _, c in rest.terms if c > 1 and by % c == 0}:
            outer, inner = rest._split(factor)
            if bounds(inner)[0] >= 0 and bounds(inner)[1] < factor:
                return outer % (by // factor) * factor + inner
        return of(Term("%", rest, by))

    def _split(self, by: int) -> tuple[Dim, Dim]:
        """`whole` and `rest`, such that `self == whole * by + rest`."""
        whole = {atom: c // by for atom, c in self.terms if c % by == 0}
        rest = {atom: c for atom, c in self.terms if c % by}
        return _normal(whole, self.offset // by), _normal(rest, self.offset % by)

    @cached_property
    def range(self) -> tuple[int, int]:
        low = high = self.offset
        for atom, coefficient in self.terms:
            a, b = _atom_bounds(atom)
            low += coefficient * (a if coefficient > 0 else b)
            high += coefficient * (b if coefficient > 0 else a)
        return low, high

    @cached_property
    def _hash(self) -> int:
        return hash((self.terms, self.offset))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Affine, (self.terms, self.offset)  # without the cached hash, which differs between processes

    def __str__(self) -> str:
        parts = [_atom_text(atom) if c == 1 else f"{c} * {_atom_text(atom)}" for atom, c in self.terms]
        return " + ".join(parts + [str(self.offset)] * bool(self.offset)).replace("+ -", "- ")

    __repr__ = __str__


Dim: TypeAlias = int | Affine


def of(atom: Atom) -> Dim:
    """The expression that is just `atom`."""
    if isinstance(atom, Symbol) and atom.low == atom.high:
        return atom.low
    return Affine(((atom, 1),))


def at_least_zero(value: Dim) -> Dim:
    low, high = bounds(value)
    if low >= 0:
        return value
    return 0 if isinstance(value, int) or high <= 0 else of(Term("max", value, 0))


def most(a: Dim, b: Dim) -> Dim:
    a, b = (b, a) if isinstance(a, int) else (a, b)  # so that `bounds` knows a number for the limit that it is
    return b + at_least_zero(a - b)


def least(a: Dim, b: Dim) -> Dim:
    a, b = (b, a) if isinstance(a, int) else (a, b)
    return b - at_least_zero(b - a)


def bounds(value: Dim) -> tuple[int, int]:
    """The least and the greatest that `value` can be."""
    return (value, value) if isinstance(value, int) else value.range


def nominal(size: Dim) -> int:
    return size if isinstance(size, int) else min(NOMINAL_ROWS, bounds(size)[1])


def combine(fn: str, args: Sequence[Dim]) -> Dim | None:
    """An elementwise function of `i32` values, if the result is affine and cannot wrap."""
    if fn == "neg":
        return combine("sub", (0, *args))
    if len(args) != 2:
        return None
    a, b = args[::-1] if fn == "mul" and isinstance(args[0], int) else args
    if fn in ("add", "sub"):
        result = a + b if fn == "add" else a - b
    elif fn == "mul" and isinstance(b, int):
        result = a * b
    elif fn in ("floordiv", "mod") and isinstance(b, int) and b > 0:
        result = a // b if fn == "floordiv" else a % b
    elif fn in ("minimum", "maximum") and all(abs(end) <= INT_MAX for end in bounds(a - b)):
        result = least(a, b) if fn == "minimum" else most(a, b)
    else:
        return None
    return result if all(abs(end) <= INT_MAX for end in bounds(result)) else None


def leaves(value: Dim) -> Iterator[Symbol | Opaque]:
    if isinstance(value, Affine):
        for atom, _ in value.terms:
            yield from leaves(atom.operand) if isinstance(atom, Term) else (atom,)


def atoms(value: Dim) -> Iterator[Atom]:
    """Each atom, before those inside it."""
    for atom, _ in value.terms if isinstance(value, Affine) else ():
        yield atom
        if isinstance(atom, Term):
            yield from atoms(atom.operand)


def rebuild(value: Dim, replace: Callable[[Symbol | Opaque], Dim]) -> Dim:
    """`value` with each leaf replaced, simplified again."""
    if isinstance(value, int):
        return value
    total: Dim = value.offset
    for atom, coefficient in value.terms:
        if isinstance(atom, Term):
            operand = rebuild(atom.operand, replace)
            if atom.kind == "max":
                part = at_least_zero(operand)
            else:
                part = operand // atom.by if atom.kind == "//" else operand % atom.by
        else:
            part = replace(atom)
        total = total + part * coefficient
    return total


def evaluate(value: Dim, counts: Mapping[str, int]) -> int:
    """The value of a row count, given the counts that the step's parameters name."""
    result = rebuild(value, lambda leaf: counts[leaf.name] if isinstance(leaf, Symbol) else of(leaf))
    assert isinstance(result, int)
    return result


def _normal(terms: dict[Atom, int], offset: int) -> Dim:
    for atom, coefficient in terms.items():
        if coefficient and isinstance(atom, Term) and atom.kind == "%":
            quotient = Term("//", atom.operand, atom.by)
            if terms.get(quotient) == coefficient * atom.by:  # x // n * n + x % n is x
                others = {a: c for a, c in terms.items() if a not in (atom, quotient)}
                return _normal(others, offset) + atom.operand * coefficient
    kept = [term for term in terms.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: _atom_text(term[0]))
    return Affine(tuple(kept), offset) if kept else offset


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    if isinstance(atom, Opaque):
        return 0, max(0, bounds(atom.size)[1] - 1)
    low, high = atom.operand.range
    if atom.kind == "max":
        return 0, high
    return (low // atom.by, high // atom.by) if atom.kind == "//" else (0, atom.by - 1)


def _atom_text(atom: Atom) -> str:
    if isinstance(atom, Symbol):
        return atom.name
    if isinstance(atom, Opaque):
        return "<data>"
    if atom.kind == "max":
        return f"max({atom.operand}, 0)"
    plain = len(atom.operand.terms) == 1 and not atom.operand.offset
    return f"({atom.operand} {atom.kind} {atom.by})" if plain else f"(({atom.operand}) {atom.kind} {atom.by})"
