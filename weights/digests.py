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
from .source import NATIVE, Source, Unconvertible
from .views import Widened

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


def widened_digests(tensors: Mapping[str, Source]) -> dict[str, str]:
    """Those of the small GGUF types as q8_0, which is how a saved sequence may know them."""
    return tensor_digests({name: Widened(x, "") for name, x in tensors.items() if NATIVE[x.format].octets})


def _digest(source: Source) -> str:
    """16 digits, and 16 more for integers past 32 bits. A saved sequence may hold only the first."""
    hashes = {"own": hashlib.sha256()}
    forms = {"own": source, "wide": source.widened()} if source.format == "i32" else {"own": source}
    for rows in source.chunks():
        for name, form in forms.items():
            with suppress(Unconvertible):  # values that no program can read may still be left unread
                data = np.ascontiguousarray(form.blocks(*rows)).reshape(-1).data
                hashes.setdefault(name, hashlib.sha256()).update(data)
                break
    return "".join(contents.hexdigest()[:16] for contents in hashes.values())
