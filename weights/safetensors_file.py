"""The header of a safetensors file. The safetensors package gives no offsets, and maps what it reads."""

from __future__ import annotations

import json
from typing import Any

from lanec.base.errors import Error
from lanec.ir.formats import Format

from .files import DOWNLOAD_AGAIN, File
from .source import NATIVE, Stored

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
KINDS = {
    **{name.upper(): NATIVE[name] for name in ("f32", "f16", "bf16", "i32")},
    **{f"I{bits}": Format(f"int{bits}", 1, bits // 8) for bits in (8, 16, 64)},
    **{f"U{bits}": Format(f"uint{bits}", 1, bits // 8) for bits in (8, 16, 32, 64)},
    "BOOL": Format("uint8", 1, 1),
    "F64": Format("float64", 1, 8),
    "F8_E4M3": Format("float8_e4m3fn", 1, 1),
    "F8_E4M3FNUZ": Format("float8_e4m3fnuz", 1, 1),
    "F8_E5M2": Format("float8_e5m2", 1, 1),
    "F8_E5M2FNUZ": Format("float8_e5m2fnuz", 1, 1),
    "F8_E8M0": Format("float8_e8m0fnu", 1, 1),
}


def read_safetensors(file: File) -> tuple[dict[str, Stored], bytes]:
    """The file's tensors, and its header's bytes."""
    file.require(9)
    length = int.from_bytes(file.start[:8], "little")
    if length > MAX_HEADER_BYTES or file.start[8:9] not in b"{ \t\r\n":
        message = f"{file.path} is neither a safetensors nor a GGUF file: it starts with {file.start[:16]!r}"
        raise Error(message, f"check the path, or {DOWNLOAD_AGAIN}")
    header = file.read(8, length)
    try:
        entries = json.loads(header.decode())
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise file.damaged("its header is not a JSON object")
    entries.pop("__metadata__", None)
    tensors = {name: _tensor(name, entry, file, 8 + length) for name, entry in entries.items()}

    end = 8 + length
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.end)):
        if tensor.offset != end:
            raise file.damaged(f"`{tensor.key}` does not start where the data before it ends")
        end = tensor.end
    file.require(end, "its last tensor")
    if end < file.size:
        raise file.damaged(f"{file.size - end:,} bytes follow its last tensor")
    return tensors, header


def _tensor(name: str, entry: Any, file: File, data_start: int) -> Stored:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            if dtype not in KINDS:
                message = f"`{name}` in {file.path} has the type {dtype[:20]}, which cannot be read"
                raise Error(message, f"the types are {', '.join(KINDS)}")
            tensor = Stored(name, tuple(shape), KINDS[dtype], file, data_start + begin)
            if tensor.end != data_start + end:
                raise file.damaged(f"`{name}` has {end - begin:,} bytes, which does not fit {dtype}{shape}")
            return tensor
    raise file.damaged(f"`{name}` lacks a valid type, shape or place")
