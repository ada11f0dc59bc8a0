"""Scans with their state in registers, and convolutions that run their rows in parallel, against the interpreter."""

import re
import subprocess
from collections import defaultdict
from importlib.metadata import PackageNotFoundError, files
from itertools import pairwise
from math import prod
from pathlib import Path

import numpy as np
import pytest
from agreement import assert_agree, state_of
from compiling import as_list, compile_text
from cuda_rig import EVERYTHING, emulated, needs_emulator, needs_nvrtc, run_sanitized

import lanec
from bench.random_models import CONFIGS
from lanec.codegen.arguments import arguments_of
from lanec.codegen.cuda import toolchain
from lanec.codegen.cuda.emit import emit
from lanec.codegen.cuda.scans import Scan
from lanec.codegen.cuda.source import Variant
from lanec.ir.kernels.code import StagesCode
from lanec.lanes.loading import load_model
from lanec.lanes.state.sequence import feed
from lanec.tools.explain import compile_model

IN_ORDER, PARALLEL, IN_MEMORY = "rows in order", "rows in parallel", "state in memory"


def convolution(channels, taps):
    recent = f"tensor recent[{channels}, {taps}]; recent := concat([recent[:, 1:], x[:{channels}, none]])"
    return f"tensor w[{channels}, {taps}]; {recent}; y = sum(recent * w)"


def decaying(heads, columns, depth, read="sum(h * c)"):
    return (
        f"tensor h[{heads}, {columns}, {depth}]; u = unflatten(x[:{heads * columns}], [{heads}, -1]); "
        f"b, c = x[3:{depth + 3}], x[-{depth}:]; h := sigmoid(x[:{heads}])[:, none, none] * h + u[..., none] * b; "
        f"y = {read}"
    )


# Each body makes `y` from `x`, which has 320 values.
CASES = {
    "convolution": (convolution(256, 4), PARALLEL),
    "odd convolution": (convolution(75, 3), PARALLEL),
    "long convolution": (convolution(16, 11), PARALLEL),
    "time first": (
        "tensor w[3, 70]; tensor past[2, 70]; seen = concat([past, x[none, :70] + pos], axis = 0); past := seen[1:]; "
        "y = sum(w * seen, axis = 0)",
        PARALLEL,
    ),
    "delay": ("tensor last[320]; y = x - last; last := x * x", PARALLEL),
    "in place": (  # it forgets, but `v` takes the place of `u`, so no row can be run twice
        "tensor w[64, 320]; tensor z[8, 64]; tensor s[2, 64]; u = w @ x; v = u + s[1]; s := stack([v, x[:64]]); "
        "y = z @ v",
        IN_ORDER,
    ),
    "shift with feedback": (
        "tensor s[32, 3]; s := concat([s[:, 1:], (x[:32] + s[:, 0] / 2)[:, none]]); y = sum(s)",
        IN_ORDER,
    ),
    "average": ("tensor y[70]; y := y / 2 + x[:70] * (pos % 3)", IN_ORDER),
    "counter": ("tensor n[]: i32; n := n + 1 + token % 2; y = x * n", IN_ORDER),
    "deep": (decaying(2, 32, 128), IN_ORDER),
    "very deep": (decaying(1, 16, 256), IN_ORDER),
    "odd": (decaying(3, 5, 7), IN_ORDER),
    "uneven lanes": (decaying(3, 16, 20, "max(h * c)"), IN_ORDER),
    "delta rule": (
        "tensor m[2, 32, 32]; k, q, v = split(unflatten(x[:192], [2, -1]) / 6, 3); faded = m * 0.9; "
        "m := faded + outer(k, v - vecmat(k, faded)); y = vecmat(q, m)",
        IN_ORDER,
    ),
    "both axes": ("tensor s[16, 16]; s := transpose(s) / 2 + outer(x[:16], x[16:32]); y = sum(s)", IN_MEMORY),
    "rotation": ("tensor s[320]; s := concat([s[1:], s[:1]]) / 2 + x; y = s * 2", IN_MEMORY),
    "scatter": ("tensor s[9]; s[token % 9] := x[0]; y = s * 2", IN_MEMORY),
}


