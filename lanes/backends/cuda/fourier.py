"""Complex transforms by pyvkfft, in place in a lane's working memory and on its stream."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from lanec.base.errors import Error

MOST_PLANS = 32  # each is compiled for one number of lines
WAY_OUT = "uninstall pyvkfft to use lanec's own kernel"


class Points(NamedTuple):
    """Memory that the lane owns, with the attributes that pyvkfft reads from a PyCUDA array."""

    gpudata: int
    shape: tuple[int, int]  # lines, and points in each
    dtype: np.dtype = np.dtype(np.complex64)


class Transforms:
    def __init__(self, library: Any, stream: int) -> None:
        self._plan = lru_cache(MOST_PLANS)(
            lambda shape, dtype: library.VkFFTApp(shape, dtype, ndim=1, inplace=True, norm=0, stream=stream)
        )

    def bind(self, address: int, shape: tuple[int, int]) -> Callable[[], None]:
        """What queues one transform of each line. The device's context must be current."""
        points = Points(address, shape)
        plan = _reporting(self._plan, shape, points.dtype)

        def queue() -> None:
            _reporting(plan.fft, points)

        return queue


def _reporting(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except RuntimeError as fault:
        raise Error(f"pyvkfft failed: {fault}", WAY_OUT) from None


def find_transforms(stream: int) -> tuple[Transforms | None, list[str]]:
    """None where pyvkfft is absent; and with a notice, where it is there but cannot run CUDA."""
    if find_spec("pyvkfft") is None:
        return None, []
    try:
        return Transforms(importlib.import_module("pyvkfft.cuda"), stream), []
    except (ImportError, OSError) as fault:
        return None, [f"`rfft` runs in lanec's own kernel, since pyvkfft cannot use CUDA: {fault}"]
