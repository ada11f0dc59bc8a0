"""Attention over paged caches: split over keys, in runs, and on tensor cores, against the interpreter."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import EVERYTHING, emulated, needs_nvrtc

from bench.gpu_shapes import SHAPES
from lanec.codegen.arguments import arguments_of
from lanec.codegen.cuda import toolchain
from lanec.codegen.cuda.attention import Attention
from lanec.codegen.cuda.emit import emit
from lanec.codegen.cuda.source import Variant
from lanec.ir.kernels.code import AttentionCode
from lanec.lanes.backends.cuda.builder import CudaBuilder
from lanec.lanes.loading import load_model
from lanec.lanes.state.sequence import feed
from lanec.tools.explain import compile_model

VOCABULARY = 50
PROGRAM = """
tensor qs[50, {heads}, {features}]
tensor ks[50, 2, {features}]
tensor vs[50, 2, {width}]
tensor sinks[{heads}]
tensor keys[context, 2, {features}]
tensor values[context, 2, {width}]
fn sloped(s, head, query_pos, key_pos) {{ return 4 * tanh(s / 4) - (query_pos - key_pos) * 0.5 ** (head + 3) }}
fn late(s, head, query_pos, key_pos) {{ return where(key_pos < 40, -inf, s) }}
step decode(token, pos) {{
  keys[pos] := ks[token]
  values[pos] := vs[token]
  return attention(qs[token] * {size}, keys, values, pos, scale = 0.25 / {size}, {options})
}}
"""


class Setting(NamedTuple):
    heads: int  # of the queries
    features: int
    width: int  # of the values
    kernels: tuple[str, str]  # for one query, and for runs of them
    options: str = "window = none"
    size: float = 1  # of the queries
    cache: str = "f16"
    precision: str = "auto"
    arch: str = "sm_90"


TENSOR_CORES = ("_decode", "_tiled")
SETTINGS = {
    "grouped": Setting(8, 64, 64, TENSOR_CORES),
    "options": Setting(6, 32, 16, TENSOR_CORES, "window = 37, sink = sinks, score = sloped", size=1e6),
    "masked": Setting(2, 16, 48, TENSOR_CORES, "score = late", arch="sm_75"),
    "full": Setting(22, 48, 80, TENSOR_CORES, "window = 45, length = 149 - pos % 3", precision="full", arch="sm_89"),
    "wide": Setting(4, 256, 256, ("_decode", "8"), "window = 33"),
    "odd": Setting(4, 24, 8, ("1", "8")),
    "f32": Setting(10, 18, 37, ("1", "3"), "window = 70, sink = sinks, score = sloped", cache="f32"),
    "q8_0": Setting(4, 32, 32, ("1", "8"), cache="q8_0"),
}


def lanes(folder, setting, **replaced):
    """On the device and in the interpreter. `replaced` has weights that are not random."""
    heads, features, width = setting[:3]
    shapes = {"qs": (VOCABULARY, heads, features), "ks": (VOCABULARY, 2, features), "vs": (VOCABULARY, 2, width)}
    random = np.random.default_rng(heads)
    weights = {name: random.normal(size=x).astype(np.float32) for name, x in (shapes | {"sinks": heads}).items()}
    text, options = PROGRAM.format(**setting._asdict()), {"cache": setting.cache, "context": 9000}
    ours = compile_text(folder, text, weights | replaced, target="cuda", precision=setting.precision, **options)
    assert all(f"_attention{name}(" in ours.backend.build.generated.source for name in setting.kernels)
    return ours, compile_text(folder, text, weights | replaced, target="numpy", **options)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


@pytest.mark.parametrize("name", SETTINGS)
def test_prefill_decode_and_mixed_batches(name, tmp_path):
    setting = SETTINGS[name]
    rounds = "_tiled" in setting.kernels and setting.precision != "full"  # its queries and weights, to f16
    close = 3e-5 if setting.features > 128 else 1e-5  # scores grow with the features, and f32's rounding with them
    runs = 3e-3 if rounds else close

    def results(lane):
        first, second, third = sequences = [lane.sequence() for _ in range(3)]
        yield first.prefill(tokens(150), all_logits=True), runs
        yield first.decode(1), close
        yield lane.decode(sequences, [2, 3, 4]), close
        yield feed([second, first, third], [tokens(70, 1), [5], tokens(75, 2)], [70, 1, 9]), runs

    with emulated(setting.arch, seed=len(name), multiprocessors=8):
        for (got, tolerance), (expected, _) in zip(*map(results, lanes(tmp_path, setting)), strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance, equal_nan=False)


def filled(lanes, prompt):
    """Only the last row has logits, so the others attend to nothing."""
    sequences = [lane.sequence() for lane in lanes]
    for sequence in sequences:
        sequence.prefill(prompt)
    return sequences


def assert_decodes_agree(sequences, tokens):
    for token in tokens:
        ours, theirs = (sequence.decode(token) for sequence in sequences)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5, equal_nan=False)


def test_one_query_has_many_kv_splits(tmp_path):
    with emulated(multiprocessors=132):
        sequences = filled(lanes(tmp_path, SETTINGS["grouped"]), tokens(990))
        assert_decodes_agree(sequences, (1, 2, 3))  # up to 32 splits of one block of keys
        for sequence in sequences:
            sequence.prefill(tokens(70))
        assert_decodes_agree(sequences, (1, 2, 3))  # 17 of two


@pytest.mark.parametrize("key_heads", [1, 2, 8, 32])
def test_kv_splits_fill_a_device_and_no_more(key_heads, tmp_path):
    text = PROGRAM.replace(" 2, ", f" {key_heads}, ").format(**Setting(32, 64, 64, TENSOR_CORES)._asdict())
    (tmp_path / "p.step").write_text(text)
    model = load_model(tmp_path / "p.step", weights="random", target="cuda", cache="f16")
    program, _ = CudaBuilder("sm_90").generate(compiled := compile_model(model, model.job()), ["f32"] * 3)
    kernels = (program.entry(launch).kernel for wave in compiled.plan.steps["decode"].waves for launch in wave)
    (attention,) = (kernel for kernel in kernels if isinstance(kernel, Attention))
    for batch in (1, 2, 8, 16, 64, 256):
        ((launch,),) = attention.launches(batch, 132, True)
        tasks, splits, _ = launch.grid
        assert launch.function.name.endswith("_decode") and tasks == batch * key_heads
        assert tasks * splits >= 132 and (splits == 1 or tasks * splits <= 2 * 132)


def test_values_that_no_query_sees_may_be_infinite(tmp_path):
    values = np.random.default_rng(0).normal(size=(VOCABULARY, 2, 16)).astype(np.float32)
    values[0] = np.inf
    setting = Setting(8, 16, 16, TENSOR_CORES, "window = 60, length = 40", precision="full")
    with emulated(), np.errstate(invalid="ignore"):
        both = lanes(tmp_path, setting, vs=values)
        sequences = filled(both, [0] * 3 + list(range(1, 38)) + [0] * 22)  # before the window, and past the length
        assert_decodes_agree(sequences, (0, 1))
        ours, theirs = (sequence.prefill([0] * 12, all_logits=True) for sequence in sequences)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_value_that_is_not_finite_reaches_only_the_rows_that_see_it(bad, tmp_path):
    values = np.random.default_rng(0).normal(size=(VOCABULARY, 2, 32)).astype(np.float32)
    values[0, 1, 19] = bad
    setting = Setting(8, 16, 32, TENSOR_CORES, "window = 9", precision="full")
    prompt = [*range(1, 38), 0, *range(1, 30)]
    with emulated(), np.errstate(invalid="ignore"):
        ours, theirs = (x.sequence().prefill(prompt, all_logits=True) for x in lanes(tmp_path, setting, vs=values))
    assert (~np.isfinite(theirs)).sum() == 9 * 4
    np.testing.assert_allclose(*(np.where(np.isfinite(x), x, np.nan) for x in (ours, theirs)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("processors", [1, 34])
def test_long_sums_do_not_drift_where_tensor_cores_truncate(processors, tmp_path):
    """All terms are positive. One thread block has them all, or 33 KV splits do: more than a warp has lanes."""
    values = np.random.default_rng(0).uniform(1, 2, size=(VOCABULARY, 2, 16)).astype(np.float32)
    with emulated(multiprocessors=processors):
        sequences = filled(lanes(tmp_path, Setting(2, 16, 16, TENSOR_CORES, precision="full"), vs=values), tokens(4200))
        for step in (lambda x: x.decode(1), lambda x: x.prefill([2, 3, 4], all_logits=True)):
            np.testing.assert_allclose(*map(step, sequences), rtol=3e-6)


@needs_nvrtc
@pytest.mark.parametrize(
    ("shape", "arch", "precision"),
    list(product(["1b", "8b"], [90, 89], ["auto", "full"])) if EVERYTHING else [("8b", 90, "auto")],
)
def test_a_llama_attends_on_tensor_cores_within_its_registers(shape, arch, precision):
    model = load_model(weights="random", config=SHAPES[shape] | {"num_hidden_layers": 1}, target="cuda")
    (code,) = (x for x in compile_model(model, model.job()).codes if isinstance(x, AttentionCode))
    text, kernel = emit(Variant(code, len(arguments_of(code)), ()), "kernel", arch, precision)
    usage = toolchain.build(f'#include "attention.cuh"\n{text}', f"sm_{arch}").kernels
    assert [x.name for x in kernel.functions] == [f"kernel_attention{name}" for name in TENSOR_CORES]
    assert [x for x in usage.values() if x.spills or x.stack] == []
    assert usage[kernel.single.name].registers <= 64 or arch < 90
