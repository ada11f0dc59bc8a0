"""The views that writing a file needs, beside those of views.py."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from .quantise import quantise
from .source import NATIVE, Source
from .views import Transposed, as_floats


class Named(Source):
    """A tensor as a file will hold it: under a name of its own, and in any format."""

    def __init__(self, name: str, base: Source, format: str | None = None) -> None:
        super().__init__(name, base.shape, format or base.format)
        self.base = base

    def _read(self, start: int, stop: int) -> np.ndarray:
        rows = (start, stop) if len(self.shape) > 1 else ()
        if self.format == self.base.format:
            return self.base.blocks(*rows)
        values = np.atleast_1d(self.base.values(*rows))
        return values.astype(np.int32).view(np.uint8) if self.format == "i32" else quantise(values, self.format)


class Picked(Source):
    """The rows `order` of a matrix, or of each in a stack; or its `columns`. A vector's elements are both."""

    def __init__(self, base: Source, order: np.ndarray, columns: bool = False) -> None:
        self.order, self.columns = order, columns or len(base.shape) == 1
        self.base = _unblocked(base) if self.columns else base
        shape = list(base.shape)
        shape[-1 if self.columns else -2] = len(order)
        super().__init__(f"pick({base.key})", tuple(shape), self.base.format, base)

    def _read(self, start: int, stop: int) -> np.ndarray:
        if self.columns:
            elements = self.base.blocks(start, stop).view(f"u{NATIVE[self.format].size}")
            return elements.take(self.order, axis=-1).view(np.uint8)
        if len(self.shape) > 2:
            return self.base.blocks(start, stop).take(self.order, axis=-2)
        rows = self.order[start:stop]
        return self.base.blocks(rows.min(), rows.max() + 1)[rows - rows.min()]


class Shaped(Source):
    """The same weights in another shape, where one size may be -1. The base is read whole."""

    def __init__(self, base: Source, shape: Sequence[int]) -> None:
        sizes = tuple(prod(base.shape) // -prod(shape) if size == -1 else size for size in shape)
        self.base = base if sizes[-1:] == base.shape[-1:] else _unblocked(base)
        super().__init__(f"shape({base.key}, {sizes})", sizes, self.base.format, base)

    def _read(self, start: int, stop: int) -> np.ndarray:
        return self.base.blocks().reshape(self.shape[0] if len(self.shape) > 1 else 1, -1)[start:stop]


def transposed(source: Source) -> Source:
    return source.transposed or Transposed(source)


def _unblocked(source: Source) -> Source:
    return as_floats(source) if NATIVE[source.format].quantised else source
