"""Expert streaming on Granite: prefetching against none, with the weights evicted from memory and resident.

Under a memory cap that the weights do not fit, such as `systemd-run --user --scope -p MemoryMax=1G`, it names the cap.
"""

import ctypes
import mmap
import os
import resource
import sys
import time
from statistics import median
from typing import Any

import numpy as np

import lanec
from lanec.base.cache import cache_folder
from lanec.base.machine import memory_limit
from lanec.lanes.backends.cpu.streaming import DEFAULT_READERS, automatic_readers

from . import peer
from .common import Record, options, ratios, save_result
from .tables import Results, method, spread, table

TOKENS = {"one token": 1, "16 tokens": 16, "a prompt of 64": 64}  # the last is one pass


def evict(lane: lanec.Lane) -> bool:
    """Drops a CPU lane's weights from memory. Tells whether the system did."""
    backend: Any = lane.backend
    backend.weights.base.obj.madvise(mmap.MADV_DONTNEED)
    with (cache_folder() / backend.build.weights).open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    pages = np.zeros(-(-len(backend.weights) // mmap.PAGESIZE), np.uint8)
    start, size = ctypes.c_void_p(backend.weights.ctypes.data), ctypes.c_size_t(len(backend.weights))
    return not ctypes.CDLL(None).mincore(start, size, ctypes.c_void_p(pages.ctypes.data)) and (pages & 1).mean() < 0.01


def trial(lane: lanec.Lane, phase: str, cold: bool) -> tuple[float, int, bytes]:
    """Tokens a second, major faults, and the last logits."""
    tokens = np.random.default_rng(0).integers(0, 40_000, TOKENS[phase])
    if cold and not evict(lane):
        sys.exit("error: the build cache's file system keeps its pages in memory; point LANEC_CACHE at a disk")
    sequence, faults, began = lane.sequence(), resource.getrusage(resource.RUSAGE_SELF).ru_majflt, time.perf_counter()
    logits = sequence.prefill(tokens) if "prompt" in phase else [sequence.decode(token) for token in tokens][-1]
    seconds = time.perf_counter() - began
    return len(tokens) / seconds, resource.getrusage(resource.RUSAGE_SELF).ru_majflt - faults, logits.tobytes()


def compare(lane: lanec.Lane, phase: str, cold: bool, trials: int) -> Record:
    runs: dict[int | None, list[tuple[float, int, bytes]]] = {DEFAULT_READERS: [], None: []}
    trial(lane, phase, cold)
    for _ in range(trials):
        for threads, results in runs.items():
            lane.prefetch(threads)
            results.append(trial(lane, phase, cold))
    (speeds, faults, logits), (plain_speeds, plain_faults, plain_logits) = (zip(*x, strict=True) for x in runs.values())
    if len({*logits, *plain_logits}) > 1:
        sys.exit("error: prefetching changed the logits")
    record = {"with": median(speeds), "without": median(plain_speeds), **ratios(list(speeds), list(plain_speeds))}
    return {**record, "faults_with": median(faults), "faults_without": median(plain_faults), "trials": trials}


def streaming_table(results: Results) -> str:
    records = results.get("streaming", {})
    rows = [
        [
            name,
            "{with:.1f} / {without:.1f}".format(**r),
            spread(r),
            "{faults_with:,.0f} / {faults_without:,.0f}".format(**r),
        ]
        for name, r in records.items()
    ]
    header = ["Weights", "Tokens a second, with / without", "Ratio (range)", "Major faults, with / without"]
    return table(header, rows, method(list(records.values())))


def main() -> None:
    arguments = options(__doc__, trials=5).parse_args()
    lane = lanec.compile(weights=peer.model_file("granite-q8_0"), target="cpu", threads=arguments.threads)
    cases = [(phase, True) for phase in TOKENS] + [(phase, False) for phase in list(TOKENS)[1:]]
    capped = automatic_readers(lane.backend.weight_bytes) is not None
    for phase, cold in cases:
        name = f"{phase}, {'evicted' if cold else 'resident'}" + f", in {memory_limit() / 1e9:.1f} GB" * capped
        record = compare(lane, phase, cold, arguments.trials * (1 if cold else 4))
        summary = "{ratio:.2f}x, {with:.1f} against {without:.1f}; {faults_with} faults against {faults_without}"
        print(f"{name}: {summary.format(**record)}", flush=True)
        save_result("streaming", name, record, arguments.threads)


if __name__ == "__main__":
    main()
