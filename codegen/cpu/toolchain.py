"""The host's C compiler and instruction set, and the shared libraries built with them."""

from __future__ import annotations

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lanec.base import cache as build_cache
from lanec.base.errors import Error, suggest
from lanec.base.keys import digest, version_of
from lanec.base.machine import is_intel
from lanec.ir.formats import FORMATS

from .. import SHARED_HEADERS, abi, octets, read_files
from .panels import TWELVE_BITS, block_bytes

NATIVE = Path(__file__).parent / "native"

# Contraction is off so that the compiler's choices cannot change a result's bits.
# With null checks deleted, GCC 12 can give a loop's addresses a null base, and then drop calls to its function.
FLAGS = (
    *("-O2", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd", "-w"),
    "-fno-delete-null-pointer-checks",
)
LINK_FLAGS = ("-shared", "-fPIC", "-pthread")


@dataclass(frozen=True)
class InstructionSet:
    name: str
    needs: tuple[str, ...]  # features, as NumPy names them
    layer: tuple[str, ...]  # flags that choose the vector layer
    machine: tuple[str, ...]  # flags that enable its instructions in gcc and clang
    zig_cpu: str  # the same for zig, which would otherwise use all that the host has


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")
_AVX512_NEEDS = ("AVX512F", "AVX512CD", "AVX512BW", "AVX512VL", "AVX512DQ")

INSTRUCTION_SETS = (  # the fastest first
    InstructionSet(
        "avx512vnni",
        (*_AVX512_NEEDS, "AVX512VNNI"),
        ("-DLC_AVX512", "-DLC_VNNI"),
        (*_AVX512, "-mavx512vnni"),
        "x86_64_v4+avx512vnni",
    ),
    InstructionSet(  # it rounds the inputs of bf16 matmuls, so it stands second and runs only if it is asked for
        "avx512bf16",
        (*_AVX512_NEEDS, "AVX512VNNI", "AVX512BF16"),
        ("-DLC_AVX512", "-DLC_VNNI", "-DLC_BF16"),
        (*_AVX512, "-mavx512vnni", "-mavx512bf16"),
        "x86_64_v4+avx512vnni+avx512bf16",
    ),
    InstructionSet("avx512", _AVX512_NEEDS, ("-DLC_AVX512",), _AVX512, "x86_64_v4"),
    InstructionSet("avx2", ("AVX2", "FMA3", "F16C"), ("-DLC_AVX2",), _AVX2, "baseline+avx2+fma+f16c"),
    InstructionSet(
        "neondot", ("ASIMDDP",), ("-DLC_NEON", "-DLC_DOTPROD"), ("-march=armv8.2-a+dotprod",), "baseline+dotprod"
    ),
    InstructionSet("neon", ("ASIMD",), ("-DLC_NEON",), (), "baseline"),
    InstructionSet("plain", (), (), (), "baseline"),
)


def cpu_features() -> Mapping[str, bool]:
    """What both the CPU and the system support. NumPy 2 keeps this table in a module that has no types."""
    features: dict[str, bool] = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    return features if sys.maxsize > 2**32 else {}  # the vector layers need 64-bit mode


def host_instruction_sets() -> list[InstructionSet]:
    features = cpu_features()
    return [isa for isa in INSTRUCTION_SETS if all(features.get(name) for name in isa.needs)]


def choose_instruction_set() -> InstructionSet:
    """The host's fastest, or the one that `LANEC_ISA` names."""
    usable = {isa.name: isa for isa in host_instruction_sets()}
    name = os.environ.get("LANEC_ISA") or next(iter(usable))
    if name not in usable:
        hint = suggest(name, usable, f"it can run {', '.join(usable)}")
        raise Error(f"LANEC_ISA is `{name}`, which this CPU cannot run", hint)
    return usable[name]


def find_compiler() -> tuple[str, ...]:
    """The command of `CC`, else of the first usual compiler on the path, else of the ziglang package."""
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise Error(f"CC is not a command: {error}", "correct CC, or unset it") from None
    if chosen:
        if not (program := shutil.which(chosen[0])):
            raise Error(f"CC names the C compiler `{chosen[0]}`, which is not installed", "correct CC, or unset it")
        return (program, *chosen[1:])
    for name in ("cc", "gcc", "clang"):
        if program := shutil.which(name):
            return (program,)
    if (spec := importlib.util.find_spec("ziglang")) and spec.origin:
        return (str(Path(spec.origin).with_name("zig")), "cc")
    raise Error(
        "the `cpu` target needs a C compiler, and none is installed",
        "install gcc or clang, or run `pip install ziglang` (the `cc` extra); the `numpy` target needs none",
    )


def format_source(name: str) -> str:
    format = FORMATS["bf16" if name == TWELVE_BITS.name else name]
    macros = {"FORMAT": format.name, "BLOCK_WEIGHTS": format.block, "ROW_BLOCK_BYTES": block_bytes(format)}
    if name == TWELVE_BITS.name:
        macros |= {"TWELVE_BITS": 1, "BLOCK_WEIGHTS": TWELVE_BITS.block, "ROW_BLOCK_BYTES": TWELVE_BITS.size}
    files = ["quantised_panels.c" if format.rounds_inputs else "float_panels.c"]
    if format.octets:
        levels, grid = (", ".join(map(str, table)) for table in octets.tables(format))
        macros |= {"FORMAT": "octets", **octets.traits(format), "LEVELS": levels, "GRID": grid}
        files.insert(0, "octets.h")
    if format.grouped:
        macros |= {"FORMAT": "grouped", f"CODES_{format.grouped.codes}": 1, f"SCALE_{format.grouped.scales}": 1}
        files.insert(0, "grouped.h")
    lines = [*(f"#define {macro} {value}" for macro, value in macros.items()), *(f'#include "{x}"' for x in files)]
    return "\n".join([*lines, ""])


def native_files() -> dict[str, bytes]:
    """All that a source may include, by name."""
    return read_files(*NATIVE.glob("*.[ch]"), *SHARED_HEADERS.glob("*.h")) | {"abi.h": abi.c_header().encode()}


@cache
def _native_digest() -> str:
    return digest(native_files(), read_files(Path(__file__)))


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    isa: InstructionSet
    tuning: tuple[str, ...] = ()  # flags that choose the layer's sizes, which change no result

    @staticmethod
    def for_host() -> Toolchain:
        return Toolchain(find_compiler(), choose_instruction_set(), ("-DLC_INTEL",) * is_intel())

    @property
    def identity(self) -> str:
        """Changes whenever a build could."""
        programs = [version_of(os.stat(path)) for word in self.compiler if (path := shutil.which(word))]
        return digest(self, programs, FLAGS, sys.platform, platform.machine(), _native_digest())

    def runtime(self, stages_only: bool = False) -> Path:
        return self._library("runtime", "#define LC_STAGES_ONLY\n" * stages_only + '#include "runtime.c"\n')

    def counting_runtime(self) -> Path:
        return self._library("counting", '#include "counting.c"\n')

    def format(self, name: str) -> Path:
        return self._library(name, format_source(name))

    def twelve_packer(self) -> Path:
        return self._library("packer", '#include "twelve_packer.c"\n')

    def kernels(self, source: str) -> Path:
        return self._library("kernels", source)

    def _library(self, label: str, source: str) -> Path:
        name = f"lanec-{label}-{digest(self.identity, source)}.so"
        return build_cache.entry(name, lambda path: self.build(source, path, LINK_FLAGS))

    def _machine_flags(self) -> tuple[str, ...]:
        if any(Path(word).name in ("zig", "ziglang", "python-zig") for word in self.compiler):
            return (f"-mcpu={self.isa.zig_cpu}", "-fno-sanitize=undefined", "-g0")
        return self.isa.machine

    def build(self, source: str, output: Path, flags: Sequence[str]) -> None:
        machine = (*self.isa.layer, *self.tuning, *self._machine_flags())
        options = (*FLAGS, *machine, *flags, f"-I{NATIVE}", f"-I{SHARED_HEADERS}")
        command = [*self.compiler, *options, "-x", "c", "-", "-o", str(output), "-lm"]
        # zig keeps a cache of its own, by default in a home folder that may be read-only.
        zig_cache = str(build_cache.cache_folder() / "zig")
        environment = {"ZIG_GLOBAL_CACHE_DIR": zig_cache, "ZIG_LOCAL_CACHE_DIR": zig_cache, **os.environ}
        hint = "check that it can build C programs (`lanec doctor`), or point CC at another compiler"
        try:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "abi.h").write_text(abi.c_header())
                command.append(f"-I{folder}")
                done = subprocess.run(command, input=source.encode(), capture_output=True, env=environment, check=False)
        except OSError as error:
            raise Error(f"cannot run the C compiler `{self.compiler[0]}`: {error.strerror}", hint) from None
        if done.returncode or not output.exists():
            log = done.stderr.decode(errors="replace").strip()[:2000]
            raise Error(f"the C compiler `{self.compiler[0]}` failed:\n{log}".strip(), hint)
