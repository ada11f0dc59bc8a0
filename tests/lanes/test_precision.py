"""`precision` alone says how far a matmul's inputs may be rounded, and a target that cannot keep to it refuses."""

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import emulated
from goldens import FOLDER

import lanec
from lanec.ir.formats import PRECISIONS
from lanec.lanes.backends.build import build_key
from lanec.lanes.backends.cuda.builder import CudaBuilder
from lanec.lanes.loading import load_model
from lanec.tools.verify import default_tolerance

MATMUL = "tensor w[24, 64]\nstep run(x[T, 64]: f32) { return x @ transpose(w) }"
RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": (RANDOM.integers(-100, 100, (24, 64)) / 64).astype(np.float32)}  # which 16 bits hold exactly
X = RANDOM.normal(size=(20, 64)).astype(np.float32)


def error_with(folder, **options):
    got = compile_text(folder, MATMUL, WEIGHTS, **options).sequence().call("run", X)
    return np.abs(got - X.astype(np.float64) @ WEIGHTS["w"].T).max() / np.abs(got).max()


@pytest.mark.parametrize(
    ("options", "rounds"),
    [
        ({}, False),
        ({"cache": "f16"}, False),
        ({"precision": "half"}, True),
        ({"quant": "bf16", "cache": "f32"}, True),
        ({"quant": "bf16", "precision": "full"}, False),
    ],
    ids=str,
)
def test_tensor_cores_round_only_where_they_may(options, rounds, tmp_path):
    with emulated():
        error = error_with(tmp_path, target="cuda", **options)
    assert 2e-5 < error < 5e-3 if rounds else error < 1e-6


def test_each_precision_has_a_build_of_its_own():
    models = (load_model(weights=FOLDER / "llama", target="cuda", precision=x) for x in (*PRECISIONS, "auto"))
    assert len({build_key(model, CudaBuilder("sm_90")) for model in models}) == len(PRECISIONS)


@pytest.mark.parametrize("target", ["cpu", "numpy"])
@pytest.mark.parametrize("precision", ["half", "full"])
def test_a_target_that_does_not_round_accepts_any(target, precision, tmp_path):
    assert error_with(tmp_path, target=target, quant="bf16", precision=precision, threads=1) < 1e-6


@pytest.mark.parametrize("precision", ["half", "full"])
def test_the_cpu_refuses_what_its_quantised_matmuls_cannot_keep(precision, tmp_path):
    with pytest.raises(lanec.Error, match=f'q8_0 matmuls to 8 bits, so `precision="{precision}"` cannot hold'):
        error_with(tmp_path, target="cpu", quant="q8_0", precision=precision)


@pytest.mark.parametrize("precision", ["f32", "", None, 16])
def test_an_unknown_precision_is_refused(precision, tmp_path):
    with pytest.raises(lanec.Error, match="precision"):
        error_with(tmp_path, target="numpy", precision=precision)


def test_verify_expects_only_the_rounding_that_was_allowed():
    def tolerance(target, **options):
        return default_tolerance(load_model(weights=FOLDER / "llama", target=target, cache="f32", **options))

    assert tolerance("cpu") == tolerance("cuda", precision="full") == tolerance("cuda", quant="f32") == 1e-4
    assert tolerance("cuda", quant="q8_0", precision="full") == 1e-4
    assert tolerance("cuda") == tolerance("cuda", quant="f32", precision="half") == 5e-2
