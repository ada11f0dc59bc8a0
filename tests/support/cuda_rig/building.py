"""Builds the stand-in driver, and CUDA C for the emulator, with the host's C++ compiler."""

import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
from numpy._core._multiarray_umath import __cpu_features__

from lanec.base import cache as build_cache
from lanec.base.keys import digest

HERE = Path(__file__).parent
SANITIZED = os.environ.get("LANEC_TEST_SANITIZED") == "1"
COMMON = ("-std=gnu++17", "-shared", "-fPIC", "-w", "-fno-strict-aliasing")
VECTORS = ("-mavx2", "-mfma", "-mf16c") if all(map(__cpu_features__.get, ("AVX2", "FMA3", "F16C"))) else ()
# -Og builds in half the time of -O0 or -O1, and the rest leave out its slowest passes.
QUICK = ("-Og", "-fdisable-rtl-combine", "-fno-forward-propagate", "-fira-algorithm=priority")
# Without start files, nothing but the `__shared__` variables lies in .bss.
KERNELS = (*VECTORS, *QUICK, "-nostartfiles", "-ffp-contract=off", "-fno-math-errno", "-fno-exceptions")
CHECKS = (
    ("-DRIG_SANITIZED", "-g1", "-fsanitize=address,undefined", "-fno-sanitize=shift-base", "-fno-sanitize-recover=all")
    if SANITIZED
    else ("-fsanitize=alignment", "-fno-sanitize-recover=all", "-fno-asynchronous-unwind-tables")
)
GPU_FIELDS = (  # of the driver's `Gpu`
    *("capability", "multiprocessors", "shared_bytes", "memory", "seed", "driver_version"),
    "allocated",  # bytes of device memory
    "reserved",  # those that its pool has not given back to the system
    "pinned",  # bytes of the host's memory
    "launches",  # of single kernels
    "graphs",  # that were instantiated
    "graph_launches",
    "graph_kernels",  # the kernels in those
    "early_kernels",  # those of them behind a programmatic edge
    "waits",  # of the host, for an event or a stream that was not done
    "device_waits",  # of the host, for the whole device
    "bytes_sent",
    "bytes_received",
)
DRIVER_FILES = ("driver.cpp", "device.h", "streams.h", "memory.h", "launches.h")  # which no kernel includes
KERNEL_HEAD = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\(([^()]*)\)\s*)?(\w+)\(")


@cache
def compiler():
    if not (program := shutil.which("g++")):
        pytest.skip("the CUDA emulator needs g++")
    return program


def run_compiler(*arguments, folder=None):
    plain = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}  # no sanitizer for g++ itself
    done = subprocess.run([compiler(), *map(str, arguments)], cwd=folder, env=plain, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:6000]
    return done.stdout


@cache
def rig_digest(without=()):
    files = [path for path in HERE.iterdir() if path.is_file() and path.name not in ("__init__.py", *without)]
    return digest([(path.name, path.read_bytes()) for path in sorted(files)], run_compiler("--version"))


def driver_library():
    # Its copies stay calls, so that AddressSanitizer sees them.
    flags = (
        *COMMON,
        "-O2",
        f"-DGPU_FIELDS={','.join(GPU_FIELDS)}",
        "-fno-builtin-memcpy",
        "-fno-builtin-memset",
        "-Wl,-soname,libcuda.so.1,-Bsymbolic-functions",
    )
    name = f"lanec-rig-driver-{rig_digest()}.so"
    return build_cache.entry(name, lambda path: run_compiler(*flags, HERE / "driver.cpp", "-o", path, "-ldl"))


def kernel_library(source, headers, capability):
    def make(path):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            files = {**headers, "ptx.cuh": (HERE / "ptx.cuh").read_bytes(), "kernels.cu": source.encode()}
            for file, text in files.items():
                (folder / file).write_bytes(text)
            arch = f"-D__CUDA_ARCH__={capability}0"
            expanded = run_compiler("-E", "-P", "-nostdinc", arch, "-xc++", "kernels.cu", folder=folder)
            rows = [f"RIG_KERNEL({name}, {bounds})" for bounds, name in KERNEL_HEAD.findall(expanded)]
            (folder / "main.cpp").write_text(MAIN.format(rows="\n".join(rows), capability=capability))
            run_compiler(*COMMON, *KERNELS, *CHECKS, arch, f"-I{HERE}", "-c", "main.cpp", folder=folder)
            # Linked apart, so that only a sanitized build gets the sanitizers' libraries.
            run_compiler(
                *COMMON, *KERNELS, *(CHECKS if SANITIZED else ()), "-Wl,-Bsymbolic", "main.o", "-o", path, folder=folder
            )

    key = digest(rig_digest(DRIVER_FILES), source, headers, capability, KERNELS, CHECKS)
    return build_cache.entry(f"lanec-rig-kernels-{key}.so", make)


# The unnamed namespace makes the `__shared__` variables of templates local, so AddressSanitizer guards them too.
MAIN = """#include "builtins.h"
namespace {{
#include "kernels.cu"
constexpr RigKernel rig_kernels[] = {{
{rows}
{{}}}};
}}
extern "C" const RigModule rig_module = {{{capability}, rig_kernels, __bss_start, _end}};
extern "C" const char *rig_kernel_name(int index) {{ return rig_kernels[index].name; }}
"""
