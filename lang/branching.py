"""Run-time `if`: the flags of its arms, and the values that leave them. `ir/branches.py` describes the graph's side."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from lanec.base.errors import Error, Span
from lanec.ir.graph import Tensor
from lanec.ir.ops import Branch, Copy

from .emitter import Emitter, Taken
from .scope import UNBOUND, Declared
from .values import NUMBERS, RUN_TIME, Value, describe


class Undecided(NamedTuple):
    """What a name holds after a run-time `if` whose arms leave it with values that cannot be merged."""

    span: Span
    reason: str


class Unmergeable(Exception):
    """Its message says why."""


def condition_of(b: Emitter, value: Value) -> Tensor:
    condition = b.tensor(value, "bool")
    if any(size != 1 for size in condition.shape):
        hint = "to choose for each element, use `where(condition, a, b)`"
        raise Error(f"a run-time condition must be one value, but is {describe(value)}", hint)
    return b.reshape(condition, ())


def arms_of(b: Emitter, condition: Tensor) -> tuple[Taken, Taken]:
    """The calls of the running branch for which a condition holds, and those for which it does not."""
    sides = [condition, b.map("not", condition)]
    if b.taken:
        sides = [b.map("where", b.taken.flag, side, b.literal(False, "bool")) for side in sides]
    return _inside(b, sides[0]), _inside(b, sides[1], otherwise=True)


def either(b: Emitter, arms: Sequence[Taken]) -> Taken:
    """The calls that take any of some branches inside the running one."""
    return arms[0] if len(arms) == 1 else _inside(b, reduce(lambda x, y: b.map("or", x, y), [x.flag for x in arms]))


def _inside(b: Emitter, flag: Tensor, otherwise: bool = False) -> Taken:
    parent = b.taken.number if b.taken else 0
    if b.in_score:  # it differs from key to key, so there is nothing to skip
        return Taken(flag, parent)
    b.branches += 1
    return Taken(b.add(Branch(flag, b.branches, parent, otherwise)), b.branches)


def merged(b: Emitter, arms: Sequence[tuple[Taken, Value]], before: Value = UNBOUND) -> Value:
    """The value of whichever arm a call takes. Some arms may have kept the value from `before` them."""
    values = [value for _, value in arms]
    first = values[0]
    b.spend(len(arms))
    if all(_same(first, value) for value in values):
        return first
    if all(type(value) is tuple and len(value) == len(first) for value in values):
        olds = before if type(before) is tuple and len(before) == len(first) else [UNBOUND] * len(first)
        return tuple(merged(b, [(arm, value[at]) for arm, value in arms], old) for at, old in enumerate(olds))
    shapes = {value.shape if isinstance(value, Tensor) else () for value in values} - {()}
    if len(shapes) > 1 or not all(isinstance(value, (*NUMBERS, *RUN_TIME)) for value in values):
        other = next((value for value in values if _text(value) != _text(first)), first)
        raise Unmergeable(f"{_text(first)} in one case and {_text(other)} in another")
    dtype = b.dtype_of(*values)
    result = b.tensor(before if any(value is before for value in values) else False, dtype)
    for arm, value in reversed(arms):
        if value is not before:
            result = b.map("where", arm.flag, b.tensor(value, dtype), result)
    return result


def stored(b: Emitter, value: Value) -> Value:
    """A merge that is made now. Inlined into the next one, it would keep each arm's value in memory until then."""
    if type(value) is tuple:
        return tuple(stored(b, item) for item in value)
    return b.add(Copy(value)) if type(value) is Tensor and value.shape and not b.in_score else value


def merged_name(b: Emitter, arms: Sequence[tuple[Taken, Value]], before: Value, span: Span) -> Value:
    """A name is often an arm's own, so values that cannot be merged are a fault only once it is read."""
    bound = [value for _, value in arms if value is not UNBOUND]
    if bound and type(bound[0]) is Declared and all(_same(bound[0], value) for value in bound):
        return bound[0]  # storage is there whichever arm runs
    if undecided := next((value for value in bound if type(value) is Undecided), None):
        return undecided
    try:
        return merged(b, arms, before)
    except Unmergeable as reason:
        return Undecided(span, str(reason))


def _same(one: Value, other: Value) -> bool:
    if type(one) is Declared and type(other) is Declared:
        return one.tensor is other.tensor
    return one is other or (type(one) is type(other) and type(one) is not tuple and one == other)


def _text(value: Value) -> str:
    if type(value) is Declared:
        return f"the declared tensor `{value.tensor.name}`"
    return "not bound" if value is UNBOUND else describe(value)
