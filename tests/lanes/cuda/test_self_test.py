"""The first time that a build meets a device, it is tested. Every other test of the target shows that it can pass."""

import contextlib
import gc
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import emulated, needs_emulator, needs_nvrtc
from safetensors.numpy import save_file

import lanec
from lanec.cli import main
from lanec.codegen.cuda import toolchain
from lanec.lanes.backends.cuda import reference, self_test, verdict

pytestmark = [needs_emulator, needs_nvrtc]

CONFIG = {"model_type": "llama", "vocab_size": 80, "hidden_size": 32, "intermediate_size": 64, "rms_norm_eps": 1e-5}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 3}
LLAMA = {"weights": "random", "config": CONFIG, "quant": "q4_0", "context": 1 << 20}
SMALL = "tensor w[8, 32]\nstep run(x[32]: f32) { return tanh(w @ x) }"
TIED = "tensor e[8, 32]\nstep decode(token, pos) { return e @ e[token] }"

# One build holds all the faults, and the environment chooses among them.
SWITCH = """extern "C" char *getenv(const char *);
#define PLANTED(name) (getenv("PLANTED_" name) != 0)
"""
FAULTS = {  # the file, the right code, and the wrong, in which {} stands for the right
    "few_rows": ("streamed.cuh", "dots[e]", "(own != 1) * {}"),
    "levels": ("levels.cuh", "127.0f / largest", "{} * (1 - 0x1p-9f)"),  # less than 8-bit inputs' own error
    "one_nan": ("tiled.cuh", "c[1][2 + i % 2]", "index == 32 && row == 4 ? 0.0f / 0 : {}"),
    "batch_16": ("tiled.cuh", "c[0][i % 2]", "K::BATCH == 16 ? 0 : {}"),
    "batch_32": ("tiled.cuh", "c[1][i % 2]", "K::BATCH == 32 ? 0 : {}"),
    "batch_128": ("tiled.cuh", "c[0][2 + i % 2]", "K::BATCH == 128 ? 0 : {}"),
    "format": ("fragments.cuh", "BIAS << 4", "(BIAS - 1) << 4"),
    "merge": ("attention.cuh", "fmaf(weight, totals[n], total)", "total + totals[n]"),
    "softmax": ("attention_tiled.cuh", "lc_weight(largest - shift)", "1.0f"),
    "sampler": ("sampling.cuh", "fabsf(choice.peak) < INFINITY", "false"),
    "top_k": ("sampling.cuh", "lc_kth_rank(threads, column, row.top_k).key", "LC_ANY_RANK"),
    "top_p": ("sampling.cuh", "total < nucleus", "true"),
    "penalty": ("sampling.cuh", "entry.flags & LC_SEEN", "0"),
    "mask": ("sampling.cuh", "__ldg(mask + id / 8)", "255"),
    "logprobs": ("sampling.cuh", "cut.wanted < cut.equal", "false"),
    "feed": ("sampling.cuh", "sequence->pos++", "0"),
    "crash": ("levels.cuh", "x[4 * unit + (turn + i) % 4]", "((float4 *)((float *)x + 1))[unit]"),
}
seeds = itertools.count(1000)  # each gives a device that has met no build


@contextlib.contextmanager
def device(*faults, seed=None, **settings):
    with emulated(seed=next(seeds) if seed is None else seed, **settings) as gpu, pytest.MonkeyPatch.context() as patch:

        def build(source, headers, arch, build=toolchain._build_once):
            headers = dict(headers)
            for name, (file, right, wrong) in FAULTS.items():
                assert right.encode() in headers[file]
                planted = f'(PLANTED("{name}") ? ({wrong.format(right)}) : ({right}))'
                headers[file] = headers[file].replace(right.encode(), planted.encode(), 1)
            return build(SWITCH + source, headers, arch)

        patch.setattr(toolchain, "_build_once", build)
        for name in faults:
            patch.setenv(f"PLANTED_{name}", "1")
        yield gpu


