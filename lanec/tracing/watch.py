"""Whether all that a trace was made from is still as it was."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from operator import call, is_
from typing import Any, Self

from lanec.base.errors import Notice

from .survey import Survey, Unwatchable

SLOW_BYTES = 4 << 20


class Watch:
    """It is made before the trace, from the function and the objects that are passed to it."""

    def __init__(self, roots: Sequence[Any], most_bytes: float = float("inf")) -> None:
        self._fault, self._bytes = "", 0
        try:
            survey = Survey(roots, most_bytes)
            probes, self._bytes = list(survey.probes.values()), survey.bytes
        except Unwatchable as fault:
            probes, self._fault = [], str(fault)
        self._probes = probes
        self._columns: list[list[Any]] = [[probe[column] for probe in probes] for column in range(4)]

    @classmethod
    def broken(cls, reason: str) -> Self:
        """One that never holds."""
        watch = cls(())
        watch._fault = reason
        return watch

    def holds(self) -> bool:
        getters, owners, keys, values = self._columns
        try:
            return not self._fault and all(map(is_, map(call, getters, owners, keys), values))
        except (LookupError, AttributeError, ValueError):  # something has been deleted
            return False

    def reason(self) -> str:
        """Why it does not hold, if it does not."""
        for getter, owner, key, value, name in self._probes:
            try:
                if getter(owner, key) is not value:
                    return f"`{name}` changes"
            except (LookupError, AttributeError, ValueError):
                return f"`{name}` changes"
        return self._fault

    def warn_if_slow(self) -> None:
        size, self._bytes = self._bytes, 0
        if size >= SLOW_BYTES:
            message = f"each call compares {size >> 20} MiB of arrays with their copies, to see if they were written"
            hint = "pass them as arguments, or freeze them with `np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)`"
            warnings.warn(f"{message}; {hint}", Notice, stacklevel=1)