def program_of(bodies):
    text = "tensor embed[11, 320]\n"
    for n, body in enumerate(bodies):
        text += f"layer case{n}(name, x, token, pos) {{\n{body.replace('; ', chr(10))}\nreturn y\n}}\n"
    calls = ", ".join(f'case{n}("case{n}", embed[token], token, pos)' for n in range(len(bodies)))
    return f"{text}step decode(token, pos) {{ return {calls} }}\n"


def scans_of(program=None, arch=90, **options):
    """The text and the kernel of each scan."""
    model = load_model(program, weights="random", target="cuda", **options)
    codes = [code for code in compile_model(model, model.job()).codes if isinstance(code, StagesCode) and code.scan]
    return [emit(Variant(x, len(arguments_of(x)), ()), f"kernel{n}", arch, "auto") for n, x in enumerate(codes)]


def kind_of(kernel):
    return IN_MEMORY if not isinstance(kernel, Scan) else PARALLEL if kernel.chunk else IN_ORDER


@pytest.mark.parametrize("name", CASES)
def test_a_scan_runs_as_its_structure_allows(name, tmp_path):
    body, kind = CASES[name]
    (tmp_path / "p.step").write_text(program_of([body]))
    assert [kind_of(kernel) for _, kernel in scans_of(tmp_path / "p.step")] == [kind]


def test_chunks_tails_and_mixed_batches(tmp_path):
    """Sequences have fewer rows than a convolution's taps, and start and end anywhere in a thread block's span."""
    batches = [[1, 0, 0, 0], [2, 19, 0, 0], [1, 1, 1, 1], [8, 9, 3, 47], [1, 23, 1, 16], [1, 1, 1, 0]]

    def outcomes(target):
        lane = compile_text(tmp_path, program_of([body for body, _ in CASES.values()]), target=target)
        sequences, random = [lane.sequence() for _ in range(4)], np.random.default_rng(0)
        for counts in batches:
            some = [(x, random.integers(11, size=n).tolist(), n) for x, n in zip(sequences, counts, strict=True) if n]
            yield as_list(feed(*map(list, zip(*some, strict=True))))
            yield from map(state_of, sequences)

    with emulated(seed=1):
        assert_agree(outcomes("cuda"), outcomes("numpy"), 1e-5)


SMALL = {"dtype": "bfloat16", "vocab_size": 64, "num_hidden_layers": 1}
MAMBA2 = CONFIGS["mamba2"] | SMALL | {"model_type": "mamba2"}
CODESTRAL = {"hidden_size": 4096, "num_heads": 128, "n_groups": 8, "conv_kernel": 4, "layer_norm_epsilon": 1e-5}
REAL = {  # the config, the program, and how each scan runs
    "mamba": (SMALL | {"model_type": "mamba", "hidden_size": 768}, None, [PARALLEL, IN_ORDER]),
    "mamba2": (MAMBA2, None, [PARALLEL, IN_ORDER]),
    "respelt": (MAMBA2 | CODESTRAL, Path(__file__).parents[3] / "bench/respelt/mamba2.step", [PARALLEL, IN_ORDER]),
    "lfm2": (CONFIGS["lfm2"] | SMALL | {"model_type": "lfm2", "full_attn_idxs": []}, None, [PARALLEL]),
    "qwen3_next": (CONFIGS["qwen3_next"] | SMALL | {"model_type": "qwen3_next"}, None, [PARALLEL, IN_ORDER]),
}


