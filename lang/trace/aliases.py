"""Which traced values would share memory in NumPy, where `x += y` changes them all."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

View = Callable[[np.ndarray], np.ndarray]


class Memory:
    """An array's own memory, or a view of another's."""

    def __init__(self, shape: tuple[int, ...], base: Memory | None = None, view: View = np.asarray) -> None:
        self._shape, self._base, self._view = shape, base, view
        self._written: list[np.ndarray] = base._written if base else []  # shared by an array and all its views

    @cached_property
    def _stand_in(self) -> np.ndarray:
        """An array with the same layout, made once something is written. Only its addresses matter."""
        return self._view(self._base._stand_in) if self._base else np.empty(self._shape, np.uint8)

    def write(self) -> None:
        self._written.append(self._stand_in)

    @property
    def is_overwritten(self) -> bool:
        return any(np.shares_memory(self._stand_in, part) for part in self._written)
