"""A `Source` is one tensor of a checkpoint, read on demand, a range of its first axis at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from math import prod

import numpy as np

from lanec.base.errors import Error
from lanec.ir.formats import FORMATS, Format

from .files import File
from .quantise import decode_blocks, dequantise, quantise

MAX_AXES = 8
MAX_ELEMENTS = 1 << 48
CHUNK = 1 << 21  # weights held at once by whatever walks a whole tensor
NATIVE = {**FORMATS, "i32": Format("i32", 1, 4), "i64": Format("i64", 1, 8)}
INTEGERS = {"i32": np.int32, "i64": np.int64}
ELEMENTS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32", "i64": "int64"}


class Unconvertible(Error):
    """A tensor's values cannot be given in any native format."""


class Source(ABC):
    """Within one checkpoint, sources with equal keys hold the same data. Nothing that is read is kept."""

    def __init__(self, key: str, shape: tuple[int, ...], format: str, *parts: Source) -> None:
        self.key = key
        self.shape = shape
        self.format = format  # a key of NATIVE; integers are "i32" until they are `widened`
        self.notice: str | None = next((part.notice for part in parts if part.notice), None)  # of a conversion
        self.transposed: Source | None = None  # the matrix as stored, where that is this one's transpose
        self.stored: frozenset[str] = frozenset().union(*(part.stored for part in parts)) or frozenset([key])

    def blocks(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """uint8[stop - start, *shape[1:-1], row bytes]. A vector or scalar is one row, and is read whole."""
        if len(self.shape) < 2:
            return self._read(0, 1).reshape(self.row_bytes)
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        shape = (max(0, stop - start), *self.shape[1:-1], self.row_bytes)
        return self._read(start, stop).reshape(shape) if prod(shape) else np.empty(shape, np.uint8)

    def values(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """float32, int32 or int64 [stop - start, *shape[1:]]."""
        blocks = self.blocks(start, stop)
        values = blocks.view(INTEGERS[self.format]) if self.format in INTEGERS else dequantise(blocks, self.format)
        if not self.shape:
            return values.reshape(())
        return values[start:stop] if len(self.shape) == 1 else values

    def widened(self) -> Source:
        """The same integers as i64: each `_read` gives its source's format, and a view that of its parts."""
        wide = copy(self)
        for name, part in vars(self).items():
            if isinstance(part, Source):
                setattr(wide, name, part.widened())
            elif name == "parts":
                setattr(wide, name, [each.widened() for each in part])
        wide.key, wide.format, wide.notice = f"i64({self.key})", "i64", None
        return wide

    @property
    def row_bytes(self) -> int:
        return NATIVE[self.format].nbytes(prod(self.shape[-1:]))

    @property
    def entry_size(self) -> int:
        """The weights in one index of `_read`'s range."""
        return prod(self.shape[1:] if len(self.shape) > 1 else self.shape)

    def chunks(self) -> Iterator[tuple[int, int]]:
        """Ranges that cover the first axis, each of a modest size."""
        count = self.shape[0] if len(self.shape) > 1 else 1
        step = max(1, CHUNK // self.entry_size if self.entry_size else count)
        return ((start, min(start + step, count)) for start in range(0, count, step))

    @abstractmethod
    def _read(self, start: int, stop: int) -> np.ndarray:
        """The bytes of a range of the first axis, contiguous and in any shape. Below two axes, the range is 0 to 1."""

    def __repr__(self) -> str:
        return f"<Source {self.key}: {self.format}{list(self.shape)}>"


class Elements(Source):
    """A tensor whose elements can also be read unconverted, as quantised checkpoints' codes and scales must be."""

    element: str  # NumPy's name for their type, or a block type's

    @abstractmethod
    def lines(self, first: int, last: int, width: int) -> np.ndarray:
        """[last - first, width], of the tensor as lines of `width` elements."""

    def whole(self) -> np.ndarray:
        return self.lines(0, 1, prod(self.shape)).reshape(self.shape)


class Stored(Elements):
    """A tensor in a file. `kind` is its type there: a native format, a NumPy or ml_dtypes type, or a block type."""

    def __init__(self, name: str, shape: tuple[int, ...], kind: Format, file: File, offset: int) -> None:
        super().__init__(name, shape, _format_for(kind))
        if len(shape) > MAX_AXES or prod(max(1, size) for size in shape) > MAX_ELEMENTS:
            raise file.damaged(f"`{name}` has an absurd shape")
        if prod(shape[-1:]) % kind.block:
            raise file.damaged(f"the rows of `{name}` are not whole {kind.name} blocks")
        self.kind, self.file, self.offset = kind, file, offset
        self.end = offset + kind.nbytes(prod(shape))
        if kind.name != self.format:
            self.notice = f"{kind.name} tensors in {file.path.name} are converted to {self.format}"
        self.element = ELEMENTS.get(kind.name, kind.name)

    def lines(self, first: int, last: int, width: int) -> np.ndarray:
        size = self.kind.nbytes(width)
        data = self.file.read_array(self.offset + int(first) * size, int(last - first) * size)
        return data.view(numpy_type(self.element)).reshape(-1, width)

    def _read(self, start: int, stop: int) -> np.ndarray:
        entry = self.kind.nbytes(self.entry_size)
        data = self.file.read_array(self.offset + start * entry, (stop - start) * entry)
        if self.kind.name == self.format:
            return data
        if not self.kind.quantised:
            return _narrowed(data.view(numpy_type(self.kind.name)), self)
        try:
            return quantise(decode_blocks(data, self.kind), self.format)
        except NotImplementedError:
            message = f"`{self.key}` is stored as {self.kind.name}, which the gguf package cannot decode"
            raise Unconvertible(message, "use a file of another type, such as Q8_0 or Q4_K_M") from None


class InMemory(Elements):
    """A caller's array, which is not copied."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        type_name = array.dtype.name
        if array.dtype.kind in "iub":
            format = "i32"
        elif type_name.startswith(("float", "bfloat")):
            format = {"float16": "f16", "bfloat16": "bf16"}.get(type_name, "f32")
        else:
            raise Error(f"the weight `{name}` holds {type_name}, not real numbers", "give an array of floats or ints")
        super().__init__(name, array.shape, format)
        self.array, self.element = array, type_name

    def lines(self, first: int, last: int, width: int) -> np.ndarray:
        return np.ascontiguousarray(self.array.reshape(-1, width)[first:last], self.array.dtype.newbyteorder("="))

    def _read(self, start: int, stop: int) -> np.ndarray:
        part = np.atleast_2d(self.array)[start:stop]
        if self.format in ("f16", "bf16"):
            return part.astype(part.dtype.newbyteorder("="), order="C").view(np.uint8)
        return _narrowed(part, self)


def same_bytes(first: Source, second: Source) -> bool:
    if (first.shape, first.format) != (second.shape, second.format):
        return False
    return all(np.array_equal(first.blocks(*chunk), second.blocks(*chunk)) for chunk in first.chunks())


def _format_for(kind: Format) -> str:
    if kind.name in NATIVE:
        return kind.name
    if kind.quantised:
        return "q8_0"  # these types have at most about 4 bits a weight, so q8_0's rounding is lost in theirs
    return "f32" if kind.name.startswith("float") else "i32"


def numpy_type(name: str) -> np.dtype:
    if name.startswith(("float8", "bfloat")):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(INTEGERS.get(name, name))


def _narrowed(array: np.ndarray, source: Source) -> np.ndarray:
    """The bytes of a copy of `array` in the source's format: f32, i32 or i64, into which a uint64 wraps."""
    if array.dtype.name.startswith("float8"):  # a table is several times as fast
        array = np.arange(256, dtype=np.uint8).view(array.dtype).astype(np.float32).take(array.view(np.uint8))
    with np.errstate(all="ignore"):  # a float64 past float32's range becomes inf
        narrow = array.astype(INTEGERS.get(source.format, np.float32), order="C")
    if source.format == "i32" and not np.array_equal(narrow, array):
        raise Unconvertible(f"`{source.key}` holds an integer that does not fit in 32 bits", "declare it as `i64`")
    return narrow.view(np.uint8)
