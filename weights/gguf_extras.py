"""The keys under `lanec.` in a GGUF file, which `lanec convert` adds to what llama.cpp reads."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lanec.base.errors import Error
from lanec.ir.formats import QUANTS

from .files import DOWNLOAD_AGAIN
from .source import Source
from .text_files import parse_json
from .views import Transposed

ARCHITECTURE = "lanec"  # of a file that has the program's own names for its tensors, and its whole config
CONFIG = "lanec.config"  # JSON, laid over what the architecture's keys give
COPIES = "lanec.copies"  # JSON: for each name that has no tensor of its own, the tensor that it shares
TRANSPOSED = "lanec.transposed"  # the matrices that lie transposed, so that their blocks run along their inputs
QUANT = "lanec.quant"  # the format that was asked for, which matrices that the file cannot hold in it get at loading
FILE_TYPE = "lanec.file_type"  # `general.file_type` as it was then; `llama-quantize` changes only the latter


def json_under(metadata: Mapping[str, Any], key: str) -> dict[str, Any]:
    text = metadata.get(key, "{}")
    if not isinstance(text, str) or not isinstance(value := parse_json(text, f"the GGUF file's `{key}`"), dict):
        raise _malformed(key)
    return value


def own_tensors(metadata: Mapping[str, Any], stored: Mapping[str, Source]) -> dict[str, Source]:
    tensors, transposed = dict(stored), metadata.get(TRANSPOSED, [])
    for name in transposed if isinstance(transposed, list) else [None]:
        if not isinstance(name, str) or name not in stored or len(stored[name].shape) not in (2, 3):
            raise _malformed(TRANSPOSED)
        tensors[name] = Transposed(stored[name])
    for name, other in json_under(metadata, COPIES).items():
        if not isinstance(other, str) or other not in stored or name in stored:
            raise _malformed(COPIES)
        tensors[name] = tensors[other]
    return tensors


def asked_quant(metadata: Mapping[str, Any]) -> str | None:
    if QUANT not in metadata or metadata.get(FILE_TYPE) != metadata.get("general.file_type"):
        return None
    if metadata[QUANT] not in QUANTS:
        raise _malformed(QUANT)
    return str(metadata[QUANT])


def _malformed(key: str) -> Error:
    return Error(f"the GGUF file's `{key}` is malformed", DOWNLOAD_AGAIN)
