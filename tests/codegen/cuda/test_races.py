"""A verifier that is not ours reads the real compiler's PTX. `python -m bench.gpu_races` takes every kernel."""

import pytest
from cuda_rig import needs_nvrtc

pytest.importorskip("sentryward", reason="the `bench` group is not installed")

from bench.gpu_races import LLAMA, MAMBA, ROWS, cases, verdict

pytestmark = needs_nvrtc


def first(config, format, name):
    return next(case for case in cases(config, format, ROWS) if case.launch.function.name.endswith(name))


@pytest.mark.parametrize(
    ("name", "format", "header", "before"),
    [
        ("tiled_matmul16", "q4_k", "tiled.cuh", r"\s*// this step's stage"),
        ("streamed_matmul1", "bf16", "streamed.cuh", r"\s*lc_finish_round"),
    ],
)
def test_a_matmul_has_no_race_until_a_barrier_goes(name, format, header, before):
    case = first(LLAMA, format, name)
    assert verdict(case)["result"] == "race_free"
    assert verdict(case, (header, rf"__syncthreads\(\);(?={before})", ""))["result"] == "potential_race"


@pytest.mark.parametrize(("config", "name"), [(LLAMA, "attention_decode"), (MAMBA, "scan")], ids=["attention", "scan"])
def test_nor_have_the_others(config, name):
    assert verdict(first(config, "bf16", name))["result"] == "race_free"
