"""Every way to use a cache, on the emulator or on a real GPU."""

import pytest
from agreement import TOLERANCES, assert_agrees_on
from cache_programs import FAST, SAMPLE, SLOW, cache_program
from cuda_rig import EVERYTHING, emulated
from random_caches import random_caches


@pytest.mark.parametrize("part", range(9 if EVERYTHING else 1))
def test_each_kind(part, tmp_path):
    bodies = list((FAST | SLOW).values())[part::9] if EVERYTHING else [FAST[name] for name in SAMPLE]
    with emulated(seed=part):
        assert_agrees_on("cuda", tmp_path, cache_program(bodies, tokens=40), ("f16", "f32", "q8_0")[part % 3])


@pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
@pytest.mark.parametrize("seed", range(6))
def test_random_ones(seed, tmp_path):
    with emulated(seed=seed):
        assert_agrees_on("cuda", tmp_path, random_caches(seed), list(TOLERANCES)[seed % 3])
