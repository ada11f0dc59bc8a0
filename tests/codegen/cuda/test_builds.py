"""The real compiler builds the programs for each architecture, and says what the kernels use."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cuda_rig import EVERYTHING, needs_nvrtc
from encoder_goldens import FOLDER as ENCODERS
from goldens import FOLDER, GOLDENS, golden_config

import lanec
from bench.gpu_shapes import SHAPES
from lanec.cli import main
from lanec.codegen.cuda import toolchain
from lanec.codegen.cuda.kernels import SHARED_KB
from lanec.lanes.backends.cuda.builder import CudaBuilder
from lanec.lanes.loading import load_model
from lanec.tools.explain import compile_model, explain

pytestmark = needs_nvrtc

ARCHS = ("sm_75", "sm_80", "sm_90", "sm_120")
ROOT = Path(__file__).parents[3]
EXAMPLE_CONFIG = {**golden_config("llama"), "block": 100, "taps": 301}
PROGRAMS = {
    **{golden_config(case)["model_type"]: {"weights": FOLDER / case} for case in reversed(GOLDENS)},
    **{name: {"program": name, "weights": FOLDER / "llama"} for name in ("decode", "prefill")},
    **{name: {"weights": ENCODERS / name} for name in ("bert", "t5")},
    **{name: {"program": name, "weights": ENCODERS / name} for name in ("qwen3_5_vision", "qwen3_5_moe_vision")},
    "whisper": {"weights": ROOT / "tests/lanes/speech/golden"},
    **{
        path.stem: {"program": path, "weights": "random", "config": EXAMPLE_CONFIG}
        for path in sorted((ROOT / "examples").glob("*.step"))
    },
}
LLAMAS = [("1b", "bf16", "sm_90")]
MATRIX = [("granitemoe", "sm_75"), ("mamba2", "sm_120")]
if EVERYTHING:
    LLAMAS += [("8b", "q4_k", "sm_75")]
    LLAMAS += [("8b", "bf16", "sm_90"), ("1b", "q8_0", "sm_80"), ("1b", "q6_k", "sm_120"), ("1b", "q4_0", "sm_90")]
    MATRIX = [(name, arch) for name in PROGRAMS for arch in ARCHS]


def built(arch, **options):
    code = explain(load_model(target="cuda", **options), arch=arch)["code"]
    assert [x for x in code["kernels"] if x["spills"] or not x["registers"]] == []
    assert max(x["shared"] for x in code["kernels"]) <= SHARED_KB.get(int(arch[3:]), 99) << 10
    return code


@pytest.mark.parametrize(("name", "arch"), MATRIX)
def test_a_bundled_program_builds_without_spills(name, arch):
    built(arch, **PROGRAMS[name])


@pytest.mark.parametrize(("shape", "format", "arch"), LLAMAS)
def test_a_full_size_llama_has_no_spills_and_five_launches_a_layer(shape, format, arch):
    code = built(arch, weights="random", config=SHAPES[shape], quant=format)
    assert code["launches"]["decode"] <= 5 * SHAPES[shape]["num_hidden_layers"] + 5
    assert any(x["name"].endswith("attention_tiled") for x in code["kernels"]) or arch == "sm_75"


def test_explain_needs_no_gpu(tmp_path, capsys):
    program = tmp_path / "small.step"
    program.write_text("tensor w[64, 64]\nstep run(x[64]: f32) { return tanh(w @ x) }\n")
    command = [sys.executable, "-m", "lanec", "explain", program, "--weights", "random", "--target", "cuda"]
    command += ["--arch", "sm_90", "--emit", tmp_path / "out"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(
        word in text for word in ("registers", "shared", "spills", "stack", "streamed_matmul1", "1 launch", "sm_90")
    )
    assert main([*map(str, command[3:]), "--json"]) == 0
    code = json.loads(capsys.readouterr().out)["code"]
    assert (code["arch"], code["launches"]) == ("sm_90", {"run": 1})
    assert (tmp_path / "out" / "kernels.cubin").read_bytes().startswith(b"\x7fELF")


def ptx_of(folder, text):
    (folder / "p.step").write_text(text)
    model = load_model(folder / "p.step", weights="random", target="cuda")
    CudaBuilder("compute_90").emit(compile_model(model, model.job()), ["f16"], folder)
    kernels = re.findall(r"\.entry (kernel\w+)(.*?)^}", (folder / "kernels.ptx").read_text(), re.S | re.M)
    assert kernels
    return dict(kernels)


def test_a_product_and_a_sum_are_rounded_apart_as_on_the_emulator(tmp_path):
    (ptx,) = ptx_of(tmp_path, "step run(x[64]: f32, s: f32) { return x * s - max(x * s) }").values()
    assert "mul.rn.f32" in ptx and "sub.rn.f32" in ptx and "fma" not in ptx


def test_a_kernel_that_starts_early_reads_two_numbers_before_it_waits(tmp_path):
    """The emulator overlaps no kernels, so it cannot show this."""
    for name, ptx in ptx_of(tmp_path, "tensor w[64, 64]\nstep run(x[64]: f32) { return tanh(w @ x) }").items():
        early, _ = ptx.split("griddepcontrol.wait")
        accesses = re.findall(r"\b(?:ld|st|atom|red|cp)\.(?!param|shared|local|async\.bulk\.prefetch)\S+", early)
        assert accesses == ["ld.global.cg.s32"] * 2 and "launch_dependents" not in early, name


def test_static_shared_memory_does_not_grow_with_the_folds(tmp_path):
    (ptx,) = ptx_of(tmp_path, "step run(x[2048]: f32) {\n" + "x = x - max(x)\n" * 4 + "return x }").values()
    assert ptx.count("shfl.sync") == 4 * 5
    assert len(re.findall(r"^\s*\.shared ", ptx, re.M)) == 2  # the rows' count, and one place for all reductions


def test_spills_are_seen():
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) crowded(float *x) {
        float kept[64];
        _Pragma("unroll") for (int i = 0; i < 64; i++) kept[i] = ((volatile float *)x)[i];
        _Pragma("unroll") for (int i = 0; i < 64; i++) ((volatile float *)x)[i] = kept[63 - i];
    }"""
    assert toolchain.build(source, "sm_90").kernels["crowded"].spills > 0


