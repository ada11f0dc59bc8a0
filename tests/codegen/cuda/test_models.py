"""The bundled programs give transformers' logits on the `cuda` target."""

import numpy as np
import pytest
from cuda_rig import EVERYTHING, emulated, run_sanitized
from goldens import GOLDENS, check_golden, expected, golden_lane

SOME = ["llama", "gpt_oss", "qwen3_next", "mamba2"]  # dense; experts, windows and sinks; two kinds of scan


@pytest.mark.parametrize("case", GOLDENS if EVERYTHING else SOME)
def test_a_checkpoint_matches_transformers(case):
    with emulated(seed=GOLDENS.index(case)):
        check_golden(case, "cuda")


@pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
@pytest.mark.parametrize("part", range(4))
def test_each_does_under_the_sanitizers(part):
    run_sanitized(*(f"{__file__}::test_a_checkpoint_matches_transformers[{case}]" for case in GOLDENS[part::4]))


@pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
def test_an_authored_prefill_on_the_oldest_architecture():
    tokens, logits = expected("llama")
    with emulated("sm_75"):
        sequence = golden_lane("llama", "cuda", program="prefill").sequence()
        for start, end in [(0, 1), (1, 22), (22, 40)]:
            np.testing.assert_allclose(sequence.prefill(tokens[start:end]), logits[end - 1], rtol=0, atol=1e-4)
