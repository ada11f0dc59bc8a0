"""A draft's own checkpoint, beside the model's."""

from __future__ import annotations

from copy import copy
from dataclasses import replace

from lanec.base.errors import Error

from .checkpoint import Checkpoint, Source
from .names import Catalogue

DRAFT_PREFIX = "draft."


def with_draft_weights(model: Checkpoint, draft: Checkpoint) -> Checkpoint:
    """The model's checkpoint, which also has each of the draft's tensors under `draft.`."""
    if model.catalogue is None or draft.catalogue is None:
        raise Error("a `draft` checkpoint cannot be joined with random weights", "give files or arrays for both")
    for name in (name for name in model.tensors if name.startswith(DRAFT_PREFIX)):
        raise Error(f"{model.label} has a draft's tensors already, such as `{name}`", "give `draft=True`")
    tensors = {**model.tensors, **{DRAFT_PREFIX + name: _renamed(x) for name, x in draft.tensors.items()}}
    identity = model.identity and draft.identity and model.identity + draft.identity
    return replace(model, catalogue=Catalogue(tensors, f"{model.label} or {draft.label}"), identity=identity)


def _renamed(source: Source) -> Source:
    """Equal keys mean equal data, and both checkpoints may have a `model.norm.weight`."""
    other = copy(source)
    other.key, other.stored = DRAFT_PREFIX + source.key, frozenset(DRAFT_PREFIX + name for name in source.stored)
    other.transposed = source.transposed and _renamed(source.transposed)
    return other
