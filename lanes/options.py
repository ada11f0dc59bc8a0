"""The options of `lanec.compile`, checked, and their defaults."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from lanec.ir.errors import Error, suggest
from lanec.ir.target import Target

from .machine import MAX_THREADS, default_threads

DEFAULT_CONTEXT = 4096
DEFAULT_CHUNK = 512
DEFAULT_READERS, MAX_READERS = 4, 64
MAX_CONTEXT = 1 << 24
MAX_CHUNK = 1 << 16
MAX_LORA_RANK = 512
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_target_positions", "seq_length", "n_ctx")
RUN_TIME_OPTIONS = ("threads", "chunk", "prefetch", "stream", "device_results", "memory")  # no build reads them


@dataclass(frozen=True)
class Options:
    context: int
    threads: int
    chunk: int
    quant: str | None
    cache: str | None  # none: chosen from the weights
    without: tuple[str, ...]  # passes
    capture: tuple[str, ...]  # patterns of names
    prefetch: int | None = DEFAULT_READERS
    stream: Any = None  # a caller's CUDA stream
    device_results: bool = False
    memory: int | None = None  # bytes, for the state of all sequences
    lora_rank: int | None = None


def whole(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, float) and value.is_integer():  # as some tools write a config's sizes
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise Error(f"`{name}` cannot be {value!r}", f"give a whole number from {least:,} to {most:,}")
    return int(value)


def byte_size(name: str, value: object) -> int:
    """A number of bytes, or a text such as "512MiB" or "2 GB". K, M, G and T alone are powers of 1,024."""
    if isinstance(value, str) and (
        match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([KMGT])(IB|B)?|B?)", value.upper())
    ):
        number, prefix, suffix = match.groups()
        value = int(float(number) * (1000 if suffix == "B" else 1024) ** " KMGT".index(prefix or " "))
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise Error(f"`{name}` cannot be {value!r}", 'give a number of bytes, or a size such as "512MiB" or "2GB"')
    return int(value)


def thread_count(threads: object) -> int:
    return default_threads() if threads is None else whole("threads", threads, 1, MAX_THREADS)


def check_device_options(target: Target, stream: object, device_results: object) -> None:
    if (stream is not None or device_results) and not target.on_device:
        raise Error(f"the `{target.name}` target has no streams or device arrays", 'use `target="cuda"`')


def readers(prefetch: object) -> int | None:
    return None if prefetch is None else whole("prefetch", prefetch, 0, MAX_READERS)


def one_of(name: str, value: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    if not isinstance(value, str) or value.lower() not in choices:
        listed = f"choose from {', '.join(choices)}"
        raise Error(f"`{name}` cannot be {value!r}", f"{suggest(str(value).lower(), choices)} {listed}".strip())
    return value.lower()


def names(name: str, value: object) -> tuple[str, ...]:
    """One string or several."""
    values = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(text, str) for text in values):
        raise Error(f"`{name}` cannot be {value!r}", "give a name, or a list of names")
    return values


def context_for(config: Mapping[str, Any], context: object) -> int:
    """The one asked for, else the config's limit, else the default."""
    if context is not None:
        return whole("context", context, 1, MAX_CONTEXT)
    for part in (config, config.get("text_config")):
        for limit in (part.get(key) for key in CONTEXT_KEYS if isinstance(part, Mapping)):
            if isinstance(limit, int | float) and not isinstance(limit, bool) and limit >= 1:
                return int(min(limit, MAX_CONTEXT))
    return DEFAULT_CONTEXT
