"""JSON has one kind of number, so a config may write a size as `32.0`. It is an integer if the program needs one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from lanec.base.errors import Error

Result = TypeVar("Result")
MAX_EXACT = 2**53
MOST_TRIALS = 64  # lifts, to find which whole floats can stay floats


class NotAnInteger(Error):
    """A float stands where only an integer can."""


@dataclass
class Floats:
    """How one lift reads a config's floats, and which it has read, by the paths of their keys."""

    kept: set[str] | None = None  # the keys whose whole floats stay floats; none for all of them
    whole: dict[str, None] = field(default_factory=dict)
    fractional: dict[str, float] = field(default_factory=dict)

    def read(self, path: str, value: float) -> float:
        if value.is_integer() and abs(value) <= MAX_EXACT:
            self.whole[path] = None
            return value if self.kept is None or path in self.kept else int(value)
        if 1 < value < MAX_EXACT:
            self.fractional[path] = value
        return value


def with_sizes_as_integers(lift: Callable[[Floats], Result]) -> Result:
    """Lifts with the fewest whole floats as integers: i32 arithmetic wraps, so a `rope_theta` must stay a float."""
    floats = Floats()
    try:
        return lift(floats)
    except Error as error:
        if not floats.whole:
            raise _naming_fractions(error, floats) from None
    kept: set[str] = set()
    floats = Floats(kept)
    try:
        result = lift(floats)
    except Error as error:
        raise _naming_fractions(error, floats) from None
    if len(floats.whole) > MOST_TRIALS:
        raise Error(f"the config writes over {MOST_TRIALS} whole numbers as floats", "write its sizes without `.0`")
    for path in floats.whole:
        try:
            result = lift(Floats(kept | {path}))
        except Error:
            continue
        kept.add(path)
    return result


def _naming_fractions(error: Error, floats: Floats) -> Error:
    if not isinstance(error, NotAnInteger) or not floats.fractional:
        return error
    found = error.diagnostic
    keys = ", ".join(f"`{path}` is {value}" for path, value in floats.fractional.items())
    return Error(found.message, f"a size must be a whole number, and {keys}; or {found.hint}", found.origin)
