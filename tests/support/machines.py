"""The ways to run CPU kernels: each instruction set, on the host or emulated, and the sanitisers."""

import importlib.util
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from driven import SUPPORT, Driver

from lanec.base.machine import is_intel
from lanec.codegen.cpu import toolchain
from lanec.codegen.cpu.toolchain import Toolchain

SETS = {isa.name: isa for isa in toolchain.INSTRUCTION_SETS}
ON_HOST = [isa.name for isa in toolchain.host_instruction_sets()]
SANITISERS = {"asan": ("address,undefined,float-cast-overflow", "guarded"), "tsan": ("thread", "jostled")}
MACHINES = [name for name in (*SETS, *SANITISERS) if name != "avx512bf16"]  # which has a test of its own
ARM_LIBRARIES = "/usr/aarch64-linux-gnu"  # zig could link musl instead, but takes minutes to build it
SAME_FLOATS = ("avx512", "neon")  # these differ from their faster kin only in dot products of bytes


def zig():
    if not (spec := importlib.util.find_spec("ziglang")):
        pytest.skip("the ziglang package (the `cc` extra) is not installed")
    return (str(Path(spec.origin).with_name("zig")), "cc")


def use_machine(name, patch):
    """Lanes that are compiled from now on run there."""
    patch.delenv("LANEC_ISA", raising=False)
    if name in SETS and name != ON_HOST[0]:  # so that any host tests the sizes for both makers
        patch.setattr(toolchain, "is_intel", lambda: not is_intel())
    if name in ON_HOST:
        patch.setenv("LANEC_ISA", name)
    elif name in SANITISERS:
        sanitised(name).install(patch)
    elif name.startswith("neon"):
        if not (qemu := shutil.which("qemu-aarch64")) or not Path(ARM_LIBRARIES, "lib/libc.so.6").exists():
            pytest.skip("qemu-user or libc6-arm64-cross is not installed")
        core = "neoverse-n1" if name == "neondot" else "cortex-a53"  # the second has no dot product
        Driver(
            Toolchain((*zig(), "-target", "aarch64-linux-gnu.2.28"), SETS[name]),
            (),
            (qemu, "-L", ARM_LIBRARIES, "-cpu", core),
        ).install(patch)
    elif "avx2" not in ON_HOST:
        pytest.skip(f"this CPU can neither run nor emulate {name}")
    elif not Path("/usr/include/simde/x86/avx512.h").exists():
        pytest.skip("libsimde-dev is not installed")
    else:
        flags = (*SETS[name].layer, f"-I{SUPPORT / 'simde'}", "-Og")
        emulated = replace(SETS["avx2"], name=f"emulated-{name}", layer=flags)
        patch.setattr(toolchain, "INSTRUCTION_SETS", (emulated,))


def sanitised(name):
    checks, runtime = SANITISERS[name]
    flags = (f"-fsanitize={checks}", "-fno-sanitize-recover=all", "-Og")
    driver = Driver(Toolchain.for_host(), flags, (), SUPPORT / f"{runtime}_runtime.c", guarded=name == "asan")
    try:
        subprocess.run([driver._build("int main(void) { return 0; }", "")], check=True, capture_output=True)
    except (toolchain.Error, subprocess.CalledProcessError):
        pytest.skip(f"an empty program does not build and run with {flags[0]} here")
    return driver


def machine_fixture(*left_out):
    """A fixture that runs a module's tests on each machine. A set that the host has is never left out.

    Each builds the runtime anew, so all but the host's own set are slow.
    """
    names = [name for name in MACHINES if name in ON_HOST or name not in left_out]
    params = [name if name == ON_HOST[0] else pytest.param(name, marks=pytest.mark.slow) for name in names]

    @pytest.fixture(scope="module", params=params)
    def machine(request):
        with pytest.MonkeyPatch.context() as patch:
            use_machine(request.param, patch)
            yield request.param

    return machine
