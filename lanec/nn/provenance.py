"""What a module keeps of its model, so that it can be saved: plain data, read when the module is made."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lanec.base.errors import Error
from lanec.ir.graph import Shape
from lanec.lanes.model.carried import to_carry
from lanec.lanes.model.model import Model
from lanec.lanes.text.folder import read_templates
from lanec.lanes.text.metadata import read_metadata, templates_in
from lanec.lanes.text.recommended import recommended_sampling
from lanec.lanes.text.vocabulary import NoTokenizer
from lanec.weights.config import PROGRAM_KEY
from lanec.weights.files import File
from lanec.weights.layout import PROCESSOR_FILES, TOKENIZER_FILES, VOCABULARY_FILES
from lanec.weights.source import Source
from lanec.weights.text_files import Place, optional_json, read_text

TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
ONLY_LANEC = {"layout", "from_gguf", "rope_freq_factors", "rope_gain_factor"}  # config keys that stem from a GGUF


class Provenance(NamedTuple):
    config: dict[str, Any]
    files: dict[str, bytes]  # the program's, the tokenizer's and the like
    shapes: dict[str, tuple[int, ...]]  # of the state dict
    ties: Mapping[str, str]  # for a second name of a weight, the first
    stacks: Sequence[tuple[str, str, Shape]]  # numbered weights that are saved as one: pattern, name, shape
    folder: Path | None  # that the weights lie in
    passengers: Mapping[str, torch.Tensor]  # unread tensors there that belong to the model all the same
    dropped: Sequence[str]  # the other unread ones
    refusal: Error | None  # why it cannot be saved; it can still be trained


def provenance(model: Model, state: Mapping[str, Any], ties: Mapping[str, str]) -> Provenance:
    checkpoint, config = model.checkpoint, _config(model)
    files, refusal = dict[str, bytes](), None
    try:
        named, program = to_carry(model, config)
        config |= named
        files = _side_files(model, config) | {name: text.encode() for name, text in program.items()}
    except Error as error:
        refusal = error.with_traceback(None)
    unread = {}
    if checkpoint.folder and checkpoint.catalogue:
        held = checkpoint.catalogue.dequantised(model.declared_sources, model.config).tensors
        unread = {name: held[name] for name in checkpoint.unused(model.declared_sources.values()) if name in held}
    passengers = {name: _as_stored(source) for name, source in unread.items() if _belongs(name, model)}
    shapes = {name: tuple(x.shape) for name, x in state.items()}
    folder, dropped = checkpoint.folder and checkpoint.folder.resolve(), sorted({*unread} - {*passengers})
    return Provenance(config, files, shapes, ties, _stacks(model), folder, passengers, dropped, refusal)


def _as_stored(source: Source) -> torch.Tensor:
    """Read now, since the checkpoint may be gone or changed by the end of training."""
    types = {"bf16": torch.bfloat16, "f16": torch.float16}
    return torch.tensor(source.values(), dtype=types.get(source.format), device="cpu")


def _config(model: Model) -> dict[str, Any]:
    config = {key: value for key, value in model.config.items() if key != PROGRAM_KEY}
    if not (stored := model.checkpoint.catalogue) or stored.dequantised(model.declared_sources, config) is not stored:
        config.pop("quantization_config", None)  # the module holds plain floats
    if model.bundled and "model_type" not in config:
        config["model_type"] = model.bundled.model_types[0]
    if model.bundled and config.keys() & ONLY_LANEC:  # transformers would ignore them, so it must not know the type
        config.pop("model_type")
    return config


def _stacks(model: Model) -> list[tuple[str, str, Shape]]:
    """Without a checkpoint to follow, experts are stacked: transformers reads only that form for every model type."""
    fresh = model.declared_sources if model.bundled and model.checkpoint.catalogue is None else {}
    whole = {x: [name for name in x.sources if "{*}" not in name] for x in fresh if "{*}" in x.sources[0]}
    return [(x.sources[0], names[0], x.shape) for x, names in whole.items() if names]


def _belongs(name: str, model: Model) -> bool:
    """Whether the bundled program would pass over it in the saved folder, unlike a layer that the user cut off."""
    with suppress(Error):
        if model.bundled:
            model.bundled.check_unread([name], "", model.config)
            return True
    return False


def _side_files(model: Model, config: dict[str, Any]) -> dict[str, bytes]:
    """Takes from `config` what these files say."""
    checkpoint = model.checkpoint
    files = text_files(checkpoint.side_files) if checkpoint.side_files else {}
    if checkpoint.metadata:
        if not any(name in files for name in TOKENIZER_FILES):
            files |= _from_metadata(checkpoint.metadata)
        files |= {TEMPLATES[name]: text.encode() for name, text in templates_in(checkpoint.metadata).items()}
    if checkpoint.folder and config.get("preprocessor") == checkpoint.config.get("preprocessor"):
        config.pop("preprocessor", None)
        files |= _present(checkpoint.folder, PROCESSOR_FILES)
    return files


def text_files(folder: Place) -> dict[str, bytes]:
    """A tokenizer's files, with its chat templates in files of their own, and the generation config."""
    templates = read_templates(folder, optional_json(folder / "tokenizer_config.json"))
    files = _present(folder, (*TOKENIZER_FILES, *VOCABULARY_FILES, "generation_config.json"))
    return files | {TEMPLATES[name]: text.encode() for name, text in templates.items()}


def _present(folder: Place, names: Sequence[str]) -> dict[str, bytes]:
    found = {name: path for name in names if (path := folder / name).is_file()}
    return {name: _contents(path) for name, path in found.items()}


def _contents(path: Place) -> bytes:
    return (file := File(path)).read(0, file.size) if isinstance(path, Path) else read_text(path).encode()


def bare_tokenizer(definition: bytes, **names: str) -> dict[str, bytes]:
    """With this class, no reader changes the tokenizer to suit the model's type."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **names}
    return {"tokenizer.json": definition, "tokenizer_config.json": json.dumps(settings).encode()}


def _from_metadata(metadata: Mapping[str, Any]) -> dict[str, bytes]:
    with suppress(NoTokenizer):
        if vocabulary := read_metadata(metadata):
            sampling = recommended_sampling(None, metadata)
            generation = {"eos_token_id": sorted(vocabulary.end_tokens), **sampling}
            generation |= {"do_sample": sampling["temperature"] > 0} if "temperature" in sampling else {}
            files = bare_tokenizer(vocabulary.backend.to_str().encode(), **vocabulary.names)
            return files | {"generation_config.json": json.dumps(generation).encode()}
    return {}
