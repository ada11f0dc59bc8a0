"""Memory for results. A large one is used again once its array is dropped: new pages cost more than most kernels."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from lanec.weights.packing import anonymous

LARGE_BYTES = 2 << 20
MOST_SPARES, LARGEST_SPARE = 4, 256 << 20

_spares: deque[np.ndarray] = deque(maxlen=MOST_SPARES)  # each of its operations is atomic, so finalisers need no lock


class Lease:
    """The base of a result and of all its views."""

    def __init__(self, size: int) -> None:
        self._memory, self._spares = _take(size), _spares
        self.__array_interface__ = self._memory.__array_interface__

    def __del__(self) -> None:
        if hasattr(self, "_memory") and len(self._memory) <= LARGEST_SPARE:
            self._spares.append(self._memory)


def _take(size: int) -> np.ndarray:
    try:
        for _ in range(len(_spares)):
            if len(memory := _spares.popleft()) == size:
                return memory
            _spares.append(memory)
    except IndexError:  # another thread has taken the rest
        pass
    return anonymous(size)


def allocator(shape: tuple[int, ...], dtype: np.dtype) -> Callable[[], np.ndarray]:
    size = prod(shape) * dtype.itemsize
    if size < LARGE_BYTES:
        return partial(np.empty, shape, dtype)
    return lambda: np.asarray(Lease(size)).view(dtype).reshape(shape)
