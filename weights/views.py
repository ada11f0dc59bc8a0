"""Sources made of other sources. Those that move whole rows keep the stored format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from lanec.base.errors import Error

from .quantise import quantise
from .source import NATIVE, Source


class Mapped(Source):
    """Each value in f32, or a function of it."""

    def __init__(self, base: Source, name: str, function: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        super().__init__(f"{name}({base.key})", base.shape, "f32", base)
        self.base, self.function = base, function

    def _read(self, start: int, stop: int) -> np.ndarray:
        values = self.base.values(start, stop) if len(self.shape) > 1 else self.base.values().reshape(-1)
        values = values.astype(np.float32, copy=False)
        with np.errstate(all="ignore"):
            return (self.function(values) if self.function else values).view(np.uint8)


class Widened(Source):
    """A small format as q8_0, whose rounding is lost in that format's own."""

    def __init__(self, base: Source, reason: str) -> None:
        super().__init__(f"q8_0({base.key})", base.shape, "q8_0", base)
        self.base, self.notice = base, f"{reason} are converted to q8_0"

    def _read(self, start: int, stop: int) -> np.ndarray:
        return quantise(self.base.values(start, stop) if len(self.shape) > 1 else self.base.values(), "q8_0")


class Stacked(Source):
    """Sources of one shape, along a new first axis."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self.parts = in_one_format(parts)
        key = f"stack({', '.join(part.key for part in parts)})"
        super().__init__(key, (len(parts), *parts[0].shape), self.parts[0].format, *self.parts)

    def _read(self, start: int, stop: int) -> np.ndarray:
        parts = self.parts[start:stop] if len(self.shape) > 1 else self.parts
        return np.stack([part.blocks() for part in parts])


class Joined(Source):
    """Two stacks of matrices, with the rows of the second's after those of the first's."""

    def __init__(self, first: Source, second: Source) -> None:
        if len(first.shape) != 3 or first.shape != second.shape:
            raise Error(f"and `{second.key}` are not stacks of matrices of one shape")
        self.parts = in_one_format([first, second])
        count, rows, width = first.shape
        super().__init__(
            f"join({first.key}, {second.key})", (count, 2 * rows, width), self.parts[0].format, *self.parts
        )

    def _read(self, start: int, stop: int) -> np.ndarray:
        return np.concatenate([part.blocks(start, stop) for part in self.parts], axis=1)


class Concatenated(Source):
    """Sources that differ at most in their first size, one after another along it."""

    def __init__(self, parts: Sequence[Source]) -> None:
        rest = parts[0].shape[1:]
        for part in parts:
            if not rest or part.shape[1:] != rest:
                raise Error(f"`{parts[0].key}` and `{part.key}` are not matrices of one width")
        self.parts = in_one_format(parts)
        self.starts = [0, *accumulate(part.shape[0] for part in parts)]
        key = f"concat({', '.join(part.key for part in parts)})"
        super().__init__(key, (self.starts[-1], *rest), self.parts[0].format, *self.parts)

    def _read(self, start: int, stop: int) -> np.ndarray:
        ranges = [(max(start, first) - first, min(stop, last) - first) for first, last in pairwise(self.starts)]
        return np.concatenate([part.blocks(a, b) for part, (a, b) in zip(self.parts, ranges, strict=True) if a < b])


class Rows(Source):
    """A range of the rows of a matrix, or of each in a stack of matrices."""

    def __init__(self, base: Source, first: int, last: int) -> None:
        if len(base.shape) not in (2, 3) or not 0 <= first < last <= base.shape[-2]:
            raise Error(f"has no rows {first} to {last}")
        shape = (*base.shape[:-2], last - first, base.shape[-1])
        super().__init__(f"rows({base.key}, {first}, {last})", shape, base.format, base)
        self.base, self.first, self.last = base, first, last

    def _read(self, start: int, stop: int) -> np.ndarray:
        if len(self.shape) == 2:
            return self.base.blocks(self.first + start, self.first + stop)
        return np.ascontiguousarray(self.base.blocks(start, stop)[:, self.first : self.last])


class Unpaired(Source):
    """Each head's rows 0, 2, 4..., then its rows 1, 3, 5...: GGUF puts the rows that RoPE pairs side by side."""

    def __init__(self, base: Source, heads: object) -> None:
        rows = base.shape[0] if base.shape else 0
        if type(heads) is not int or heads < 1 or rows == 0 or rows % (2 * heads):
            raise Error(f"has {rows} rows, which are not {heads} heads of even size")
        self.base = as_floats(base) if len(base.shape) == 1 and NATIVE[base.format].quantised else base
        self.head_rows = rows // heads
        super().__init__(f"unpair({base.key}, {heads})", base.shape, self.base.format, base)

    def _read(self, start: int, stop: int) -> np.ndarray:
        if len(self.shape) == 1:
            start, stop = 0, self.shape[0]
        first, last = start - start % self.head_rows, stop + -stop % self.head_rows  # whole heads
        pairs = self.base.blocks(first, last).reshape((last - first) // self.head_rows, self.head_rows // 2, 2, -1)
        return np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(last - first, -1)[start - first : stop - first]


class NewAxis(Source):
    """An axis of size 1 between the first and the last."""

    def __init__(self, base: Source, axis: int) -> None:
        if not 0 < axis < len(base.shape):
            raise Error(f"has too few axes: {len(base.shape)}")
        super().__init__(
            f"new axis({base.key}, {axis})", (*base.shape[:axis], 1, *base.shape[axis:]), base.format, base
        )
        self.base = base

    def _read(self, start: int, stop: int) -> np.ndarray:
        return self.base.blocks(start, stop)


class Reshaped(Source):
    """A small tensor's values in another shape, where one size is -1. It is read whole, as f32."""

    def __init__(self, base: Source, shape: Sequence[int]) -> None:
        rest = prod(base.shape) // -prod(shape)
        sizes = tuple(rest if size == -1 else size for size in shape)
        if prod(sizes) != prod(base.shape):
            raise Error(f"cannot take the shape {list(shape)}")
        super().__init__(f"reshape({base.key}, {sizes})", sizes, "f32", base)
        self.base = base

    def _read(self, start: int, stop: int) -> np.ndarray:
        values = np.atleast_2d(self.base.values().astype(np.float32).reshape(self.shape))
        return values[start:stop].view(np.uint8)


class Transposed(Source):
    """The transpose of a matrix, or of each in a stack. Blocks become f32 for that, but `transposed` is untouched."""

    def __init__(self, base: Source) -> None:
        self.base = as_floats(base) if NATIVE[base.format].quantised else base
        super().__init__(f"transpose({base.key})", (*base.shape[:-2], *base.shape[:-3:-1]), self.base.format, base)
        self.transposed = base
        if self.format != base.format:
            self.notice = f"{base.format} matrices that are read across their blocks are converted to f32"

    def _read(self, start: int, stop: int) -> np.ndarray:
        element = np.dtype(f"u{NATIVE[self.format].size}")
        if len(self.shape) == 3:
            return np.ascontiguousarray(self.base.blocks(start, stop).view(element).swapaxes(1, 2)).view(np.uint8)
        result = np.empty((stop - start, self.shape[1]), element)
        for first, last in self.base.chunks():
            result[:, first:last] = self.base.blocks(first, last).view(element)[:, start:stop].T
        return result.view(np.uint8)


def as_floats(source: Source) -> Source:
    return Mapped(source, "f32")


def in_one_format(parts: Sequence[Source]) -> Sequence[Source]:
    formats = sorted({part.format for part in parts})
    if len(formats) == 1:
        return parts
    reason = f"tensors that are joined from parts in {' and '.join(formats)}"
    if all(name == "q8_0" or NATIVE[name].octets for name in formats):
        return [part if part.format == "q8_0" else Widened(part, reason) for part in parts]
    converted = [as_floats(part) for part in parts]
    converted[0].notice = f"{reason} are converted to f32"
    return converted
