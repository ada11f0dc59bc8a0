"""Tokens that the device chooses, against the host's choices and the exact distribution."""

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import emulated, needs_emulator
from goldens import expected, golden_lane
from small_lanes import COUNTER, run_all
from step_traffic import BATCHES, step_traffic, text_lane
from tiny_tokenizers import byte_level

import lanec
from lanec.codegen.abi import SAMPLED
from lanec.lanes.engine import chooser
from lanec.lanes.text import constraints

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
    generated(lane, 33, [0])  # a new pool of pinned buffers polls busy ones, which the stand-in driver counts as a wait
    generation = lane.generate(PROMPT, 33, ignore_end=True)
    gpu.waits = gpu.graph_launches = gpu.bytes_received = 0
    list(generation)
    assert (gpu.graph_launches, gpu.waits) == (32, 1 + 2)
    assert gpu.bytes_received == 33 * SAMPLED.size + 3 * 8  # and an error slot for each wait: no logits at all


@needs_emulator
@pytest.mark.parametrize("batch", BATCHES)
def test_a_decoding_step_brings_back_under_a_kilobyte_a_sequence(gpu, batch):
    pytest.importorskip("llguidance")
    traffic = step_traffic(gpu, text_lane(SIZE), batch)
    assert 0 < traffic.received < 100 and traffic.sent < 3072 / batch + 512 + SIZE / 8  # the last is a mask
    assert (traffic.graph_launches, traffic.other_launches, traffic.waits) == (1, 0, 1)


@needs_emulator
def test_only_a_request_with_a_processor_brings_back_its_logits(gpu):
    traffic = step_traffic(gpu, text_lane(SIZE), 8, [{}] * 3 + [{"logits_processors": [lambda _, x: x]}] + [{}] * 4)
    assert 4 * SIZE < 8 * traffic.received < 4 * SIZE + 800 and (traffic.graph_launches, traffic.waits) == (1, 1)


