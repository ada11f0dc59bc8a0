"""Opening weights of any kind, and binding a program's tensors to them."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lanec.base.errors import Error, suggest
from lanec.ir.graph import Tensor
from lanec.ir.lora import Regrouping

from .config import folder_config, overlay
from .files import DOWNLOAD_AGAIN, File
from .gguf_file import MAGIC, Gguf, GgufContents, read_gguf
from .gguf_mapping import present
from .layout import INDEX_SUFFIX, PICKLE_SUFFIXES, file_names, main_file, pickle_error, read_index
from .module_weights import read_module_weights
from .names import Catalogue
from .pooling import model_folder
from .random_weights import random_sources
from .references import parse_reference
from .safetensors_file import read_safetensors
from .source import InMemory, Source, numpy_type
from .text_files import Place, read_json, side_files

if TYPE_CHECKING:
    from .hub import Repository

__all__ = [
    "Checkpoint",
    "Source",
    "Weights",
    "open_checkpoint",
    "overlay",
    "preview_checkpoint",
    "read_config",
    "read_json",
]

Weights: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any]"
KINDS_HINT = 'give a checkpoint folder, a .safetensors or .gguf file, a Hugging Face id, or "random"'


@dataclass(eq=False, repr=False)
class Checkpoint:
    label: str  # for messages
    catalogue: Catalogue | None  # none for random weights, which have every name
    config: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None  # where the tokenizer's files lie
    gguf: GgufContents | None = None  # a GGUF's own keys and tensors
    identity: str | None = None  # changes whenever the weights' files do
    unsupported: Sequence[str] = ()  # what a GGUF's keys ask for that `config` cannot say
    regroupings: Mapping[str, Regrouping] = field(default_factory=dict)  # by the end of a matrix's path
    name: str = ""  # as `lanec cache` lists it: the label, but a path in full

    @property
    def metadata(self) -> Mapping[str, Any] | None:
        return self.gguf.metadata if self.gguf else None

    @property
    def side_files(self) -> Place | None:
        return side_files(self.folder, self.metadata)

    @property
    def tensors(self) -> Mapping[str, Source]:
        """What is stored, by name."""
        return self.catalogue.tensors if self.catalogue else {}

    def bind(self, tensors: Sequence[Tensor], config: Mapping[str, Any], ties: bool = True) -> dict[Tensor, Source]:
        """The source of each tensor that is filled from the weights. With `ties`, an embedding can serve as a head."""
        needed = [tensor for tensor in tensors if tensor.sources]
        if self.catalogue is None:
            return random_sources(needed, config)
        bound = {}
        catalogue = self.catalogue.dequantised(needed, config)
        try:
            for tensor in needed:
                bound[tensor] = catalogue.resolve(tensor, config, ties)
            read = {name for source in bound.values() for name in source.stored}
            for tensor in needed:
                self.catalogue.check_scales(bound[tensor], read)
        except Error as error:
            raise error.at(tensor.origin) from None
        return bound

    def unused(self, sources: Iterable[Source]) -> list[str]:
        """The stored tensors that none of `sources` reads, but for known buffers and a copy of a tied head."""
        return self.catalogue.unused(sources) if self.catalogue else []

    def __repr__(self) -> str:
        return f"<Checkpoint {self.label}>"


def open_checkpoint(weights: Weights, vet: Callable[[Checkpoint], object] = id) -> Checkpoint:
    """Reads headers and config only, after downloading what a Hugging Face id needs.

    Before any weights are downloaded, `vet` is given a checkpoint that has only the config, and may refuse it.
    """
    if isinstance(weights, Mapping):
        return _open_arrays(weights)
    if isinstance(weights, str) and weights == "random":
        return Checkpoint("random weights", None)
    place, label = _locate(weights), os.fspath(weights)
    if not isinstance(place, Path):
        return replace(_open_file(place.weights(lambda seen: vet(_preview(seen, label))), label), name=label)
    path = place / main_file(file_names(place), label) if place.is_dir() else place
    return replace(_open_file(path, label), name=os.path.abspath(os.path.expanduser(label)))


def _preview(seen: Path | Gguf, label: str) -> Checkpoint:
    if isinstance(seen, Path):
        return Checkpoint(label, None, folder_config(seen), seen)
    config, _, unsupported, _ = present(seen)
    return Checkpoint(label, None, config, None, seen, unsupported=unsupported)


def read_config(weights: Weights) -> dict[str, Any]:
    return preview_checkpoint(weights).config


def preview_checkpoint(weights: Weights) -> Checkpoint:
    """Has the config and program that `open_checkpoint` would give. No weights are fetched; a folder needs none."""
    if isinstance(weights, Mapping) or (isinstance(weights, str) and weights == "random"):
        return open_checkpoint("random")
    place = _locate(weights)
    if not isinstance(place, Path):
        return _preview(place.preview(), os.fspath(weights))
    if place.is_dir() and not any(name.lower().endswith(".gguf") for name in file_names(place)):
        return _preview(place, os.fspath(weights))
    return open_checkpoint(place)


def _locate(weights: object) -> Path | Repository:
    text = os.fspath(weights) if isinstance(weights, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        what = "an empty string" if text == "" else type(weights).__name__
        raise Error(f"`weights` cannot be {what}", f"{KINDS_HINT}, or a mapping of arrays")
    path = Path(os.path.expanduser(text))
    if os.path.exists(path):
        return model_folder(path) if path.is_dir() else path
    if isinstance(weights, str) and (found := parse_reference(text)):
        from .hub import Repository  # local weights need no huggingface_hub

        return Repository(found)
    siblings = file_names(path.parent) if os.path.isdir(path.parent) else []
    raise Error(f"there is no file or folder {text}", suggest(path.name, siblings, KINDS_HINT))


def _open_arrays(arrays: Mapping[str, Any]) -> Checkpoint:
    tensors: dict[str, Source] = {}
    by_memory: dict[object, Source] = {}
    for name, value in arrays.items():
        if not isinstance(name, str):
            raise Error(f"a weight's name must be a string, not {name!r}", "use the path that the program declares")
        try:
            array = as_array(value)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise Error(f"the weight `{name}` is not an array: {error}", "convert it to a NumPy array") from None
        memory = (array.ctypes.data, array.shape, array.strides, array.dtype)
        tensors[name] = by_memory.setdefault(memory, InMemory(name, array))
    label = "the given arrays"
    return Checkpoint(label, Catalogue(tensors, label))


def as_array(value: Any) -> np.ndarray:
    """A torch tensor keeps its type, and on the CPU its memory."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if hasattr(value, "full_tensor"):
        raise TypeError("it is sharded among processes, and `full_tensor()` gathers it")
    tensor, kind = value.detach().cpu().to_dense().resolve_neg(), str(value.dtype).removeprefix("torch.")
    if kind.startswith(("bfloat", "float8")):  # NumPy lacks these, so their bits are passed
        return tensor.view(torch.int16 if kind == "bfloat16" else torch.uint8).numpy().view(numpy_type(kind))
    return tensor.numpy()


