"""A verifier that is not ours reads the real compiler's PTX. `python -m bench.gpu_races` takes every kernel."""

import pytest
from cuda_rig import needs_nvrtc

pytest.importorskip("sentryward", reason="the `bench` group is not installed")

from bench.gpu_races import LLAMA, MAMBA, ROWS, cases, verdict

pytestmark = needs_nvrtc


def first(config, format, name):
    return next(case for case in cases(config, format, ROWS) if case.launch.function.name.endswith(name))


@pytest.mark.parametrize(
    ("name", "format", "header"),
    [
        ("attention_decode", "bf16", "attention_decode.cuh"),
    ],
)
def test_a_kernel_has_no_race_until_its_barriers_go(name, format, header):
    case = first(LLAMA, format, name)
    assert verdict(case)["result"] == "race_free"
    assert verdict(case, (header, r"__syncthreads\(\);", ""))["result"] == "potential_race"


def test_nor_has_a_scan():
    assert verdict(first(MAMBA, "bf16", "scan"))["result"] == "race_free"
