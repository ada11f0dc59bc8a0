"""Whether all that a trace was made from is still as it was."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Self

from lanec.base.errors import Notice

from .survey import Survey, Unwatchable

SLOW_BYTES = 4 << 20


class Watch:
    """A trace's guards. They are made before the trace, from the function and the objects that are passed to it."""

    def __init__(self, roots: Sequence[Any], most_bytes: float = float("inf")) -> None:
        try:
            survey = Survey(roots, most_bytes)
            self._probes, self._bytes, self._fault = list(survey.probes.values()), survey.bytes, ""
        except Unwatchable as fault:
            self._probes, self._bytes, self._fault = [], 0, str(fault)

    @classmethod
    def broken(cls, reason: str) -> Self:
        """A watch that never holds."""
        watch = cls(())
        watch._fault = reason
        return watch

    def holds(self) -> bool:
        return not self.reason()

    def reason(self) -> str:
        """Why the watch does not hold, or "" if it does."""
        for getter, owner, key, value, name in self._probes:
            try:
                if getter(owner, key) is not value:
                    return f"`{name}` changes"
            except (LookupError, AttributeError, ValueError):  # something has been deleted
                return f"`{name}` changes"
        return self._fault

    def warn_if_slow(self) -> None:
        size, self._bytes = self._bytes, 0
        if size >= SLOW_BYTES:
            message = f"each call compares {size >> 20} MiB of arrays with their copies, to see if they were written"
            hint = "pass them as arguments, or freeze them with `np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)`"
            warnings.warn(f"{message}; {hint}", Notice, stacklevel=1)
