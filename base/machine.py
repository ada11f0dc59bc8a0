"""The cores and the memory that this process may use."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterable
from functools import cache
from pathlib import Path

MAX_THREADS = 1024


def default_threads(root: Path = Path("/")) -> int:
    """A thread for each physical core that this process may use, within its cgroup's quota."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = (
        _text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed
    )
    return max(1, min(len(set(siblings)), math.floor(min([MAX_THREADS, *_quotas(root)]))))


@cache
def is_intel() -> bool:
    return "GenuineIntel" in _text(Path("/proc/cpuinfo"))


def memory_limit(root: Path = Path("/")) -> int:
    """The bytes of the machine's memory, or its container's cap if that is less."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    caps = (_text(folder / name) for folder in _cgroups(root, "memory") for name in names)
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, caps))])


def default_budget(weight_bytes: int) -> int:
    """The state's budget: three quarters of what the weights leave. Weights that do not fit are read again."""
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    limit = memory_limit() if address_space == resource.RLIM_INFINITY else min(memory_limit(), address_space)
    return max(limit - weight_bytes, limit // 4) * 3 // 4


def _quotas(root: Path) -> Iterable[float]:
    """The cgroups' CPU quotas, in cores."""
    for folder in _cgroups(root, "cpu"):
        words = _text(folder / "cpu.max").split()
        words = words or [_text(folder / "cpu.cfs_quota_us"), _text(folder / "cpu.cfs_period_us")]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            yield int(words[0]) / int(words[1])


def _cgroups(root: Path, controller: str) -> Iterable[Path]:
    """The folders of this process's cgroups and all above them, in both versions of the interface."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
