"""LoRA adapters in PEFT's format, bound to a lane's branches by path."""

from __future__ import annotations

import hashlib
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lanec.base.errors import Error, suggest
from lanec.ir.graph import fixed_sizes
from lanec.ir.lora import DOWN, PARAMETER, PIECE, UP
from lanec.ir.plan import Signature

from .files import File
from .names import aliases
from .safetensors_file import read_safetensors
from .source import Source
from .text_files import read_json

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX, ENDINGS = "base_model.model.", (".lora_A.weight", ".lora_B.weight")
# Any other `use_…` or `…_config` that is set names a variant, so those that PEFT has yet to add are refused too.
VARIANT = re.compile(r"use_(?!rslora$).*|(?!eva_|megatron_).*_config|layer_replication|alora_.*|target_parameters")
KEEP_BASE = ("none", "true", "false", "gaussian", "eva", "orthogonal")  # other initialisations rewrite the weights
MAX_ALPHA = 1e30
MAX_REPEATS, MAX_CHOICES = 4, 8  # in a key of `alpha_pattern`
MERGE = "merge it into the weights with PEFT's `merge_and_unload`"


@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    """The factors for each branch of a lane: scaled, and padded with zeros to its rank."""

    folder: Path
    signature: Signature  # of the step that loads it
    factors: tuple[np.ndarray, ...]
    digest: bytes

    def __repr__(self) -> str:
        return f"<Adapter {self.folder}>"


def adapter_files(place: object) -> tuple[File, File]:
    if not isinstance(place, str | os.PathLike):
        raise Error(f"`adapter` cannot be {type(place).__name__}", f"give the folder that holds {CONFIG}")
    folder = Path(os.path.expanduser(place))
    for name in (CONFIG, WEIGHTS):
        if not os.path.exists(folder / name):
            raise Error(f"there is no {folder / name}", "give a folder that PEFT's `save_pretrained` wrote")
    return File(folder / CONFIG), File(folder / WEIGHTS)


def read_adapter(config_file: File, weights: File, signature: Signature) -> Adapter:
    folder, config = weights.path.parent, read_json(config_file.path)
    _check_variant(config, folder)
    ports = ((port.name.removesuffix(PARAMETER), fixed_sizes(port.shape)) for port in signature.params)
    factors: dict[str, np.ndarray] = {name: np.zeros(shape, np.float32) for name, shape in ports}
    modules = [name.removesuffix(DOWN) for name in factors if name.endswith(DOWN)]
    for module, (down, up) in _pairs(read_safetensors(weights)[0], folder).items():
        ours = next((name for name in aliases(module) if name + DOWN in factors), None)
        if ours is None:
            hint = suggest(module, modules, f"only matrices that plain matmuls read have one; {MERGE}")
            raise Error(f"{folder} adapts `{module}`, and the program has no branch for it", hint)
        pieces = [name for name in modules if name.rstrip(PIECE) == ours]
        ends = np.cumsum([factors[piece + UP].shape[1] for piece in pieces]).tolist()
        our_down, rank = factors[ours + DOWN], len(down)
        if (down.shape, up.shape) != ((rank, our_down.shape[1]), (ends[-1], rank)) or not rank:
            message = f"`{module}` in {folder} has the factors {list(up.shape)} and {list(down.shape)}"
            raise Error(f"{message}, but its matrix is {[ends[-1], our_down.shape[1]]}", "use this model's adapter")
        if rank > len(our_down):
            message = f"`{module}` in {folder} has rank {rank}, and the lane was compiled for {len(our_down)}"
            raise Error(message, f"compile with `lora_rank={rank}`")
        for piece, rows in zip(pieces, np.split(up * _scale(config, module, rank, folder), ends[:-1]), strict=True):
            factors[piece + DOWN][:rank], factors[piece + UP][:rank] = down, rows.T
    digest = hashlib.sha256()
    for factor in factors.values():
        digest.update(factor.data)
    return Adapter(folder, signature, tuple(factors.values()), digest.digest())


def _check_variant(config: Mapping[str, Any], folder: Path) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise Error(f"{folder} is a {config['peft_type']} adapter, not a LoRA one", MERGE)
    for key in filter(config.get, filter(VARIANT.fullmatch, config)):
        raise Error(f"{folder} sets `{key}`, which plain LoRA branches cannot follow", MERGE)
    if (start := str(config.get("init_lora_weights")).lower()) not in KEEP_BASE:
        raise Error(f"{folder} has `init_lora_weights={start}`, and so may belong to changed base weights", MERGE)


def _pairs(tensors: Mapping[str, Source], folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    pairs = {}
    for name, tensor in tensors.items():
        if not name.endswith(ENDINGS) or len(tensor.shape) != 2:
            raise Error(f"{folder} holds `{name}`, which is not a LoRA factor of a matrix", MERGE)
        down, up = (name[: -len(ENDINGS[0])] + ending for ending in ENDINGS)
        if down not in tensors or up not in tensors:
            raise Error(f"{folder} holds `{name}` without its other factor", "save the adapter again")
        if name == down:
            pairs[name.removeprefix(PREFIX).removesuffix(ENDINGS[0])] = tensor.values(), tensors[up].values()
    if not pairs:
        raise Error(f"{folder / WEIGHTS} holds no tensors", "save the adapter again")
    return pairs


def _scale(config: Mapping[str, Any], module: str, rank: int, folder: Path) -> float:
    """A key of `alpha_pattern` is a regular expression for the end of a module's path. The first that fits decides."""
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        fitting = (alpha for key, alpha in patterns if _ends_with(module, key))
        alpha = float(next(fitting, config.get("lora_alpha", 8)))
        if not abs(alpha) <= MAX_ALPHA:
            raise ValueError(f"{alpha} is out of range")
    except (AttributeError, OverflowError, TypeError, ValueError, re.error) as fault:
        message = f"`lora_alpha` or `alpha_pattern` in {folder / CONFIG} cannot be read: {fault}"
        raise Error(message, f"correct it there, or {MERGE}") from None
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _ends_with(module: str, pattern: str) -> bool:
    """Python's matcher has no time limit, so a pattern that could make it backtrack for long is not tried."""
    repeats, choices = sum(map(pattern.count, "*+{")), pattern.count("?") + pattern.count("(")
    if repeats > MAX_REPEATS or choices > MAX_CHOICES or re.search(r"\)[*+{]", pattern):
        limits = f"{MAX_REPEATS} of `*+{{`, none after a group, and {MAX_CHOICES} of `(?`"
        raise ValueError(f"`{pattern[:80]}` is too involved; the limits are {limits}")
    return re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module) is not None
