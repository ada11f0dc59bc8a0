"""Compilers, and the choice of instruction set. zig's compiler is clang."""

import shlex
import shutil

import pytest
from goldens import check_golden, golden_lane
from machines import SETS, zig

import lanec
from lanec.codegen.cpu import toolchain
from lanec.codegen.cpu.toolchain import LINK_FLAGS, Toolchain, format_source


def installed(name):
    return zig() if name == "zig" else (shutil.which(name) or pytest.skip(f"{name} is not installed"),)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "zig"])
def test_each_compiler_builds_a_lane(compiler, monkeypatch, tmp_path):
    command = installed(compiler)
    if compiler == "zig":  # found as a user without any other compiler would find it
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setenv("CC", shlex.join(command))
    assert toolchain.find_compiler() == command
    check_golden("granitemoe", "cpu", same_bits=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "target", "isa", "instruction"),
    [
        ("gcc", None, "avx512", "vpmaddubsw"),
        ("gcc", None, "avx512vnni", "vpdpbusd"),
        ("zig", "x86_64-linux-gnu", "avx512vnni", "vpdpbusd"),
        ("zig", "aarch64-macos", "neondot", "sdot"),
    ],
)
def test_code_for_other_cpus_compiles(compiler, target, isa, instruction, tmp_path):
    if not target and not toolchain.cpu_features().get("SSE2"):
        pytest.skip("the host's compilers are not for x86")
    tools = Toolchain((*installed(compiler), *(("-target", target) if target else ())), SETS[isa])
    tools.build(format_source("q8_0"), tmp_path / "q8_0.s", ["-S"])
    assert instruction in (tmp_path / "q8_0.s").read_text()
    flags = LINK_FLAGS if target == "aarch64-macos" else ["-c"]
    tools.build('#include "runtime.c"', tmp_path / "runtime.so", flags)


def test_zig_does_not_add_the_hosts_instructions(tmp_path):
    source = "#if defined(__AVX__) || defined(__ARM_FEATURE_DOTPROD) && !defined(__APPLE__)\n#error\n#endif\nint x;"
    Toolchain(zig(), SETS["plain"]).build(source, tmp_path / "x.o", ["-c"])


AVX2 = "AVX2 FMA3 F16C"
AVX512 = f"{AVX2} AVX512F AVX512CD AVX512BW AVX512VL AVX512DQ"


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (f"{AVX512} AVX512VNNI", "avx512vnni"),
        (AVX512, "avx512"),
        (f"{AVX2} AVX512F AVX512CD", "avx2"),
        ("AVX F16C", "plain"),
        ("ASIMD ASIMDDP", "neondot"),
        ("ASIMD", "neon"),
    ],
)
def test_the_fastest_set_is_chosen(features, expected, monkeypatch):
    monkeypatch.delenv("LANEC_ISA", raising=False)
    monkeypatch.setattr(toolchain, "cpu_features", lambda: dict.fromkeys(features.split(), True))
    assert toolchain.choose_instruction_set().name == expected


def test_numpy_knows_every_feature_that_is_needed():
    assert {name for isa in SETS.values() for name in isa.needs} <= set(toolchain.cpu_features())


def test_a_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("LANEC_ISA", "neon" if toolchain.cpu_features()["SSE2"] else "avx2")
    with pytest.raises(lanec.Error, match="this CPU cannot run"):
        golden_lane("llama", "cpu")