@pytest.fixture
def runs(monkeypatch):
    """The self-tests that have begun."""
    begun, find_fault = [], self_test.find_fault
    monkeypatch.setattr(self_test, "find_fault", lambda *arguments: begun.append(1) or find_fault(*arguments))
    return begun


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("few_rows", r"kernel for .*\.step:\d+ \(matmul"),
        ("one_nan", r"matmul.* got \d of [\d,]+ values wrong: nan"),
        ("levels", r"\(matmul"),
        ("format", r"\(matmul"),
        ("merge", r"\(attention\)"),
        ("softmax", r"\(attention\)"),
        *((fault, "the sampler chose") for fault in ("sampler", "top_k", "top_p", "penalty", "mask")),
        ("logprobs", "the sampler's log-probabilities"),
        ("feed", "the sampler did not feed"),
        ("crash", "misaligned address"),
        *((f"batch_{n}", r"\(matmul") for n in (16, 32, 128)),
    ],
)
def test_a_planted_fault_is_an_error_that_names_its_kernel(fault, words):
    with device(fault), pytest.raises(lanec.Error, match=f"failed their self-test on Emulated GPU.*{words}"):
        lanec.compile(target="cuda", **LLAMA)


def test_the_cost_does_not_grow_with_the_model(monkeypatch):
    ops, costs, apply = [], [], reference.apply
    monkeypatch.setattr(reference, "apply", lambda *arguments: ops.append(1) or apply(*arguments))
    for layers in (3, 24):
        with device() as gpu:
            lane = lanec.compile(**LLAMA | {"config": CONFIG | {"num_hidden_layers": layers}})
            assert lane.target == "cuda"
            costs.append((gpu.launches, gpu.graph_kernels, gpu.bytes_received, len(ops)))
            ops.clear()
    assert costs[0] == costs[1] and min(costs[0]) > 0


@pytest.mark.parametrize("short_context", [False, True])
def test_every_kernel_runs(short_context, tmp_path, monkeypatch):
    with device(multiprocessors=132):
        names, kernel = set(), verdict.Module.kernel
        monkeypatch.setattr(verdict.Module, "kernel", lambda *rest: names.add(rest[1]) or kernel(*rest))
        lane = compile_text(tmp_path, TIED, context=24) if short_context else lanec.compile(**LLAMA)
    source = lane.backend.build.generated.source
    assert names == {*re.findall(r"__global__ .* (kernel\w+)\(", source), "lc_sample"}


def test_auto_takes_the_cpu_and_says_why_on_later_starts_too(runs, tmp_path):
    (program := tmp_path / "small.step").write_text(SMALL)
    x, seed = np.linspace(-1, 1, 32, dtype=np.float32), next(seeds)
    for _ in range(2):
        with (
            device("few_rows", seed=seed),
            pytest.warns(lanec.Notice, match="running on the CPU.*small.step:2") as said,
        ):
            lane = lanec.compile(program, weights="random")
        assert (lane.target, len(runs)) == ("cpu", 1)
    expected = lanec.compile(program, weights="random", target="numpy").sequence().call("run", x)
    np.testing.assert_allclose(lane.sequence().call("run", x), expected, atol=1e-6)
    with device(seed=seed):
        for options in ({"target": "cuda"}, {"device_results": True}):
            with pytest.raises(lanec.Error, match="failed their self-test"):
                lanec.compile(program, weights="random", **options)
        Path(re.search(r"delete (\S+)", str(said[0].message))[1]).unlink()
        assert lanec.compile(program, weights="random").target == "cuda"


def test_after_a_crash_auto_takes_the_cpu_for_other_builds_and_blames_none(tmp_path):
    (program := tmp_path / "small.step").write_text(SMALL)
    with device("crash", seed=(seed := next(seeds))):
        with pytest.raises(lanec.Error, match="misaligned"):
            lanec.compile(target="cuda", **LLAMA)
        with pytest.warns(lanec.Notice, match="running on the CPU: the kernels cannot run"):
            assert lanec.compile(program, weights="random").target == "cpu"
    with device(seed=seed):
        assert lanec.compile(program, weights="random").target == "cuda"


def test_a_verdict_holds_for_one_build_device_and_driver(runs, tmp_path):
    def tests(text=SMALL, **settings):
        runs.clear()
        with device(**{"seed": seed} | settings):
            compile_text(tmp_path, text, target="cuda")
        return len(runs)

    seed = next(seeds)
    assert [tests(), tests()] == [1, 0]
    assert [tests(seed=None), tests(driver_version=13010), tests(SMALL.replace("tanh", "exp"))] == [1, 1, 1]


def test_a_cached_plan_is_tested_on_a_new_device(runs, tmp_path):
    save_file({"w": np.full((8, 32), np.nan, np.float32)}, tmp_path / "model.safetensors")  # no fault of the GPU's
    for reused in (False, True):
        with device():
            assert compile_text(tmp_path, SMALL, tmp_path, target="cuda").backend.build.reused == reused
    assert len(runs) == 2


