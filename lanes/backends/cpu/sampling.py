"""Draws tokens with `sampling.c`."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from .native import interface

_spare: list[Any] = []  # scratch memory; the requests of a batch take turns with one piece, which stays in the cache


class Drawer:
    """One request's filters and random numbers."""

    def __init__(
        self, library: Any, random: np.random.Generator, temperature: float, top_k: int, top_p: float, min_p: float
    ) -> None:
        ffi, source = interface(), random.bit_generator.ctypes
        self._ffi, self._library, self._random = ffi, library, random
        self._floats = ffi.typeof("float[]")
        self._filters = filters = ffi.new("lc_filters *")
        filters.inverse_temperature, filters.top_k = 1 / temperature, min(top_k, 2**31)
        filters.top_p, filters.min_p = top_p, min_p
        filters.uniform = ffi.cast("double (*)(void *)", ctypes.cast(source.next_double, ctypes.c_void_p).value)
        filters.generator = ffi.cast("void *", source.state_address)

    def __call__(self, logits: np.ndarray) -> int:
        try:
            size, scratch = _spare.pop()
        except IndexError:
            size = 0
        if size < len(logits):
            size, scratch = len(logits), self._ffi.new(self._floats, self._library.lc_choose_scratch(len(logits)))
        token = self._library.lc_choose(
            self._filters, self._ffi.from_buffer(self._floats, logits), len(logits), scratch
        )
        _spare.append((size, scratch))
        return token
