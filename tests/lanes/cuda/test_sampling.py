"""Tokens that the device chooses, against the host's choices and the exact distribution."""

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import emulated, needs_emulator
from goldens import expected, golden_lane

import lanec

PROMPT = expected("llama")[0][:5].tolist()
SIZE, DRAWS = 2500, 320
LIKELY = [2400, 3, 1027, 77, 1500, 2051]  # some of them belong to one thread
LOGITS = np.random.default_rng(0).normal(-30, 1, SIZE).astype(np.float32)
LOGITS[LIKELY] = np.log([0.35, 0.25, 0.15, 0.1, 0.1, 0.05])
FIXED = f"""
tensor logits[{SIZE}]
tensor broken[400]
step decode(token, pos) {{ return logits + broken[pos] }}
"""


@pytest.fixture(autouse=True)
def gpu():
    with emulated() as counters:
        yield counters


def generated(lane, count, prompt=PROMPT, **options):
    generation = lane.generate(prompt, count, ignore_end=True, **options)
    list(generation)
    return generation.tokens


def fixed_lane(folder, broken_from=400):
    broken = np.where(np.arange(400) < broken_from, 0, np.nan).astype(np.float32)
    return compile_text(folder, FIXED, {"logits": LOGITS, "broken": broken}, target="cuda", context=400)


@pytest.mark.parametrize("penalty", [1, 1.7])
def test_greedy_tokens_are_the_interpreters(penalty):
    ours, theirs = (generated(golden_lane("llama", x), 43, repetition_penalty=penalty) for x in ("cuda", "numpy"))
    assert ours == theirs and len(ours) == 43


@needs_emulator
def test_the_host_waits_once_for_sixteen_tokens(gpu):
    lane = golden_lane("llama", "cuda")
    generation = lane.generate(PROMPT, 33, ignore_end=True)
    gpu.waits = gpu.graph_launches = gpu.bytes_received = 0
    list(generation)
    assert (gpu.graph_launches, gpu.waits) == (32, 1 + 2)
    assert gpu.bytes_received < 3 * 4 * lane.config["vocab_size"]  # only the prompt's logits


@needs_emulator
@pytest.mark.parametrize(
    ("options", "others", "passes"),
    [
        ({}, 0, 1 + 2),
        ({"temperature": 1e-4}, 0, 1 + 2),
        ({"temperature": 1e-4, "seed": 1}, 0, 33),  # its tokens must not depend on who else is running
        ({"logprobs": 0}, 0, 33),
        ({"logits_processors": [lambda ids, logits: logits]}, 0, 33),
        ({}, 1, 17 + 1),
    ],
)
def test_the_engine_runs_ahead_for_a_lone_request_that_allows_it(options, others, passes, tmp_path):
    with lanec.Engine(fixed_lane(tmp_path)) as engine:
        request = engine.submit([0], 33, **options)
        for _ in range(others):
            engine.submit([0], 17)
        assert (engine.wait(request).tokens, engine.stats()["passes"]) == ([LIKELY[0]] * 33, passes)


@pytest.mark.parametrize("case", ["llama", "mamba"])
def test_a_burst_that_passes_the_end_leaves_a_sound_prefix(case, monkeypatch):
    lane = golden_lane(case, "cuda")
    answer = generated(golden_lane(case, "numpy"), 30, repetition_penalty=9)
    cut = max(index for index in range(12, 27) if answer[index] not in answer[:index])
    monkeypatch.setitem(lane.config, "eos_token_id", answer[cut])
    with lanec.Engine(lane) as engine:
        assert engine.wait(PROMPT, 30, repetition_penalty=9).tokens == answer[:cut]
        later = engine.wait(PROMPT + answer[:cut], 3, ignore_end=True, repetition_penalty=9)
        assert later.tokens == answer[cut : cut + 3] and (later.cached_tokens >= 16 or not lane.truncates)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [35, 25, 15, 10, 10, 5]),
        ({"temperature": 0.5, "top_k": 3}, [35**2, 25**2, 15**2, 0, 0, 0]),
        ({"temperature": 1, "top_k": 4}, [35, 25, 15, 10, 10, 0]),  # a tie with the last is kept
        ({"temperature": 1, "top_p": 0.5}, [35, 25, 0, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [35, 25, 0, 0, 0, 0]),  # of the three's weight
        ({"temperature": 1, "min_p": 0.4}, [35, 25, 15, 0, 0, 0]),
        ({"temperature": 1, "top_p": 1e-8}, [1, 0, 0, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(options, weights, tmp_path):
    count = 64 if "top_k" in options else DRAWS
    counts = np.bincount(generated(fixed_lane(tmp_path), count, [0], seed=1, **options), minlength=SIZE)[LIKELY]
    mean = count * np.array(weights) / sum(weights)
    assert counts.sum() == count and ((counts > 0) == (mean > 0)).all()
    assert (np.abs(counts - mean) <= 3.5 * np.sqrt(mean * (1 - mean / count))).all()


def test_a_seed_repeats(tmp_path):
    lane = fixed_lane(tmp_path)
    first, again, other = (generated(lane, 34, [0], temperature=1, seed=seed) for seed in (5, 5, 6))
    assert first == again != other and first[1:17] != first[17:33]


def test_logits_that_are_not_finite_fail_at_their_own_token(tmp_path):
    generation = fixed_lane(tmp_path, broken_from=7).generate([0], 20)
    with pytest.raises(lanec.Error, match="is nan"):
        list(generation)
    assert generation.tokens == [LIKELY[0]] * 7
