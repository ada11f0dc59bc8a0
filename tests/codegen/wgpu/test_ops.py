"""Generated WGSL against the table of cases, the interpreter and transformers. LANEC_TEST_WGPU=all runs every one."""

import os

import pytest
from agreement import TOLERANCES, assert_agree, assert_rows_agree, lane_for, outcomes
from cases import CASES, CONTEXT
from compiling import as_list, compile_text
from goldens import GOLDENS, check_golden
from random_programs import random_decode, random_steps

pytestmark = pytest.mark.usefixtures("device")
EVERYTHING = os.environ.get("LANEC_TEST_WGPU") == "all"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, tmp_path):
    sequence = compile_text(tmp_path, case.text, case.weights, context=CONTEXT, cache="f32", target="wgpu").sequence()
    case.check(lambda step, args: as_list(sequence.call(step, *args)))


@pytest.mark.parametrize("name", GOLDENS if EVERYTHING else ["llama"])
def test_golden(name):
    check_golden(name, "wgpu")


@pytest.mark.parametrize("seed", range(4 if EVERYTHING else 0))
def test_random_steps(seed, tmp_path):
    program = random_steps(seed, large=seed % 2 == 1)
    expected = outcomes(lane_for(tmp_path, program, target="numpy"), program)
    assert_agree(outcomes(lane_for(tmp_path, program, target="wgpu"), program), expected, TOLERANCES["f32"])


@pytest.mark.parametrize("seed", range(6 if EVERYTHING else 0))
def test_random_decode(seed, tmp_path):
    program, cache = random_decode(seed), list(TOLERANCES)[seed % 3]
    lane = lane_for(tmp_path, program, cache, target="wgpu")
    results = outcomes(lane, program)
    assert_agree(results, outcomes(lane_for(tmp_path, program, cache, target="numpy"), program), TOLERANCES[cache])
    assert_rows_agree(lane, program, results, TOLERANCES[cache])
