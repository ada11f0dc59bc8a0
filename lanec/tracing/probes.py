"""The quick reads by which a call sees that a value is as it was."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from operator import is_
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np

MISSING = object()


class Probe(NamedTuple):
    """A guard, which holds while `getter(owner, key) is value`."""

    getter: Callable[[Any, Any], Any]
    owner: Any
    key: Any
    value: Any
    name: str


def cell_contents(cell: Any, _: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def slot_value(value: Any, member: MemberDescriptorType) -> Any:
    try:
        return member.__get__(value)
    except AttributeError:
        return MISSING


def items_of(container: Any, base: Any) -> Any:
    """A container's items, or a dict's keys and then its values. A subclass's own methods are not run."""
    return chain(base.keys(container), base.values(container)) if issubclass(base, dict) else base.__iter__(container)


def has_items(container: Any, copy: tuple[type, list[Any]]) -> bool:
    now = list(items_of(container, copy[0]))
    return len(now) == len(copy[1]) and all(map(is_, now, copy[1]))


def has_elements(array: np.ndarray, copy: tuple[tuple[int, ...], np.dtype, bytes | None]) -> bool:
    """`startswith` compares a buffer where it lies."""
    shape, dtype, data = copy
    if array.shape != shape or array.dtype != dtype:
        return False
    return data is None or data.startswith(np.ascontiguousarray(array.T if array.flags.fnc else array))  # type: ignore[arg-type]