def test_a_passing_trouble_is_no_verdict(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with device(memory=1000) as gpu:
        with pytest.raises(lanec.OutOfMemory):
            compile_text(tmp_path, SMALL)
        gpu.memory = 1 << 30
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(reference.Reference, "run", interrupt)
            compile_text(tmp_path, SMALL)
        gc.collect()
        assert gpu.allocated == 0
        assert compile_text(tmp_path, SMALL).target == "cuda" and gpu.launches


def test_a_failed_compile_gives_the_cpu(tmp_path, monkeypatch):
    (program := tmp_path / "small.step").write_text(SMALL)
    nvrtc = toolchain._build_once
    with emulated(), monkeypatch.context() as patch:
        patch.setattr(toolchain, "_build_once", lambda source, *rest: nvrtc('#include "absent.cuh"', *rest))
        with pytest.warns(lanec.Notice, match="running on the CPU: NVRTC failed"):
            assert lanec.compile(program, weights="random").target == "cpu"
        with pytest.raises(lanec.Error, match="NVRTC failed"):
            lanec.compile(program, weights="random", target="cuda")
        patch.setattr(toolchain, "_build_once", nvrtc)  # the stand-in driver cannot load real code
        with pytest.warns(lanec.Notice, match="running on the CPU: .*CUDA_ERROR_INVALID_IMAGE"):
            assert lanec.compile(program, weights="random").target == "cpu"


@pytest.mark.filterwarnings("error::lanec.Notice")
@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (SMALL.replace("w @ x", "v @ x"), {"weights": "random"}, "`v`"),
        (SMALL, {"weights": {"w": np.ones((8, 31), np.float32)}}, "`w`"),
        (SMALL, {"weights": "random", "stream": "main"}, "not a CUDA stream"),
    ],
)
def test_a_users_mistake_stays_an_error(text, options, words, tmp_path):
    (tmp_path / "bad.step").write_text(text)
    with device(), pytest.raises(lanec.Error, match=words):
        lanec.compile(tmp_path / "bad.step", **options)


def test_the_command_line_falls_back_or_fails(tmp_path, capsys):
    (tmp_path / "p.step").write_text(TIED)
    command = ["bench", str(tmp_path / "p.step"), "--weights", "random", "--prefill", "2", "--decode", "2", "--json"]
    with device("few_rows"):
        assert main([*command, "--threads", "1"]) == 0
        out, err = capsys.readouterr()
        assert json.loads(out)["target"] == "cpu" and "running on the CPU" in err
        assert main([*command, "--target", "cuda"]) == 1
        assert "failed their self-test" in "".join(capsys.readouterr())


def test_jit_falls_back_or_fails():
    x = np.linspace(-1, 1, 64).astype(np.float16)
    with emulated(seed=next(seeds)), pytest.MonkeyPatch.context() as patch:
        build = toolchain.build
        patch.setattr(toolchain, "build", lambda source, arch: build(source.replace("lc_tanh", "lc_exp"), arch))
        with pytest.warns(lanec.Notice, match="running on the CPU"):
            np.testing.assert_allclose(lanec.jit(np.tanh, target="auto")(x), np.tanh(x), atol=1e-3)
        with pytest.raises(lanec.Error, match="failed their self-test"):
            lanec.jit(np.tanh, target="cuda")(x)


def test_what_rounding_can_tip_is_no_fault(tmp_path, monkeypatch):
    """With an f16 cache, tensor cores round a matmul's inputs to bf16. What follows it here magnifies that."""
    text = """
    tensor e[64, 64]
    tensor w[48, 64]
    tensor keys[context, 1, 4]
    step decode(token, pos) {
      y = w @ e[token]
      keys[pos] := reshape(e[token][:4], [1, 4])
      return floor(50 * y), 1 / y, log(y), attention(keys[pos], keys, keys, pos)
    }"""
    options = {"quant": "bf16", "cache": "f16", "target": "cuda"}
    with emulated(seed=next(seeds)):
        compile_text(tmp_path, text, **options)
    monkeypatch.setattr(self_test, "MOST_JITTERED", 0)
    with emulated(seed=next(seeds)), pytest.raises(lanec.Error, match="values wrong"):
        compile_text(tmp_path, text, **options)
