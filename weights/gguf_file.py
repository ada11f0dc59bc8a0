"""The header of a GGUF file. gguf.GGUFReader makes several NumPy views for each token: too slow for a warm start."""

from __future__ import annotations

import os
import struct
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from lanec.base.errors import Error
from lanec.ir.formats import Format

from .files import File
from .layout import gguf_parts
from .nvfp4 import with_scales
from .source import MAX_AXES, NATIVE, Source, Stored

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 1 << 16  # of keys, and of tensors
MAX_ITEMS = 1 << 22  # in all arrays together; the largest vocabularies need a quarter of it
MAX_ARRAY_NESTING = 4
READ_AHEAD = 1 << 20

STRING, ARRAY = 8, 9
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# The tensor types that lanec reads, by their number in the file. The gguf package is imported only for the others.
KINDS = {
    **{0: NATIVE["f32"], 1: NATIVE["f16"], 30: NATIVE["bf16"], 26: NATIVE["i32"]},
    **{2: NATIVE["q4_0"], 3: NATIVE["q4_1"], 6: NATIVE["q5_0"], 7: NATIVE["q5_1"], 8: NATIVE["q8_0"]},
    **{12: NATIVE["q4_k"], 13: NATIVE["q5_k"], 14: NATIVE["q6_k"], 20: NATIVE["iq4_nl"], 39: NATIVE["mxfp4"]},
    **{10: NATIVE["q2_k"], 11: NATIVE["q3_k"], 23: NATIVE["iq4_xs"], 18: NATIVE["iq3_xxs"], 21: NATIVE["iq3_s"]},
    **{16: NATIVE["iq2_xxs"], 17: NATIVE["iq2_xs"], 22: NATIVE["iq2_s"], 19: NATIVE["iq1_s"], 29: NATIVE["iq1_m"]},
    **{34: NATIVE["tq1_0"], 35: NATIVE["tq2_0"], 40: NATIVE["nvfp4"], 41: NATIVE["q1_0"], 42: NATIVE["q2_0"]},
    **{24: Format("int8", 1, 1), 25: Format("int16", 1, 2), 27: Format("int64", 1, 8), 28: Format("float64", 1, 8)},
}
LENGTH = struct.Struct("<Q")


@dataclass
class Strings:
    """An array of strings, each after its length, that is decoded on first use."""

    data: bytes

    @cached_property
    def decoded(self) -> list[str]:
        strings, at = [], 0
        while at < len(self.data):
            start = at + LENGTH.size
            at = start + LENGTH.unpack_from(self.data, at)[0]
            strings.append(self.data[start:at].decode(errors="replace"))
        return strings


class Metadata(UserDict[str, Any]):
    """A file's keys. Arrays become plain Python values only when they are read."""

    def __getitem__(self, key: str) -> Any:
        return _plain(self.data[key])


class GgufContents(Protocol):
    """Of a file that has been read, or is about to be written."""

    @property
    def metadata(self) -> Metadata: ...

    @property
    def tensors(self) -> Mapping[str, Source]: ...


@dataclass
class Gguf:
    metadata: Metadata
    tensors: dict[str, Stored]
    headers: list[tuple[File, bytes]]


def _local_part(path: Path) -> File:
    if not os.path.exists(path):
        raise Error(f"{path} is missing", f"keep all {len(gguf_parts(path.name))} parts of a split GGUF in one folder")
    return File(path)


def read_gguf(file: File, open_part: Callable[[Path], File] = _local_part) -> Gguf:
    """All parts of a model, given any one."""
    paths = [file.path.with_name(name) for name in gguf_parts(file.path.name)]
    whole, *others = [_read_part(file if path == file.path else open_part(path)) for path in paths]
    if whole.metadata.get("split.count", 0) not in (0, len(paths)):
        message = f"{file.path} is one of {whole.metadata['split.count']} parts, but is not named so"
        raise Error(message, "keep the parts' names, which end like -00001-of-00003.gguf")
    for part in others:
        whole.tensors |= part.tensors
        whole.headers += part.headers
    expected = whole.metadata.get("split.tensors.count", len(whole.tensors))
    if others and expected != len(whole.tensors):
        message = f"the parts of {file.path} hold {len(whole.tensors)} tensors, not {expected}"
        raise Error(message, "take all parts from the same version of the model")
    whole.tensors = with_scales(whole.tensors)
    return whole


