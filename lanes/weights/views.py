"""Sources made of other sources. Those that move whole rows keep the stored format."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .source import Source


class Mapped(Source):
    """A function of each value, in f32."""

    def __init__(self, base: Source, name: str, function: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(f"{name}({base.key})", base.shape, "f32", base)
        self.base, self.function = base, function

    def _read(self, start: int, stop: int) -> np.ndarray:
        values = self.base.values(start, stop) if len(self.shape) > 1 else self.base.values().reshape(-1)
        with np.errstate(all="ignore"):
            return self.function(values.astype(np.float32, copy=False)).view(np.uint8)


class Stacked(Source):
    """Sources of one shape, along a new first axis."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = in_one_format(parts)
        key = f"stack({', '.join(part.key for part in parts)})"
        super().__init__(key, (len(parts), *parts[0].shape), self.parts[0].format, *self.parts)

    def _read(self, start: int, stop: int) -> np.ndarray:
        parts = self.parts[start:stop] if len(self.shape) > 1 else self.parts
        return np.stack([part.blocks() for part in parts])


def as_floats(source: Source) -> Source:
    return Mapped(source, "f32", lambda values: values)


def in_one_format(parts: Sequence[Source]) -> Sequence[Source]:
    formats = sorted({part.format for part in parts})
    if len(formats) == 1:
        return parts
    converted = [as_floats(part) for part in parts]
    converted[0].notice = f"tensors that are joined from parts in {' and '.join(formats)} are converted to f32"
    return converted