@needs_emulator
@pytest.mark.parametrize(
    ("options", "others", "passes"),
    [
        ({}, 0, 1 + 2),
        ({"temperature": 1e-4}, 0, 1 + 2),
        ({"temperature": 1e-4, "seed": 1}, 0, 1 + 2),
        ({"logprobs": 0, "presence_penalty": 0.1}, 0, 1 + 2),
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


# Its logits depend only on the last token and the position, so no batch changes their bits. Token 9 makes them NaN.
CHAIN = """
tensor table[300, 300]
tensor seen[context]
step decode(token, pos) {
  seen[pos] := token
  return table[token] + f32(arange(300) == pos % 7) * (1 + sum(seen) * 0)
}
"""
PREFILL = "step prefill(tokens[n], pos) { return table[tokens[n - 1]] + 20 * f32(arange(300) == 77) }"
BUSY = {"temperature": 1.5, "top_k": 6, "top_p": 0.9, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "seed": 3}


def chain_lane(folder, target="cuda", text=CHAIN, **options):
    table = np.random.default_rng(0).normal(0, 1, (300, 300)).astype(np.float32)
    table[:, 40:44] += 5  # so that the text repeats itself
    table[:, 9], table[9] = -np.inf, np.nan
    lane = compile_text(folder, text, {"table": table}, target=target, context=96, **options)
    lane.optional_tokenizer = byte_level()
    return lane


def assert_same_logprobs(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine and [mine.token, *dict(mine.top)]) == (other and [other.token, *dict(other.top)])
        if mine:
            values = ([x.logprob, *dict(x.top).values()] for x in (mine, other))
            np.testing.assert_allclose(*values, rtol=0, atol=1e-5)


@pytest.mark.parametrize("grammar", [None, "start: /[a-c]{70}/"])
def test_a_seeds_tokens_depend_on_no_batch_burst_draft_or_preemption(grammar, tmp_path, monkeypatch):
    if grammar:
        pytest.importorskip("llguidance")
    monkeypatch.setattr(chooser, "MOST_RECENT", 20)
    monkeypatch.setattr(constraints, "QUICK_MASK", 1)
    lane, options = chain_lane(tmp_path, memory="1MiB"), BUSY | {"grammar": grammar}
    wanted = generated(lane, 50, [40, 41], **options)
    job, other = ([40, 41], 50, options), ([5] * 20, 40, {"temperature": 1, "logprobs": 1})
    assert len(wanted) == 50 and len(set(wanted)) > 2
    assert generated(lane, 50, [40, 41], **options, sequence=lane.sequence()) == wanted

    (request,), stats = run_all(lane, [job], speculate=chain_lane(tmp_path))
    assert request.tokens == wanted and (grammar or stats["guessed_tokens"] > stats["accepted_tokens"] > 0)
    (_, request), stats = run_all(lane, [other, job], speculate="lookup")
    assert request.tokens == wanted and stats["guessed_tokens"] > stats["accepted_tokens"] > 0
    lane.budget.limit = lane.budget.used + 3 * lane.backend.plan.state.page_bytes
    (_, request), stats = run_all(lane, [other, job], prefix_cache=False)
    assert request.tokens == wanted and stats["preemptions"] > 0


def test_each_request_of_a_batch_gets_what_the_host_gives(tmp_path):
    pytest.importorskip("llguidance")
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.4, "frequency_penalty": 0.7, "logit_bias": {7: 4}}
    requests = [
        penalties | {"logprobs": 3},
        {"json_schema": {"enum": ["sky", "sea"]}, "logprobs": 2},
        {"prompt_logprobs": 2},
        {"prompt_logprobs": 0, "logits_processors": [lambda ids, logits: np.roll(logits, ids[-1] % 3)]},
        {"beams": 3},
        {"beams": 2, "logits_processors": [lambda ids, logits: np.roll(logits, 1)]},
        penalties | {"speculate": "lookup"},
    ]
    jobs = [([20 + n, 41, 42, 40, 41], 20, options) for n, options in enumerate(requests)]
    jobs.append(([3, 4, 5], 0, {"prompt_logprobs": 1}))
    lane = chain_lane(tmp_path)
    (ours, _), (theirs, _) = run_all(lane, jobs), run_all(chain_lane(tmp_path, "numpy"), jobs)
    for (prompt, count, options), request, wanted in zip(jobs, ours, theirs, strict=True):
        list(generation := lane.generate(prompt, count, **options))
        for found in (request, generation):
            assert (found.tokens, found.finish) == (wanted.tokens, wanted.finish) and found.finish != "error"
            assert_same_logprobs(found.logprobs + found.prompt_logprobs, wanted.logprobs + wanted.prompt_logprobs)


def test_a_programs_own_prefill_is_sampled_too(tmp_path):
    ours, theirs = (chain_lane(tmp_path, x, CHAIN + PREFILL, chunk=2) for x in ("cuda", "numpy"))
    assert generated(ours, 4) == generated(theirs, 4) and generated(ours, 1) == [77]


def test_an_error_fails_only_its_own_request_with_the_hosts_message(tmp_path):
    pytest.importorskip("llguidance")
    jobs = [
        ([9], 4, {}),
        ([3], 4, {}),
        ([9, 3], 4, {"prompt_logprobs": 2}),
        ([9], 4, {"beams": 2}),
        ([3], 4, {"grammar": "start: <[9]>"}),  # it allows only a token of -inf
        ([3], 4, {"grammar": 'start: "a" <[1]> "b"'}),
    ]
    lanes = [chain_lane(tmp_path, target) for target in ("cuda", "numpy")]
    ours, theirs = ([(x.tokens, str(x.error)) for x in run_all(lane, jobs)[0]] for lane in lanes)
    assert ours == theirs and [error == "None" for _, error in ours] == [False, True, False, False, False, False]


def test_a_check_that_fails_within_a_burst_fails_at_its_own_token(tmp_path):
    lane = compile_text(tmp_path, COUNTER, {}, target="cuda", context=32)
    assert generated(lane, 7, [0]) == [1, 2, 3, 4, 5, 6, 7]
    generation = lane.generate([0], 20)
    with pytest.raises(lanec.Error, match="seven is unlucky"):
        list(generation)
    assert generation.tokens == [1, 2, 3, 4, 5, 6, 7]


@needs_emulator
def test_a_request_whose_penalties_do_not_fit_the_device_fails_alone(tmp_path, monkeypatch):
    lane = chain_lane(tmp_path)
    memory = lane.backend._memory
    monkeypatch.setattr(memory, "holding", lambda data, purpose: memory.allocate(1 << 40, purpose))
    with lanec.Engine(lane) as engine:
        large, small = engine.submit([3], 4, repetition_penalty=2), engine.submit([3], 4)
        for _ in range(20):
            engine.step()
        assert (small.finish, large.finish) == ("length", "error") and "a request's penalties" in str(large.error)
