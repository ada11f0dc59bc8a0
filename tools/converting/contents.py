"""A GGUF file that is yet to be written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lanec.lanes.loading import program_for
from lanec.lanes.model.model import Model
from lanec.weights.checkpoint import gguf_checkpoint
from lanec.weights.gguf_file import Metadata
from lanec.weights.rearranged import Named
from lanec.weights.source import Source


class Inexpressible(Exception):
    """Why llama.cpp cannot take a model."""


@dataclass(frozen=True)
class Contents:
    metadata: Metadata
    tensors: Mapping[str, Named]
    is_copy: bool = False  # of another GGUF's keys and tensors

    @staticmethod
    def of(keys: Mapping[str, Any], tensors: Mapping[str, Source], is_copy: bool = False) -> Contents:
        return Contents(Metadata(keys), {name: Named(name, source) for name, source in tensors.items()}, is_copy)

    def with_keys(self, keys: Mapping[str, Any]) -> Contents:
        return replace(self, metadata=Metadata({**self.metadata.data, **keys}))

    def read_back(self, original: Model) -> Model:
        """The model that lanec will make of the file, by the code that reads files."""
        checkpoint = gguf_checkpoint(self, "the converted file")
        program = program_for(None, checkpoint.config, checkpoint)
        return replace(original, program=program, config=checkpoint.config, checkpoint=checkpoint)
