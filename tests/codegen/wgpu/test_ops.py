"""Generated WGSL against the table of cases, the interpreter and transformers. LANEC_TEST_ALL=1 runs every one."""

import os
from pathlib import Path

import numpy as np
import pytest
from agreement import TOLERANCES, assert_agree, assert_agrees_on, assert_rows_agree, lane_for, outcomes
from branch_programs import mixture_of_depths
from cache_programs import FAST, SAMPLE, cache_program
from cases import CASES, CONTEXT
from compiling import as_list, compile_text
from encoder_goldens import check_embeddings, check_translation, check_vision, new_lane
from goldens import GOLDENS, check_golden, golden_lane
from random_programs import random_decode, random_steps
from tiny_whisper import WHISPER, check_logits

import lanec

pytestmark = pytest.mark.usefixtures("device")
EVERYTHING = os.environ.get("LANEC_TEST_ALL") == "1"
on_request = pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
CHOSEN = (
    "integer arithmetic",
    "comparisons and logic",
    "bitwise operators on i32",
    "top_k and take_along",
    "rfft",
    "convolution, pooling and einsum over rows",
    "reductions across rows",
    "joining rows",
    "a cache with a window and a score",
    "a block of keys that is wholly masked",
    "a score that indexes outside its table",
    "starting values",
    "writes of rows",
    "a failed call leaves the state as it was",
)
BY_NAME = {case.name: case for case in CASES if "i64" not in case.text}


@pytest.mark.parametrize("name", BY_NAME if EVERYTHING else CHOSEN)
def test_case(name, tmp_path):
    case = BY_NAME[name]
    sequence = compile_text(tmp_path, case.text, case.weights, context=CONTEXT, cache="f32", target="wgpu").sequence()
    case.check(lambda step, args: as_list(sequence.call(step, *args)))


@pytest.mark.parametrize("body", ["(n) { return i32(i64(n) * n >> 32) }", "(n: i64) { return n }"])
def test_64_bits_are_refused(body, tmp_path):
    with pytest.raises(lanec.Error, match="the `wgpu` target has no `i64`"):
        compile_text(tmp_path, f"step run{body}", target="wgpu")


@on_request
@pytest.mark.parametrize("name", GOLDENS)
def test_golden(name):
    if name in ("qwen4_exp", "qwen4_moe", "qwen4_moe_text"):
        pytest.skip("its n-grams are hashed in `i64`")
    check_golden(name, "wgpu")


@on_request
def test_encoders():
    check_embeddings(new_lane("bert", "wgpu"))
    check_translation(new_lane("t5_flan", "wgpu"), "t5_flan")
    check_vision(new_lane("qwen3_5_vision", "wgpu"), "qwen3_5_vision")


@on_request
def test_whisper():
    check_logits(lanec.compile(weights=WHISPER, target="wgpu", cache="f32"))


@on_request
def test_an_adapter_gives_the_logits_of_peft():
    folder = Path(__file__).parents[2] / "lanes" / "peft"
    sequence = golden_lane("llama_untied_biases", "wgpu", lora_rank=4).sequence()
    sequence.adapt(folder)
    np.testing.assert_allclose(sequence.prefill(range(20), True), np.load(folder / "logits.npy"), atol=1e-4)


@on_request
@pytest.mark.parametrize("seed", range(4))
def test_random_steps(seed, tmp_path):
    program = random_steps(seed, large=seed % 2 == 1, wide=False)
    expected = outcomes(lane_for(tmp_path, program, target="numpy"), program)
    assert_agree(outcomes(lane_for(tmp_path, program, target="wgpu"), program), expected, TOLERANCES["f32"])


@pytest.mark.parametrize("seed", range(6 if EVERYTHING else 1))
def test_random_decode(seed, tmp_path):
    program, cache = random_decode(seed, wide=False), list(TOLERANCES)[seed % 3]
    lane = lane_for(tmp_path, program, cache, target="wgpu")
    results = outcomes(lane, program)
    assert_agree(results, outcomes(lane_for(tmp_path, program, cache, target="numpy"), program), TOLERANCES[cache])
    assert_rows_agree(lane, program, results, TOLERANCES[cache])


def test_run_time_branches_give_the_same_results_with_nothing_skipped(tmp_path):
    program, wanted = mixture_of_depths()
    lane = lane_for(tmp_path, program, target="wgpu")
    assert any("computes both sides" in notice for notice in lane.backend.notices)
    np.testing.assert_allclose(lane.sequence().prefill(program.tokens, all_logits=True), wanted, atol=1e-4)


@pytest.mark.parametrize("part", range(9 if EVERYTHING else 1))
def test_each_way_to_use_a_cache(part, tmp_path):
    names = list(FAST)[part::9] if EVERYTHING else SAMPLE
    assert_agrees_on("wgpu", tmp_path, cache_program([FAST[name] for name in names], tokens=40), "f16")
