"""A seeded request gives the tokens of a plain generation, whatever else the engine does."""

import numpy as np
import pytest
from small_lanes import CHUNK, KINDS, alone, drain, run_all, small_lane, state_of, tokens

import lanec
from lanec.lanes.text.sampling import Sampler, Sampling

every_kind = pytest.mark.parametrize("kind", KINDS)
SAMPLINGS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.7, "top_k": 9, "repetition_penalty": 1.3, "seed": 2},
]


def crowd(count):
    return [(tokens([1, 90, 17, 130, 41][n % 5], n), 30 + 11 * (n % 4), SAMPLINGS[n % 3]) for n in range(count)]


def assert_as_alone(lane, jobs, requests):
    assert [request.error for request in requests] == [None] * len(jobs)
    assert [request.tokens for request in requests] == [alone(lane, ids, count, **rest) for ids, count, rest in jobs]


@every_kind
def test_a_plain_generation_samples_each_token_from_the_last_ones_logits(kind):
    for prompt, count, sampling in crowd(3):
        sampler, sequence = Sampler(Sampling(**sampling), prompt), small_lane(kind).sequence()
        ids = [sampler.sample(sequence.prefill(prompt))]
        while len(ids) < count:
            ids.append(sampler.sample(sequence.decode(ids[-1])))
        assert alone(small_lane(kind), prompt, count, **sampling) == ids


@every_kind
def test_in_a_crowd(kind):
    lane, jobs = small_lane(kind), crowd(12)
    requests, stats = run_all(lane, jobs, max_batch=8)
    assert_as_alone(lane, jobs, requests)
    assert stats["generated_tokens"] == sum(count for _, count, _ in jobs) > 3 * stats["passes"]


@every_kind
@pytest.mark.parametrize("speculate", [None, "lookup"])
def test_after_preemption(kind, speculate):
    layout, jobs = small_lane(kind).backend.plan.state, crowd(10)
    lane = small_lane(kind, memory=3 * layout.dense_bytes + (4 if kind == "windowed" else 8) * layout.page_bytes)
    requests, stats = run_all(lane, jobs, speculate=speculate)
    assert_as_alone(small_lane(kind), jobs, requests)
    assert stats["preemptions"] > 0


@every_kind
def test_on_a_second_turn_whose_template_writes_the_answer_otherwise(kind):
    lane, first = small_lane(kind), tokens(300)
    with lanec.Engine(lane) as engine:
        answer = engine.wait(first, 90, ignore_end=True).tokens
        exact, rewritten = first + answer + tokens(9, 1), first[:-3] + tokens(20, 2)
        for prompt, least in ((exact, 384), (rewritten, 288)):
            request = engine.wait(prompt, 12, ignore_end=True, **SAMPLINGS[1])
            assert request.cached_tokens >= least
            assert request.tokens == alone(lane, prompt, 12, **SAMPLINGS[1])


@every_kind
def test_with_a_shared_beginning(kind):
    lane = small_lane(kind)
    jobs = [(tokens(150) + tokens(100, 1 + n), 6, SAMPLINGS[n % 3]) for n in range(4)]
    requests, _ = run_all(lane, jobs)
    assert_as_alone(lane, jobs, requests)
    assert requests[-1].cached_tokens == 144
    assert run_all(lane, jobs, prefix_cache=False)[1]["cached_tokens"] == 0


@every_kind
def test_equal_prompts_that_arrive_together_are_computed_once(kind):
    lane, jobs = small_lane(kind, chunk=512), [(tokens(100), 4, {"temperature": 1, "seed": n}) for n in range(3)]
    requests, _ = run_all(lane, jobs)
    assert_as_alone(lane, jobs, requests)
    assert min(request.cached_tokens for request in requests[1:]) >= 80


@every_kind
@pytest.mark.parametrize("draft", ["lookup", "itself", "another"])
def test_with_speculation(kind, draft):
    lane = small_lane(kind)
    another = small_lane("attention" if kind == "recurrent" else "recurrent")
    speculate = {"lookup": "lookup", "itself": lane, "another": another}[draft]
    few = {"logit_bias": {4: 50, 5: 50}}  # so that the text repeats itself
    jobs = [(tokens(6, n) * 4, 250, sampling) for n, sampling in enumerate([{}, few, few | SAMPLINGS[1]])]
    requests, stats = run_all(lane, jobs, speculate=speculate)
    assert_as_alone(lane, jobs, requests)
    assert stats["accepted_tokens"] < stats["guessed_tokens"]
    assert draft == "another" or stats["accepted_tokens"] > 0


