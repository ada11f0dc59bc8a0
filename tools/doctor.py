"""What this machine has, and what it lacks."""

from __future__ import annotations

import importlib.util
import platform
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lanec.base import cache
from lanec.base.errors import Error
from lanec.codegen.cpu.toolchain import LINK_FLAGS, Toolchain, host_instruction_sets
from lanec.ir.target import find_target, target_names
from lanec.lanes.backends.base import backend_class
from lanec.lanes.backends.cpu.native import load
from lanec.lanes.loading import automatic_target
from lanec.lanes.model.options import thread_count

from .limits import measure_limits


def examine(target: str = "auto", threads: int | None = None, limits: bool = False) -> dict[str, Any]:
    """`ok` says whether `target` can run here."""
    threads = thread_count(threads)
    chosen = (automatic_target() if target == "auto" else find_target(target)).name
    compiler = _tried(_build_and_load)
    targets = {name: _tried(partial(_describe, name)) for name in target_names()}
    faults = {part["detail"]: part["cure"] for part in (compiler, *targets.values()) if not part["works"]}
    found = [path for name in ("cc", "gcc", "clang") if (path := shutil.which(name))]
    entries = cache.entries()
    result = {
        "ok": targets[chosen]["works"],
        "version": version("lanec"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "compiler": compiler,
        "compilers": found + ["ziglang"] * bool(importlib.util.find_spec("ziglang")),
        "instruction_sets": [isa.name for isa in host_instruction_sets()],
        "threads": threads,
        "targets": targets,
        "cache": {"folder": str(cache.cache_folder()), "entries": len(entries), "bytes": sum(n for _, n in entries)},
        "missing": [{"what": what, "cure": cure} for what, cure in faults.items()],
    }
    return {**result, "limits": measure_limits(threads)} if limits else result


def _tried(probe: Callable[[], str]) -> dict[str, Any]:
    try:
        return {"works": True, "detail": probe()}
    except Error as error:
        return {"works": False, "detail": error.diagnostic.message, "cure": error.diagnostic.hint}
    except Exception as error:  # a target from another package may fail in any way
        return {"works": False, "detail": repr(error), "cure": "reinstall or update the package that provides it"}


def _describe(name: str) -> str:
    return backend_class(find_target(name)).describe()


def _build_and_load() -> str:
    """Builds a new library, since a cached one says nothing of today's compiler, where code must run: in the cache."""
    toolchain = Toolchain.for_host()
    with tempfile.TemporaryDirectory(dir=cache.cache_folder()) as folder:
        toolchain.build(
            "#include <math.h>\nfloat f(float x) { return sqrtf(x); }\n", Path(folder, "trial.so"), LINK_FLAGS
        )
        load(Path(folder, "trial.so"))
    return f"{' '.join(toolchain.compiler)} builds a library that loads"
