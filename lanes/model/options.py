"""The options of `lanec.compile`, checked, and their defaults."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lanec.base.checks import whole
from lanec.base.errors import Error
from lanec.base.machine import MAX_THREADS, default_threads
from lanec.codegen.abi import MAX_READERS
from lanec.ir.target import Target
from lanec.weights.text_files import bundled, read_text

DEFAULT_CONTEXT = 4096
DEFAULT_CHUNK = 512
DEFAULT_EDIT_POSITIONS = 256
MAX_CONTEXT = 1 << 24
MAX_CHUNK = 1 << 16
MAX_LORA_RANK = 512
MAX_DEVICE = 1023
CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_target_positions",
    "seq_length",
    "n_ctx",
    "model_max_length",
)
# No build reads these.
RUN_TIME_OPTIONS = ("threads", "chunk", "prefetch", "device", "stream", "device_results", "memory", "chat_template")
Prefetch = int | Literal["auto"] | None  # threads that read routed experts


@dataclass(frozen=True)
class Options:
    context: int
    threads: int
    chunk: int
    quant: str | None
    cache: str | None  # none: chosen from the weights
    without: tuple[str, ...]  # passes
    capture: tuple[str, ...]  # patterns of names
    prefetch: Prefetch = "auto"
    stream: Any = None  # a caller's CUDA stream
    device_results: bool = False
    memory: int | None = None  # bytes, for the state of all sequences
    lora_rank: int | None = None
    edit: tuple[str, ...] = ()  # patterns of names
    edit_positions: int = DEFAULT_EDIT_POSITIONS
    precision: str = "auto"
    device: int | None = None  # the index of a GPU
    chat_template: str | None = None  # its text, in place of the checkpoint's


def thread_count(threads: object) -> int:
    return default_threads() if threads is None else whole("threads", threads, 1, MAX_THREADS)


def template_text(template: object) -> str | None:
    """A chat template, from its file or from the text itself."""
    if template is None or (isinstance(template, str) and ("{{" in template or "{%" in template)):
        return template
    if not isinstance(template, str | os.PathLike) or not (path := Path(template).expanduser()).is_file():
        raise Error(f"there is no chat template {str(template)!r:.200}", "give a .jinja file, or a template's text")
    if "{{" not in (text := read_text(path)) or path.suffix == ".json":
        raise Error(f"{path} is not a chat template", "give a file that holds only the template, in Jinja")
    return text


def check_device_options(target: Target, stream: object, device_results: object) -> None:
    if (stream is not None or device_results) and not target.on_device:
        raise Error(f"the `{target.name}` target has no streams or device arrays", 'use `target="cuda"`')


def device_index(target: Target, device: object) -> int | None:
    if device is not None and not target.on_device:
        hint = 'leave it out, or use `target="cuda"`'
        raise Error(f"`device` chooses a CUDA device, and the `{target.name}` target has none", hint)
    return None if device is None else whole("device", device, 0, MAX_DEVICE)


def prefetch_threads(prefetch: object) -> Prefetch:
    if isinstance(prefetch, str) and prefetch == "auto":
        return "auto"
    return None if prefetch is None else whole("prefetch", prefetch, 0, MAX_READERS)


def context_for(config: Mapping[str, Any], context: object) -> int:
    """The one asked for, else the config's limit, else that of its model type, else the default."""
    if context is not None:
        return whole("context", context, 1, MAX_CONTEXT)
    for part in (config, config.get("text_config")):
        for limit in (part.get(key) for key in CONTEXT_KEYS if isinstance(part, Mapping)):
            if isinstance(limit, int | float) and not isinstance(limit, bool) and limit >= 1:
                return int(min(limit, MAX_CONTEXT))
    facts = bundled("checkpoints.json")["model_types"].get(str(config.get("model_type")), {})
    return int(facts.get("context", DEFAULT_CONTEXT))