@every_kind
def test_without_rescans_no_row_is_run_more_than_twice_and_no_pass_is_added(kind, monkeypatch):
    lane, rows = small_lane(kind), []
    run = lane.backend.run
    monkeypatch.setattr(lane.backend, "run", lambda *args: rows.append(len(args[1][0].args[0])) or run(*args))
    monkeypatch.setattr(lane, "replays_drafts", not lane.truncates)  # as on other targets
    draft = small_lane("attention" if kind == "recurrent" else "recurrent")
    _, stats = run_all(lane, [([1], 400, SAMPLINGS[1])], speculate=draft)
    assert len(rows) == stats["passes"] <= 400
    assert sum(rows) <= 400 + 2 * stats["guessed_tokens"]
    assert 0 < stats["guessed_tokens"] < 40  # it backs off


@every_kind
def test_all_at_once_under_a_tight_budget_with_cancellations(kind):
    layout, random = small_lane(kind).backend.plan.state, np.random.default_rng(7)
    limit = 7 * layout.dense_bytes + 11 * layout.page_bytes
    lane, texts, jobs = small_lane(kind, memory=limit), [[1]], {}
    with lanec.Engine(lane, max_batch=5, speculate="lookup") as engine:
        while len(jobs) < 150 or engine.busy:
            if len(jobs) < 150 and random.random() < 0.2:
                earlier = texts[random.integers(len(texts))][: random.integers(400)][:150]
                prompt = earlier + tokens(random.integers(1, 50), len(jobs))
                options = SAMPLINGS[len(jobs) % 3] | {"logit_bias": {4: 50, 5: 50} if len(jobs) % 2 else None}
                jobs[engine.submit(prompt, int(random.integers(1, 50)), ignore_end=True, **options)] = prompt, options
            if jobs and random.random() < 0.05:
                engine.cancel(random.choice(list(jobs)[-6:]))
            texts += [jobs[u.request][0] + u.request.tokens for u in engine.step() if u.finish]
            assert engine.stats()["state_bytes"] <= limit
        stats = engine.stats()
    assert lane.backend.usage() == (0, 0)
    assert {request.finish for request in jobs} == {"length", "cancelled"}
    assert min(stats["prefix_hits"], stats["accepted_tokens"]) > 0
    for request, (prompt, options) in jobs.items():
        assert request.tokens == alone(small_lane(kind), prompt, len(request.tokens), **options)


def test_a_long_prompt_does_not_hold_up_decoding():
    with lanec.Engine(small_lane("attention")) as engine:
        early = engine.submit([1], 30, ignore_end=True)
        engine.step()
        late = engine.submit(tokens(5 * (CHUNK - 1)), 1, ignore_end=True)
        assert [[update.request for update in engine.step()] for _ in range(5)] == [[early]] * 4 + [[early, late]]
        drain(engine)


def test_a_request_that_can_never_fit_fails_and_the_rest_go_on():
    lane = small_lane("attention", memory=3 * small_lane("attention").backend.plan.state.page_bytes)
    requests, _ = run_all(lane, [(tokens(count, count), 20, {}) for count in (30, 200, 90, 50)])
    assert [request.finish for request in requests] == ["length", "error", "error", "length"]
    assert isinstance(requests[1].error, lanec.OutOfMemory)


def test_on_the_interpreter():
    lane, jobs = small_lane("hybrid", "numpy"), [(tokens(24) + tokens(3, n), 5, SAMPLINGS[n]) for n in range(3)]
    requests, stats = run_all(lane, jobs, max_batch=2, speculate=lane)
    assert_as_alone(lane, jobs, requests)
    assert stats["prefix_hits"] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_memory_that_a_long_request_used_shows_no_trace_of_it(kind, tmp_path):
    lane, prompt = small_lane(kind), tokens(5, 1)
    with lane.sequence() as sequence:
        sequence.prefill(prompt)
        sequence.save(tmp_path / "short")
        state, expected = state_of(sequence), alone(lane, prompt, 8)
    requests, _ = run_all(lane, [(tokens(400), 8, {}), (prompt, 8, {})], max_batch=1, prefix_cache=False)
    assert requests[1].tokens == expected
    run_all(lane, [(tokens(400), 8, {})])
    assert state_of(lane.restore(tmp_path / "short")) == state