def _open_file(path: Path, label: str) -> Checkpoint:
    if path.name.endswith(INDEX_SUFFIX):
        return _open_shards(path.parent, read_index(path), label)
    file = File(path)
    if file.start.startswith(MAGIC) or path.suffix.lower() == ".gguf":
        return _open_gguf(file, label)
    if path.name.endswith(PICKLE_SUFFIXES) and file.start[8:9] != b"{":
        raise pickle_error(str(path))
    tensors, header = read_safetensors(file)
    return _in_folder(path.parent, tensors, [(file, header)], "", label)


def _open_gguf(file: File, label: str) -> Checkpoint:
    gguf = read_gguf(file)
    checkpoint = gguf_checkpoint(gguf, label)
    naming = repr([(name, source.key) for name, source in checkpoint.tensors.items()])
    return replace(checkpoint, identity=_identity(gguf.headers, naming))


def gguf_checkpoint(gguf: GgufContents, label: str) -> Checkpoint:
    config, tensors, unsupported, regroupings = present(gguf)
    return Checkpoint(label, Catalogue(tensors, label), config, None, gguf, None, unsupported, regroupings)


def _open_shards(folder: Path, index: Mapping[str, str], label: str) -> Checkpoint:
    shards, headers = {}, []
    for name in sorted(set(index.values())):
        if not os.path.exists(folder / name):
            raise Error(f"{folder / name} is missing, and the index needs it", DOWNLOAD_AGAIN)
        file = File(folder / name)
        shards[name], header = read_safetensors(file)
        headers.append((file, header))
    for tensor, name in index.items():
        if tensor not in shards[name]:
            message = f"{folder / name} has no tensor `{tensor}`, though the index says so"
            raise Error(message, "take the index and the shards from the same version of the checkpoint")
    tensors = {tensor: shards[name][tensor] for tensor, name in index.items()}
    return _in_folder(folder, tensors, headers, repr(index), label)


def _in_folder(
    folder: Path, tensors: Mapping[str, Source], headers: list[tuple[File, bytes]], naming: str, label: str
) -> Checkpoint:
    config, modules = folder_config(folder), read_module_weights(folder)
    catalogue, identity = Catalogue({**tensors, **modules.tensors}, label), _identity(headers + modules.headers, naming)
    return Checkpoint(label, catalogue, config, folder, None, identity, modules.absent)


def _identity(headers: Iterable[tuple[File, bytes]], naming: str = "") -> str:
    digest = hashlib.sha256(naming.encode())
    for file, header in headers:
        digest.update(file.stamp.encode())
        digest.update(header)
    return digest.hexdigest()
