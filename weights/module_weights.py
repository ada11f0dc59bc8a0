"""The weights of sentence-transformers' modules, which lie in files of their own."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from .files import File
from .pooling import module_weights
from .safetensors_file import read_safetensors
from .source import Source, Stored


class ModuleWeights(NamedTuple):
    tensors: dict[str, Source]  # such as `modules.2.linear.weight`, for the third module
    headers: list[tuple[File, bytes]]
    absent: list[str]  # a reason for each module that cannot be read


def read_module_weights(folder: Path) -> ModuleWeights:
    found = ModuleWeights({}, [], [])
    for module, path in module_weights(folder).items():
        if not os.path.lexists(path):
            found.absent.append(f"the module `{path.parent.name}` has no {path.name} (pickles are never loaded)")
            continue
        tensors, header = read_safetensors(file := File(path))
        found.headers.append((file, header))
        for name, tensor in tensors.items():
            key = f"{module}.{name}"
            found.tensors[key] = Stored(key, tensor.shape, tensor.kind, file, tensor.offset)
    return found
