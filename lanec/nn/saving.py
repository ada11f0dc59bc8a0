"""`Module.save_pretrained`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from lanec.base.errors import Error
from lanec.base.replacing import replacing
from lanec.lanes.model.accounting import some_of
from lanec.lanes.model.options import template_text
from lanec.weights.config import config_text
from lanec.weights.layout import TOKENIZER_FILES, USUAL_NAMES, VOCABULARY_FILES, read_index
from lanec.weights.text_files import bundled, read_text

from .provenance import TEMPLATES, Provenance, bare_tokenizer, text_files

INDEX, WEIGHTS = USUAL_NAMES
OWN_FILES = (*TOKENIZER_FILES, *VOCABULARY_FILES)  # a tokenizer's, which would spoil another's
TOKENIZER_HINT = "give one of transformers or of the tokenizers package, or a folder or tokenizer.json that holds one"


def save_pretrained(
    state: Mapping[str, Any], origin: Provenance, folder: str | os.PathLike[str], tokenizer: Any, chat_template: Any
) -> None:
    """Shards are gathered by all processes together, and then the first one writes."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise Error(f"the folder cannot be {folder!r:.100}", "give its path")
    place, files = Path(os.path.expanduser(folder)), _files(origin, tokenizer, chat_template)
    if origin.dropped and origin.folder and place.exists() and place.resolve() == origin.folder:
        message = f"{place} has tensors that the module lacks, and saving there would lose them"
        raise Error(f"{message}: {some_of(origin.dropped)}", "name another folder")
    weights = _checked(state, origin)
    is_sharded = any(hasattr(x, "full_tensor") for x in weights.values())
    writes = not is_sharded or torch.distributed.get_rank() == 0
    for name, x in weights.items():
        whole = x.full_tensor() if hasattr(x, "full_tensor") else x
        weights[name] = whole.detach().cpu().contiguous() if writes else None
    failures: list[Error | None] = [None]
    try:
        if writes:
            _write(
                place, _unshared({**_stacked(weights, origin), **origin.passengers}), _config(origin, weights), files
            )
    except Error as error:
        failures[0] = error
    if is_sharded:
        torch.distributed.broadcast_object_list(failures)
    if failures[0]:
        raise failures[0]


def _checked(state: Mapping[str, Any], origin: Provenance) -> dict[str, Any]:
    """The weights by their checkpoint names, with a tied one once."""
    weights = {name.replace("_orig_mod.", ""): x for name, x in state.items()}  # as `torch.compile` wraps a layer
    shapes = {name: tuple(x.shape) for name, x in weights.items()}
    if odd := [name for name in {**shapes, **origin.shapes} if shapes.get(name) != origin.shapes.get(name)]:
        hint = "merge PEFT's adapters with `merge_and_unload()`; shard with `fully_shard`, not the older FSDP wrapper"
        raise Error(f"the module's weights are no longer those of its program: {some_of(odd)}", hint)
    if any(x.is_meta for x in weights.values()):
        raise Error("the module is on the meta device, so it has no weights", "use `to_empty`, then `reset_parameters`")
    twins = {name for name, first in origin.ties.items() if name in weights and weights[name] is weights.get(first)}
    return {name: x for name, x in weights.items() if name not in twins}


def _stacked(weights: Mapping[str, Any], origin: Provenance) -> dict[str, Any]:
    result = dict(weights)
    for pattern, name, shape in origin.stacks:
        numbered = takewhile(weights.__contains__, (pattern.replace("{*}", str(number)) for number in count()))
        if parts := [result.pop(part) for part in numbered]:
            result[name] = torch.stack(parts).reshape(shape)
    for fused, (halves, *_) in bundled("names.json")["fused"].items():
        for start in (name.removesuffix(halves[0]) for _, name, _ in origin.stacks if name.endswith(halves[0])):
            result[start + fused] = torch.cat([result.pop(start + half) for half in halves], dim=1)
    return result


def _unshared(weights: Mapping[str, Any]) -> dict[str, Any]:
    """safetensors refuses tensors that share memory."""
    seen, result = set(), {}
    for name, x in weights.items():
        memory = x.untyped_storage()
        result[name] = x.clone() if memory.data_ptr() in seen or memory.nbytes() != x.nbytes else x
        seen.add(memory.data_ptr())
    return result


def _config(origin: Provenance, weights: Mapping[str, Any]) -> dict[str, Any]:
    """transformers loads a model in its config's `dtype`."""
    floats = [x for x in weights.values() if x.is_floating_point()]
    dtype = str(max(floats, key=torch.numel).dtype if floats else torch.float32).removeprefix("torch.")

    def typed(part: Mapping[str, Any]) -> dict[str, Any]:
        inner = {key: typed(x) for key, x in part.items() if key.endswith("_config") and isinstance(x, Mapping)}
        return {**part, **inner, **{key: dtype for key in ("dtype", "torch_dtype") if key in part}}

    return typed(origin.config)


def _files(origin: Provenance, tokenizer: Any, chat_template: Any) -> dict[str, bytes]:
    if origin.refusal:
        raise origin.refusal
    files = dict(origin.files)
    if tokenizer is not None:
        given = _tokenizer_files(tokenizer)
        if not any(name in given for name in ("tokenizer.json", "vocab.json", "vocab.txt")):
            raise Error(f"`tokenizer` is {tokenizer!r:.100}, which has no tokenizer.json", TOKENIZER_HINT)
        files = {name: data for name, data in files.items() if name not in (*OWN_FILES, *TEMPLATES.values())} | given
    if (template := template_text(chat_template)) is not None:
        files.pop(TEMPLATES["tool_use"], None)
        files[TEMPLATES["default"]] = template.encode()
    return files


def _tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    if hasattr(tokenizer, "save_pretrained"):
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer.save_pretrained(scratch)
            return text_files(Path(scratch))
    if hasattr(tokenizer, "to_str"):
        return bare_tokenizer(tokenizer.to_str().encode())
    if not isinstance(tokenizer, str | os.PathLike):
        return {}
    path = Path(os.path.expanduser(tokenizer))
    if path.is_file() and path.name != "tokenizer.json":
        return bare_tokenizer(read_text(path).encode())
    return text_files(path.parent if path.is_file() else path)


def _write(folder: Path, weights: Mapping[str, Any], config: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """Nothing takes an old file's place until everything is written. Links are replaced, not written through."""
    files = {**files, "config.json": config_text(config).encode()}
    shards = set(read_index(folder / INDEX).values()) if (folder / INDEX).exists() else set()
    stale = [INDEX, *(name for name in shards if name.endswith(".safetensors") and "/" not in name)]
    stale += OWN_FILES if any(name in files for name in OWN_FILES) else ()
    stale += [TEMPLATES["tool_use"]] * (TEMPLATES["default"] in files)
    try:
        with ExitStack() as staged:
            for name, data in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                staged.enter_context(replacing(folder / name, follow_link=False)).write_bytes(data)
            partial = staged.enter_context(replacing(folder / WEIGHTS, follow_link=False))
            save_file(dict(weights), partial, {"format": "pt"})
        for name in stale:  # the index goes first, which is what turns readers to the new weights
            if name != WEIGHTS and name not in files:
                (folder / name).unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"cannot write to {folder}: {cause}", "check the folder, and its free space") from None
