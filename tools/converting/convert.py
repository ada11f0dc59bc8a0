"""A model as one GGUF file: in llama.cpp's architecture where that says all that the model does, else in lanec's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lanec.base.errors import Error
from lanec.lanes.model.carried import to_carry
from lanec.lanes.model.model import Model
from lanec.weights import gguf_extras as extras
from lanec.weights.config import PROGRAM_KEY, config_text
from lanec.weights.gguf_file import Gguf
from lanec.weights.gguf_writing import file_type, size_of, write_gguf
from lanec.weights.source import Source
from lanec.weights.text_files import FILE_KEY

from .architectures import for_llama_cpp
from .contents import Contents, Inexpressible
from .formats import in_formats
from .text_keys import text_keys

HOST_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "pooling")  # read outside programs; llama.cpp's lose some


def convert(model: Model, path: Path, quant_embeddings: bool = False) -> dict[str, Any]:
    quant = model.options.quant
    if isinstance(model.draft, Mapping):
        raise Error("a draft's own checkpoint cannot go into the model's file", "leave `--draft` out")
    if quant_embeddings and quant is None:
        raise Error("`--quant-embeddings` needs a format", "give `--quant` too")
    if path.suffix.lower() != ".gguf":
        raise Error(f"{path} is not named like a GGUF file", "give a name that ends with .gguf")
    parts = model.checkpoint.gguf.headers if isinstance(model.checkpoint.gguf, Gguf) else []
    if path.exists() and any(path.samefile(file.path) for file, _ in parts):
        raise Error(f"{path} holds the weights that are being converted", "name another file")
    text = text_keys(model)
    try:
        if model.draft:
            raise Inexpressible("its draft is kept only in lanec's architecture")
        contents, reason = for_llama_cpp(plain := replace(model, draft=False), text.keys), None
        model = plain
        kept = {key: model.config[key] for key in HOST_KEYS if key in model.config}
        contents = contents.with_keys({extras.CONFIG: config_text(kept)})
    except Inexpressible as refusal:
        contents, reason = _for_lanec(model, text.keys), str(refusal)
    contents, tables = in_formats(contents, model, quant_embeddings)

    sizes: dict[str, int] = {}
    for source in contents.tensors.values():
        sizes[source.format] = sizes.get(source.format, 0) + size_of(source)
    kind = file_type(quant or max(sizes, key=sizes.__getitem__, default="f32"))
    keys = {"general.type": "model", "general.file_type": kind, "general.quantization_version": 2}
    keys["general.name"] = (model.checkpoint.metadata or {}).get("general.name") or Path(model.checkpoint.name).name
    contents = contents.with_keys(keys | ({extras.QUANT: quant, extras.FILE_TYPE: kind} if quant else {}))
    write_gguf(path, contents.metadata, contents.tensors, model.options.threads)
    return {
        "file": str(path),
        "bytes": path.stat().st_size,
        "architecture": contents.metadata["general.architecture"],
        "tensors": len(contents.tensors),
        "formats": sizes,
        "unconverted_embeddings": sum(size_of(contents.tensors[name]) for name in tables),
        "only_lanec": reason,
        "tokenizer": text.readers,
        "left_out": [] if contents.is_copy else model.checkpoint.unused(model.declared_sources.values()),
    }


def _for_lanec(model: Model, text: Mapping[str, Any]) -> Contents:
    """Each weight has the first name that the program looks for."""
    if model.checkpoint.regroupings:  # adapters could no longer be made to fit
        message = f"{model.checkpoint.label} has llama.cpp's order of weights, which only its own architecture records"
        raise Error(message, "convert the original checkpoint")
    tensors: dict[str, Source] = {}
    names: dict[str, str] = {}
    copies = {}
    for tensor, source in model.declared_sources.items():
        if (first := names.setdefault(source.key, name := tensor.sources[0])) == name:
            tensors[name] = source
        else:
            copies[name] = first
    named, files = to_carry(model, model.config)
    config = {key: value for key, value in model.config.items() if key != PROGRAM_KEY} | named
    keys = {"general.architecture": extras.ARCHITECTURE, extras.CONFIG: config_text(config)}
    keys |= {extras.COPIES: json.dumps(copies)} | {FILE_KEY + name: text for name, text in files.items()}
    return Contents.of({**keys, **text}, tensors)
