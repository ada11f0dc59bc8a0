"""How many cores this process may use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path

MAX_THREADS = 1024


def default_threads(root: Path = Path("/")) -> int:
    """One for each core that this process may use, within its cgroup's quota. Hyperthreads share their core's units."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = (
        _text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed
    )
    return max(1, min(len(set(siblings)), math.floor(min([MAX_THREADS, *_quotas(root)]))))


def _quotas(root: Path) -> Iterable[float]:
    """In cores, for this process's cgroups and all above them, in both versions of the interface."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents)):
            words = _text(folder / "cpu.max").split()
            words = words or [_text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")]
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                yield int(words[0]) / int(words[1])


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