def _read_part(file: File) -> Gguf:
    header = _Cursor(file)
    if header.take(4) != MAGIC:
        raise file.damaged(f"it starts with {file.start[:16]!r}, not {MAGIC!r}")
    version = header.number("I")
    if version not in (2, 3):
        what = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
        raise Error(f"{file.path} is a {what} GGUF file", "use a little-endian file of version 2 or 3")
    tensor_count, key_count = header.count(MAX_ENTRIES, "tensors"), header.count(MAX_ENTRIES, "keys")
    entries = {header.string(): header.value(header.number("I")) for _ in range(key_count)}
    records = [header.tensor_record() for _ in range(tensor_count)]

    alignment = entries.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise file.damaged("its alignment is not a power of two")
    data_start = header.at + -header.at % alignment
    tensors = {name: Stored(name, shape, kind, file, data_start + offset) for name, shape, kind, offset in records}
    if len(entries) < key_count or len(tensors) < tensor_count:
        raise file.damaged("a name occurs twice")
    in_order = sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.end))
    for before, after in pairwise(in_order):
        if after.offset != before.end + -before.end % alignment:
            raise file.damaged(f"`{after.key}` does not start where `{before.key}` ends")
    if in_order:
        file.require(in_order[-1].end, "its last tensor")
    return Gguf(Metadata(entries), tensors, [(file, bytes(header.data[: header.at]))])


class _Cursor:
    """Reads a header of unknown length from the front. Every count and length is checked before it is used."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.data = bytearray()
        self.at = 0
        self.items = 0

    def take(self, size: int) -> bytes:
        self._load(self.at + size)
        self.at += size
        return bytes(self.data[self.at - size : self.at])

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, limit: int, what: str, code: str = "Q") -> int:
        count = self.number(code)
        if count > limit:
            raise self.file.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == STRING:
            return self.string()
        return self._array(depth) if kind == ARRAY else self.number(self._code(kind))

    def tensor_record(self) -> tuple[str, tuple[int, ...], Format, int]:
        """Name, shape, type and offset. The file lists the last axis first."""
        name = self.string()
        shape = tuple(self.number("Q") for _ in range(self.count(MAX_AXES, f"axes for `{name}`", "I")))[::-1]
        return name, shape, self._kind(self.number("I"), name), self.number("Q")

    def _array(self, depth: int) -> Any:
        kind, count = self.number("I"), self.count(MAX_ITEMS - self.items, "more items in an array")
        self.items += count
        if kind == STRING:
            return self._strings(count)
        if kind != ARRAY:
            dtype = np.dtype(f"<{self._code(kind)}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        self.items += count * (MAX_ITEMS // MAX_ENTRIES)  # an inner array costs as much to read as a key does
        if depth == MAX_ARRAY_NESTING or self.items > MAX_ITEMS:
            raise self.file.damaged("it has too many arrays inside arrays")
        return [self._array(depth + 1) for _ in range(count)]

    def _strings(self, count: int) -> Strings:
        end, data, length_at = self.at, self.data, LENGTH.unpack_from
        for _ in range(count):  # the one hot loop of a warm start
            if end + 8 > len(data):
                self._load(end + 8)
            end += 8 + length_at(data, end)[0]
        return Strings(self.take(end - self.at))

    def _code(self, kind: int) -> str:
        if kind not in NUMBERS:
            raise self.file.damaged(f"a value has the unknown type {kind}")
        return NUMBERS[kind]

    def _kind(self, number: int, name: str) -> Format:
        if number in KINDS:
            return KINDS[number]
        from gguf import GGML_QUANT_SIZES

        for kind, (block, size) in GGML_QUANT_SIZES.items():
            if kind == number and block > 1:
                return Format(kind.name.lower(), block, size)
        message = f"`{name}` in {self.file.path} has the unknown type {number}"
        raise Error(message, "upgrade the gguf package, or use a file of another type, such as Q8_0")

    def _load(self, end: int) -> None:
        if end <= len(self.data):
            return
        if end > MAX_HEADER_BYTES:
            raise self.file.damaged(f"its header claims over {MAX_HEADER_BYTES:,} bytes")
        self.file.require(end)
        self.data += self.file.read(len(self.data), min(end + READ_AHEAD, self.file.size) - len(self.data))


def _plain(value: Any) -> Any:
    if isinstance(value, Strings):
        return value.decoded
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list) else value
