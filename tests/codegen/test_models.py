"""Whole generated plans on every machine, and from every compiler."""

import shlex
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from machines import SAME_FLOATS, SETS, machine_fixture, zig

import lanec
from lanec.codegen.cpu import toolchain
from lanec.codegen.cpu.toolchain import LINK_FLAGS, Toolchain, format_source

pytestmark = pytest.mark.filterwarnings("ignore::lanec.Notice")
machine = machine_fixture(*SAME_FLOATS)

FIXTURES = Path(__file__).parents[1] / "lanes" / "weights" / "fixtures"
TOKENS = np.random.default_rng(0).integers(0, 300, 70)


def logits(model, cuts=(), **options):
    sequence = lanec.compile(weights=FIXTURES / model, cache="f32", context=128, **options).sequence()
    return np.concatenate([sequence.prefill(piece, all_logits=True) for piece in np.split(TOKENS, cuts)])


@cache
def interpreted(model):
    return logits(model, target="numpy")


def assert_right(got, model):
    np.testing.assert_allclose(got, interpreted(model), 0, 2e-5 * np.abs(interpreted(model)).max())


@pytest.mark.parametrize("model", ["granitemoe", "mamba"])
def test_a_tiny_model(machine, model):
    whole = logits(model, target="cpu", threads=2)
    assert_right(whole, model)
    np.testing.assert_array_equal(logits(model, [1, 3, 40], target="cpu", threads=3), whole)


def installed(name):
    return zig() if name == "zig" else (shutil.which(name) or pytest.skip(f"{name} is not installed"),)


@pytest.mark.parametrize("compiler", ["gcc", "clang", "zig"])
def test_each_compiler_builds_a_lane(compiler, monkeypatch, tmp_path):
    if compiler == "zig":  # found as a user without any other compiler would find it
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setenv("CC", shlex.join(installed(compiler)))
    assert toolchain.find_compiler() == installed(compiler)
    assert_right(logits("granitemoe", target="cpu"), "granitemoe")


@pytest.mark.parametrize(
    ("compiler", "target", "isa", "instruction"),
    [
        ("gcc", None, "avx512", "vpmaddubsw"),
        ("gcc", None, "avx512vnni", "vpdpbusd"),
        ("clang", None, "avx512vnni", "vpdpbusd"),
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
        logits("llama", target="cpu")
