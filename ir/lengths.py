"""`longer_than(n)`: state that no step writes. A lane sets it before a sequence's first call."""

from __future__ import annotations

import re
from collections.abc import Iterable

FLAG = re.compile(r"longer_than\((\d+)\)")  # no path can end so


def flag_name(threshold: int) -> str:
    return f"longer_than({threshold})"


def thresholds_of(state_names: Iterable[str]) -> tuple[int, ...]:
    return tuple(sorted(int(found[1]) for found in map(FLAG.fullmatch, state_names) if found))