def test_a_stack_frame_is_seen_where_nothing_spills():
    source = """extern "C" __global__ void indexed(float *x, int n) {
        float kept[64];
        for (int i = 0; i < n; i++) kept[i] = x[i];
        *x = kept[n / 2];
    }
    extern "C" __global__ void plain(float *x) { *x = 1; }"""
    usage = toolchain.build(source, "sm_90").kernels
    assert (usage["indexed"].stack, usage["indexed"].spills, usage["plain"].stack) == (256, 0, 0)


def test_a_build_does_not_depend_on_its_folders(tmp_path, monkeypatch):
    (tmp_path / "seven.cuh").write_text("#error a header of the current folder")
    monkeypatch.chdir(tmp_path)
    source = '#include "seven.cuh"\nextern "C" __global__ void f(int *x) { *x = SEVEN; }'
    first, second = (toolchain._compile(source, {"seven.cuh": b"#define SEVEN 7\n"}, "sm_80")[0] for _ in range(2))
    assert first == second
    with pytest.raises(toolchain.BadBuild, match=r"(?m)^seven\.cuh\(1\): error"):
        toolchain._compile(source, {"seven.cuh": b"wrong\n"}, "sm_80")


def test_a_cubin_is_built_once(monkeypatch):
    source = 'extern "C" __global__ void once(int *x) { *x = 7; }'
    first = toolchain.build(source, "sm_80")
    monkeypatch.setattr(toolchain, "_compile", lambda *_: pytest.fail("it was built again"))
    assert toolchain.build(source, "sm_80") == first


@pytest.mark.parametrize(("arch", "words"), [("sm_70", "sm_75 or later"), ("hopper", "choose from sm_75")])
def test_other_architectures_are_refused(arch, words):
    with pytest.raises(lanec.Error, match=words):
        toolchain.build("", arch)