@pytest.mark.parametrize("name", REAL)
def test_real_models_get_registers_and_a_grid_that_grows_with_the_rows(name):
    config, program, kinds = REAL[name]
    kernels = [kernel for _, kernel in scans_of(program, config=config)]
    assert list(map(kind_of, kernels)) == kinds
    blocks = [prod(kernels[0].launches(rows, 132, False)[0][0].grid) for rows in (16, 64, 256, 1024)]
    assert all(more == 4 * fewer for fewer, more in pairwise(blocks))


def machine_code(cubin, kernel):
    """The opcodes of a kernel, and of its shortest loop that stores a result."""
    try:
        tool = next(file for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    except PackageNotFoundError:
        pytest.skip("this needs nvdisasm, from the `bench` group")
    text = subprocess.run(
        [tool.locate(), "--print-code", cubin.path], capture_output=True, text=True, check=True
    ).stdout
    code, labels, before, jumps = [], {}, defaultdict(set), []
    for line in text.split(f"\n.text.{kernel}:\n")[1].split("\n.text.")[0].splitlines():
        if label := re.fullmatch(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif found := re.match(r"\s*/\*\w+\*/\s+((?:@!?\w+\s+)?([A-Z]\w*)(?:.*`\((\.L\w+)\))?)", line):
            jumps += [(len(code), found[3])] * (found[2] == "BRA")
            if not re.match(r"BRA `|EXIT|RET", found[1]):
                before[len(code) + 1].add(len(code))
            code.append(found[2])
    for at, label in jumps:
        before[labels[label]].add(at)

    def loop_at(head):
        """What leads back to the head, if the kernel's start cannot reach that in another way."""
        body, pending = {head}, [at for at in before[head] if at > head]
        while pending:
            if (at := pending.pop()) not in body:
                body.add(at)
                pending += before[at]
        return [] if 0 in body else [code[at] for at in body]

    return code, min((loop for loop in (loop_at(labels[label]) for _, label in jumps) if "STG" in loop), key=len)


@needs_nvrtc
@pytest.mark.parametrize("arch", [90, 89] if EVERYTHING else [90])
@pytest.mark.parametrize("name", REAL if EVERYTHING else ["qwen3_next"])
def test_the_loop_over_rows_touches_no_state(name, arch):
    """State's address comes from memory, so it alone is stored with the generic ST. Results take STG, inputs LDG."""
    config, program, _ = REAL[name]
    texts, kernels = zip(*scans_of(program, arch, config=config), strict=True)
    cubin = toolchain.build("\n".join(['#include "scans.cuh"', *texts]), f"sm_{arch}")
    assert [x for x in cubin.kernels.values() if x.spills or x.stack] == []
    for kernel in kernels:
        assert cubin.kernels[kernel.single.name].registers <= 64 or arch < 90
        code, loop = machine_code(cubin, kernel.rows.name)
        assert {"LD", "ST"} <= set(code) and not {"LD", "ST", "LDS", "STS", "LDL", "STL", "BAR"} & set(loop)


@needs_emulator
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (
            "K::load(place, held), K::fetch(place, inputs);",
            "held = {}, K::begin(place, held), K::fetch(place, inputs);",
        ),
        ("if (done) lc_recall<K>(place, held);", "if (done) {}"),
        ("if (count < left) lc_recall<K>(place.after(left), held);", ""),
        ("else K::load(place, held);", ""),
    ],
    ids=["one row", "a later chunk", "the new state", "the old state"],
)
def test_the_self_test_covers_each_path(right, wrong, tmp_path, monkeypatch):
    headers = toolchain.native_files()
    assert headers["scans.cuh"].count(right.encode()) == 1
    headers["scans.cuh"] = headers["scans.cuh"].replace(right.encode(), wrong.encode())
    monkeypatch.setattr(toolchain, "native_files", lambda: headers)
    with emulated(), pytest.raises(lanec.Error, match="failed their self-test"):
        compile_text(tmp_path, program_of([convolution(32, 4)]), target="cuda")


def test_scans_are_clean_under_the_sanitizers():
    run_sanitized(f"{__file__}::test_chunks_tails_and_mixed_batches")
