"""What NVIDIA's compiler makes of the matmuls for one row, at Llama's shapes."""

from importlib.metadata import distributions
from itertools import product

import pytest
from cuda_rig import EVERYTHING, needs_nvrtc

from bench.gpu_static import PROCESSORS, matmul_kernels

pytestmark = [
    needs_nvrtc,
    pytest.mark.skipif(not [*distributions(name="nvidia-cuda-nvdisasm")], reason="the `bench` group is not installed"),
]

INSTRUCTIONS = {"bf16": None, "q8_0": 2, "q4_0": 1.5, "q4_k": 2, "q6_k": 2.5}  # for each weight, at the most
BUILDS = [*product(("1b", "8b"), INSTRUCTIONS, ("sm_90", "sm_89"))] if EVERYTHING else [("1b", "q4_k", "sm_90")]


@pytest.mark.parametrize(("shape", "format", "arch"), BUILDS)
def test_one_row_fills_an_h100_and_leaves_room_for_the_next_kernel(shape, format, arch):
    kernels = [x for x in matmul_kernels(shape, format, arch) if x["rows"] == 1]
    assert len(kernels) >= 5
    for x in kernels:
        assert x["blocks"] >= PROCESSORS and x["spills"] == x["stack"] == 0, x
        assert x["registers"] <= 64 or arch != "sm_90", x
        assert not INSTRUCTIONS[format] or x["instructions"] <= INSTRUCTIONS[format] * x["weights"], x
