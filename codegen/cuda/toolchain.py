"""NVRTC, which turns CUDA C into a cubin with neither a toolkit nor a driver."""

from __future__ import annotations

import importlib
import io
import re
import tempfile
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lanec.base import cache as build_cache
from lanec.base.errors import Error, Notice
from lanec.base.extras import imported, install_hint
from lanec.base.keys import digest

from .. import SHARED_HEADERS, abi, read_files

NATIVE = Path(__file__).parent / "native"
OLDEST = 75
INSTALL = install_hint("cuda")

# NVRTC's own cache would start the driver, and a hit in it would leave ptxas's log empty.
# Contraction is off, as on the CPU: a fused `x * s - max(x * s)` can be far from zero at the largest element.
# Before 13.2, NVRTC takes a generic lambda for a host function unless the device is the default.
OPTIONS = {"std": "c++17", "ptxas_options": "-v", "no_cache": True, "fma": False}
OPTIONS |= {"device_as_default_execution_space": True, "no_source_include": True}  # no header of the current folder


class BadBuild(Error):
    """The kernels do not compile, load or give the right results. No program or checkpoint is to blame."""


class Usage(NamedTuple):
    registers: int  # of one thread
    shared: int  # bytes of static shared memory
    spills: int  # bytes stored and loaded
    stack: int  # bytes of local memory for one thread: spills, and arrays that are indexed at run time


@dataclass(frozen=True)
class Cubin:
    data: bytes  # PTX, if the architecture was a `compute_` one
    path: Path
    kernels: dict[str, Usage]


@cache
def core() -> Any:
    return imported("cuda.core", "cuda", "the `cuda` target")


@cache
def _nvrtc() -> Any:
    """The bindings, for what `cuda.core` cannot ask of NVRTC, or only with a driver."""
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError):
        raise Error("the `cuda` target needs cuda-bindings and NVRTC, which are not both installed", INSTALL) from None
    if major < 13:
        raise Error(f"the `cuda` target needs NVRTC 13, and found {major}.{minor}", INSTALL)
    return nvrtc


def _call(name: str, *arguments: object) -> list[Any]:
    status, *results = getattr(_nvrtc(), name)(*arguments)
    if status:
        raise Error(f"{name} failed with {status.name}", INSTALL)
    return results


def version() -> str:
    return "{}.{}".format(*_call("nvrtcVersion"))


def known_archs() -> list[str]:
    """The oldest first."""
    return [f"sm_{number}" for number in sorted(*_call("nvrtcGetSupportedArchs")) if number >= OLDEST]


def _number(arch: str) -> int:
    if not (match := re.fullmatch(r"(?:sm|compute)_([1-9][0-9]{1,3})", arch)):
        raise _unknown(arch)
    if int(match[1]) < OLDEST:
        raise Error(f"the `cuda` target needs sm_{OLDEST} or later, not {arch}", "use the `cpu` target")
    return int(match[1])


def _unknown(arch: str) -> Error:
    return Error(f"NVRTC {version()} knows no architecture `{arch}`", f"choose from {', '.join(known_archs())}")


def choose_arch(device_arch: str) -> str:
    """What to build for a device: its own architecture, or PTX that its driver can translate."""
    older = [arch for arch in known_archs() if _number(arch) <= _number(device_arch)]
    if older[-1] == device_arch:
        return device_arch
    message = (
        f"this GPU ({device_arch}) is newer than NVRTC {version()}, so its driver will translate PTX for {older[-1]}, "
        "which starts more slowly; run `pip install --upgrade nvidia-cuda-nvrtc cuda-bindings`"
    )
    warnings.warn(message, Notice, stacklevel=2)
    return older[-1].replace("sm_", "compute_")


def native_files() -> dict[str, bytes]:
    """All that a source may include, by name."""
    return read_files(*NATIVE.glob("*.cuh"), *SHARED_HEADERS.glob("*.h")) | {"abi.cuh": abi.cuda_header().encode()}


def build(source: str, arch: str) -> Cubin:
    if f"sm_{_number(arch)}" not in known_archs():
        raise _unknown(arch)
    return _build_once(source, native_files(), arch)


def _build_once(source: str, headers: dict[str, bytes], arch: str) -> Cubin:
    @cache
    def compiled() -> tuple[bytes, str]:
        return _compile(source, headers, arch)

    name = f"lanec-{arch}-{digest(source, headers, OPTIONS, version())}"
    suffix = "ptx" if arch.startswith("compute_") else "cubin"
    path = build_cache.entry(f"{name}.{suffix}", lambda path: path.write_bytes(compiled()[0]))
    log = build_cache.entry(f"{name}.log", lambda path: path.write_bytes(compiled()[1].encode()))
    return Cubin(path.read_bytes(), path, _read_usage(log.read_bytes().decode()))


def _compile(source: str, headers: dict[str, bytes], arch: str) -> tuple[bytes, str]:
    """The code and the log. PTX also goes through ptxas, which checks it and reports its usage."""
    log = io.StringIO()
    with tempfile.TemporaryDirectory() as folder:  # `cuda.core` takes headers only as files
        for name, text in headers.items():
            Path(folder, name).write_bytes(text)
        options = core().ProgramOptions(name="kernels.cu", arch=f"sm_{_number(arch)}", include_path=folder, **OPTIONS)
        try:
            program = core().Program(source, "c++", options)
            code = program.compile("cubin", logs=log).code
        except core().NVRTCError as error:
            errors = str(error).replace(f"{folder}/", "").rstrip("\0")
            errors = errors[max(0, errors.rfind("\n", 0, max(0, errors.find("error")))) :].strip()[:3000]
            hint = "this is a fault in lanec or in its NVRTC; the `cpu` target does without both"
            raise BadBuild(f"NVRTC failed for {arch}:\n{errors}", hint) from None
    if arch.startswith("compute_"):
        code = bytearray(*_call("nvrtcGetPTXSize", program.handle))
        _call("nvrtcGetPTX", program.handle, code)
    return bytes(code), log.getvalue().rstrip("\0")


def _read_usage(log: str) -> dict[str, Usage]:
    def count(unit: str, text: str) -> int:
        return sum(int(number) for number in re.findall(rf"(\d+) {unit}", text))

    # A kernel's section also lists the functions that it calls, and their spills and frames count as its own.
    sections = re.split(r"Compiling entry function '(\w+)'", log)
    return {
        name: Usage(*(count(unit, text) for unit in ("registers", "bytes smem", "bytes spill", "bytes stack frame")))
        for name, text in zip(sections[1::2], sections[2::2], strict=True)
    }
