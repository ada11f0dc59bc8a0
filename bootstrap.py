"""Sets up this checkout on a machine that has only Python: uv, the locked environment, and a C compiler.

This file needs only the standard library of Python 3.6 or later, which is why some annotations are quoted.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent
OWN_UV = ROOT / ".tools" / "uv"
OLDEST_UV = (0, 8)
PIP_ZIPAPP = "https://bootstrap.pypa.io/pip/pip.pyz"
# A compiler without the C library's headers, or without a linker, is of no use.
C_PROBE = "#include <math.h>\n#include <pthread.h>\n#include <stdlib.h>\nfloat f(float x) { return sqrtf(x); }\n"


def succeeds(command: "list[str]", quiet: bool = True) -> bool:
    sink = subprocess.DEVNULL if quiet else None
    try:
        return subprocess.call(command, stdout=sink, stderr=sink, cwd=ROOT) == 0
    except OSError:
        return False


def is_usable_uv(path: str) -> bool:
    try:
        printed = subprocess.check_output([path, "--version"], stderr=subprocess.DEVNULL).decode()
    except (OSError, subprocess.CalledProcessError):
        return False
    return tuple(int(part) for part in re.findall(r"\d+", printed)[:2]) >= OLDEST_UV


def pips(scratch: Path) -> "Iterator[list[str]]":
    """Ways to run pip, cheapest first. Debian's Python comes with neither pip nor ensurepip."""
    if succeeds([sys.executable, "-m", "pip", "--version"]):
        yield [sys.executable, "-m", "pip"]
    if succeeds([sys.executable, "-m", "venv", str(scratch / "venv")]):
        pip = [str(scratch / "venv" / "bin" / "python"), "-m", "pip"]
        # An old pip does not know the tags of uv's wheels. pip 21 does, and still runs on Python 3.6.
        if sys.version_info < (3, 9):
            succeeds([*pip, "install", "pip>=21,<22"])
        yield pip
    try:
        with urllib.request.urlopen(PIP_ZIPAPP, timeout=60) as response:
            (scratch / "pip.pyz").write_bytes(response.read())
    except OSError as fault:
        print(f"cannot download {PIP_ZIPAPP}: {fault}", file=sys.stderr)
    else:
        yield [sys.executable, str(scratch / "pip.pyz")]


def download_uv() -> None:
    """uv is one program, which needs no Python. `--target` leaves the system's packages alone, as PEP 668 asks."""
    print(f"Getting uv into {OWN_UV.parent}", flush=True)
    OWN_UV.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=OWN_UV.parent) as folder:
        target = Path(folder) / "packages"
        wanted = f"uv>={OLDEST_UV[0]}.{OLDEST_UV[1]}"
        install = ["install", "-q", "--only-binary=:all:", "--ignore-requires-python", "--target", str(target), wanted]
        for pip in pips(Path(folder)):
            if succeeds([*pip, *install], quiet=False) and is_usable_uv(str(target / "bin" / "uv")):
                (target / "bin" / "uv").replace(OWN_UV)
                return
    sys.exit("error: could not get uv. Install it (https://docs.astral.sh/uv/), then run this again.")


def copy_onto_path() -> bool:
    """Copies our uv to a folder on PATH, unless that would replace or hide another."""
    if shutil.which("uv"):
        return False
    usual = [Path.home() / ".local" / "bin", Path("/usr/local/bin")]
    folders = [Path(entry) for entry in os.get_exec_path() if os.path.isabs(entry)]
    for folder in sorted(folders, key=lambda folder: folder not in usual):
        if folder.name == "shims":  # pyenv and asdf delete what they did not put there
            continue
        try:
            if folder == usual[0]:
                folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(OWN_UV, folder / "uv")
        except OSError:
            continue
        print(f"Copied uv to {folder}", flush=True)
        return True
    return False


def find_uv() -> str:
    """The command that runs uv from this shell."""
    if is_usable_uv("uv"):
        return "uv"
    if not is_usable_uv(str(OWN_UV)):
        download_uv()
    return "uv" if copy_onto_path() else str(OWN_UV)


def has_c_compiler() -> bool:
    compilers = [shlex.split(os.environ.get("CC", "")) or ["cc"], ["gcc"], ["clang"]]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "probe.c"
        source.write_text(C_PROBE)
        arguments = ["-shared", "-fPIC", str(source), "-o", str(source.with_suffix(".so")), "-lm"]
        return any(succeeds([*compiler, *arguments]) for compiler in compilers)


def main() -> None:
    parser = argparse.ArgumentParser(description="Sets up uv, the locked environment and a C compiler.")
    parser.add_argument("--cc", action="store_true", help="install the zig C compiler even if there is another")
    wants_cc = parser.parse_args().cc
    uv = find_uv()
    if not wants_cc and not has_c_compiler():
        print("Found no working C compiler: installing ziglang into the environment", flush=True)
        wants_cc = True
    # `uv run` adds what is missing and removes nothing, so the extra stays.
    if not succeeds([uv, "sync", "--frozen", "--inexact", *(["--extra", "cc"] if wants_cc else [])], quiet=False):
        sys.exit("error: uv could not install the environment; its message is above.")
    command = shlex.quote(uv)
    if uv != "uv":
        print(f"\nThis uv is not on your PATH. Where the docs say `uv`, type {command}")
    print(f"\nReady. Try:\n  {command} run lanec --help\n  {command} run pytest")


if __name__ == "__main__":
    main()
