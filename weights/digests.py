"""The digests of a checkpoint's tensors, by which the build cache and saved sequences know weights."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from lanec.base.cache import remembered
from lanec.base.keys import digest, own_digest
from lanec.base.machine import default_threads
from lanec.base.progress import progress

from .checkpoint import Checkpoint
from .source import Source, Unconvertible

MOST_THREADS = 8

_known: WeakKeyDictionary[Checkpoint, dict[str, str]] = WeakKeyDictionary()


def checkpoint_digests(checkpoint: Checkpoint) -> dict[str, str]:
    """Every byte is read, once for each version of the files. The answer outlasts them, and needs no build cache."""
    if checkpoint not in _known:
        compute = partial(tensor_digests, checkpoint.tensors)
        _known[checkpoint] = remembered(digests_entry(checkpoint), compute) if checkpoint.identity else compute()
    return _known[checkpoint]


def digests_entry(checkpoint: Checkpoint) -> str:
    return f"lanec-digests-{digest(own_digest(), checkpoint.identity)}"


def tensor_digests(tensors: Mapping[str, Source]) -> dict[str, str]:
    from concurrent.futures import ThreadPoolExecutor

    with progress("Identifying the weights"), ThreadPoolExecutor(min(MOST_THREADS, default_threads())) as pool:
        return dict(zip(tensors, pool.map(_digest, tensors.values()), strict=True))


def _digest(source: Source) -> str:
    contents = hashlib.sha256()
    for rows in source.chunks():
        for form in (source, source.widened()) if source.format == "i32" else (source,):
            with suppress(Unconvertible):  # values that no program can read may still be left unread
                contents.update(np.ascontiguousarray(form.blocks(*rows)).reshape(-1).data)
                break
    return contents.hexdigest()[:16]
