"""Writing a GGUF file through the gguf package, a few chunks of weights at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from math import inf, prod
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np

from lanec.base.errors import Error
from lanec.base.progress import progress
from lanec.base.replacing import replacing

from .gguf_file import KINDS, Metadata, Strings
from .packing import MOST_THREADS
from .source import NATIVE, Source

TYPES = {kind.name.replace("int64", "i64"): number for number, kind in KINDS.items()}
LARGEST_F32 = float(np.finfo("f4").max)
VALUE_TYPES = {kind.name.lower(): kind for kind in gguf.GGUFValueType}  # by NumPy's names, which are the same


def file_type(format: str) -> int:
    """llama.cpp's number for a file whose matrices are mostly in this format."""
    names = (f"{start}_{format.upper()}{end}" for start in ("MOSTLY", "ALL") for end in ("", "_S", "_MOE"))
    known = gguf.LlamaFileType.__members__
    return int(next((known[name] for name in names if name in known), gguf.LlamaFileType.GUESSED))


def size_of(source: Source) -> int:
    return NATIVE[source.format].nbytes(prod(source.shape))


def write_gguf(path: Path, metadata: Metadata, tensors: Mapping[str, Source], threads: int) -> None:
    threads = min(threads, MOST_THREADS)
    with (
        replacing(path) as partial,
        closing(gguf.GGUFWriter(partial, metadata["general.architecture"])) as writer,
        ThreadPoolExecutor(threads) as pool,
        progress("Writing", sum(map(size_of, tensors.values()))) as advance,
    ):
        for key, value in metadata.data.items():
            if key != "general.architecture" and (typed := _typed(key, value)):
                writer.add_key_value(key, *typed)
        for name, source in tensors.items():
            writer.add_tensor_info(name, source.shape, np.dtype("f4"), size_of(source), TYPES[source.format])  # type: ignore[arg-type]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for source in tensors.values():
            writer.write_tensor_data(_Streamed(source, pool, threads, advance))  # type: ignore[arg-type]


def _typed(key: str, value: Any) -> tuple[Any, ...] | None:
    """A value and its types, as the writer takes them; none for an empty array. NumPy's numbers keep their width."""
    value = value.decoded if isinstance(value, Strings) else value
    if isinstance(value, list | np.ndarray) and not len(value):
        return None
    if isinstance(value, np.ndarray):
        return value.tolist(), gguf.GGUFValueType.ARRAY, VALUE_TYPES[value.dtype.name]
    if isinstance(value, np.generic):
        return value.item(), VALUE_TYPES[value.dtype.name]
    if isinstance(value, list):
        if any(isinstance(item, list | np.ndarray | Strings) for item in value):
            raise Error(f"the metadata's `{key}` is an array of arrays", "lanec writes none, and llama.cpp reads none")
        items = [item.item() if isinstance(item, np.generic) else item for item in value]
        return [_fitting(key, item, 32) for item in items], gguf.GGUFValueType.ARRAY
    if type(_fitting(key, value, 64)) is int:
        return value, VALUE_TYPES["uint32" if 0 <= value < 1 << 32 else "int32" if -(1 << 31) <= value < 0 else "int64"]
    return value, gguf.GGUFValueType.get_type(value)


def _fitting(key: str, value: Any, bits: int) -> Any:
    """Python's floats are written in 32 bits, and its integers in at most `bits`."""
    limit = {int: 2 ** (bits - 1) - 1, float: LARGEST_F32}.get(type(value))
    if limit and limit < abs(value) < inf:
        raise Error(f"`{key}` has a number that is too large for a GGUF file", "correct it with `--set`")
    return value


@dataclass
class _Streamed:
    """All that the writer asks of an array. Chunks are converted side by side, and only a few ahead of their use."""

    source: Source
    pool: Executor
    ahead: int
    advance: Callable[[float], None]

    @property
    def nbytes(self) -> int:
        return size_of(self.source)

    def tofile(self, file: BinaryIO) -> None:
        jobs = (self.pool.submit(self.source.blocks, *chunk) for chunk in self.source.chunks())
        started = deque(islice(jobs, self.ahead))
        while started:
            started.extend(islice(jobs, 1))
            self.advance(file.write(started.popleft().result().tobytes()))
