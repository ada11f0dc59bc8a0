"""Drafts are on by default. They change nothing that a caller can see, and are as long as pays."""

import gc
from itertools import islice

import numpy as np
import pytest
from compiling import compile_text
from small_lanes import KINDS, alone, drain, run_all, small_lane, state_of, tokens

import lanec
from lanec.lanes.backends.budget import Budget
from lanec.lanes.engine import speculation
from lanec.lanes.engine.drafters import LookupDrafter
from lanec.lanes.engine.speculation import Speculation

every_kind = pytest.mark.parametrize("kind", KINDS)
FEW = {"logit_bias": {4: 50, 5: 47}, "temperature": 1.0, "seed": 3}  # long runs of one token, with surprises
PROMPT = tokens(6) * 4


def generate(lane, count, **options):
    return lane.generate(PROMPT, count, ignore_end=True, **FEW | options)


def step(generation):
    """These lanes have no tokenizer, and so no pieces to wait for."""
    count = len(generation.tokens)
    generation._run_until(lambda: len(generation.tokens) > count)


def accepted(generation):
    return generation._loop.counts["accepted_tokens"]


@every_kind
def test_a_caller_sees_the_same_at_every_token(kind):
    lane, views = small_lane(kind), []
    for speculate in ("auto", None):
        seen, sequence = [], lane.sequence()

        def processor(ids, logits, seen=seen, sequence=sequence):
            seen.append((ids, logits.tobytes(), sequence.pos))
            return logits + len(seen) % 3 * (np.arange(len(logits)) == 5)

        options = {"logits_processors": [processor], "logprobs": 2, "frequency_penalty": 0.01, "sequence": sequence}
        with generate(lane, 200, speculate=speculate, **options) as generation:
            for count in range(1, 91):
                step(generation)
                seen.append((sequence.tokens, list(generation.tokens), count % 17 or state_of(sequence.fork())))
        assert bool(accepted(generation)) == bool(speculate)
        views.append((seen, generation.logprobs, sequence.tokens, state_of(sequence), lane.usage()))
        sequence.close()
    assert views[0] == views[1]


@every_kind
def test_up_to_the_contexts_end(kind):
    lane = small_lane(kind)
    ours, plain = (lane.generate([4] * 500, ignore_end=True, speculate=x, **FEW) for x in (True, False))
    list(ours), list(plain)
    assert (ours.tokens, ours.finish) == (plain.tokens, "context") and accepted(ours) > 50 > accepted(plain) == 0


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
def test_a_budget_that_just_holds_the_requests_without_drafts(kind, monkeypatch):
    lane = small_lane(kind)
    layout, wanted = lane.backend.plan.state, alone(lane, PROMPT, 40, **FEW)
    gc.collect()
    monkeypatch.setattr(lane.budget, "limit", lane.budget.used + 2 * (layout.dense_bytes + 2 * layout.page_bytes))
    requests, stats = run_all(lane, [(PROMPT, 40, FEW)] * 2, prefix_cache=False)
    assert [request.tokens for request in requests] == [wanted] * 2 and stats["preemptions"] == 0


def test_no_draft_takes_memory_that_another_lane_may_need(monkeypatch):
    lane, other = small_lane("attention"), Budget()
    monkeypatch.setattr(lane.budget, "others", [other])
    monkeypatch.setattr(lane.budget, "evict", lane.budget.evict)  # the engine replaces it
    for used, drafts in ((0, True), (lane.budget.limit // 2, False)):
        other.used = used
        assert bool(run_all(lane, [(PROMPT, 30, FEW)])[1]["guessed_tokens"]) == drafts


@pytest.mark.parametrize(("kind", "call", "argument"), [("attention", "reserve", 9), ("hybrid", "prefill", PROMPT)])
def test_a_paused_generation_gives_up_its_drafts_memory(kind, call, argument, monkeypatch):
    lane, options = small_lane(kind), {"logit_bias": {4: 99}}
    layout, generation = lane.backend.plan.state, generate(lane, 100, **options)
    gc.collect()
    used = lane.budget.used
    while lane.budget.used - used <= (needed := layout.dense_bytes + layout.page_bytes):
        step(generation)
    assert len(PROMPT + generation.tokens) < 32  # so the draft holds the rest
    with monkeypatch.context() as patch, lane.sequence() as other:
        patch.setattr(lane.budget, "limit", used + 2 * needed)
        getattr(other, call)(argument)
    list(generation)
    assert generation.tokens == [4] * 100


def test_a_wrong_draft_does_not_widen_the_cache(tmp_path):
    text = """tensor query[1, 32]
    tensor keys[context, 1, 32]
    step decode(token, pos) {
      keys[pos] := zeros([1, 32]) + where(token == 9 and pos > 30, 1e6, 0.1 * token)
      return f32(arange(32) == where(pos < 38, (token + 1) % 10, 8)) + attention(query, keys, keys, pos)[0]
    }"""
    lane, failed = compile_text(tmp_path, text, target="cpu", context=64, config={"dtype": "float16"}), []
    with lanec.Engine(lane) as engine:
        apart = engine._loop._run_apart
        engine._loop._run_apart = lambda *args: failed.append(apart(*args))
        assert engine.wait([0], 40, ignore_end=True).tokens == [n % 10 for n in range(1, 39)] + [8] * 2
    assert failed and not lane.widened


def test_a_callers_sequence_that_was_called_out_of_order_gets_no_draft():
    lane, results = small_lane("attention"), []
    for speculate in ("auto", None):
        with lane.sequence() as sequence:
            sequence.call("decode", 3, 60)
            results.append((alone(lane, PROMPT, 30, sequence=sequence, speculate=speculate, **FEW), state_of(sequence)))
    assert results[0] == results[1]


def test_a_callers_sequence_has_the_intermediates_of_its_last_token():
    lane = small_lane("attention", capture=("*.0.*",))
    with lane.sequence() as ours, lane.sequence() as plain:
        generation = generate(lane, 40, sequence=ours)
        plain.prefill(PROMPT)
        for _ in range(40):
            step(generation)
            plain.decode(generation.tokens[-1])
            np.testing.assert_equal(ours.captured, plain.captured)
        assert plain.captured and alone(lane, PROMPT, 40, speculate="auto", **FEW) == generation.tokens


def test_lookup_follows_the_longest_match_and_learns_unchecked():
    drafter, text = LookupDrafter(), [1, 2, 3, 4, 9, 3, 5, 1, 2, 3]
    assert next(drafter.chances(None, text)) and drafter.draft(None, text, 3) == [4, 9, 3]
    assert not list(drafter.chances(None, [*text, 7]))
    copying, surprising = LookupDrafter(), LookupDrafter()
    copied = list(range(100)) + list(range(60))
    surprised = [token for n in range(100, 140) for token in (n, 1, 2, 3)]
    for end in range(1, 161):
        chances = copying.chances(None, copied[:end]), surprising.chances(None, surprised[:end])
    assert min(islice(chances[0], 40)) > 0.98 and next(chances[1]) < 0.05


@pytest.fixture
def priced(monkeypatch, steady_drafts):
    """Sets what drafted rows add to a forward pass. Gives each pass's drafted rows."""

    def price(extra):
        def timed(self, batch, _):
            drafted.append(sum(len(task.draft) for task in batch))
            steady_drafts(self, batch, 1e9 * (1 + extra(drafted[-1])))

        drafted = []
        monkeypatch.setattr(Speculation, "timed", timed)
        return drafted

    return price


def test_drafts_are_as_long_as_pays_and_back_off_where_they_lose(priced):
    lane, jobs = small_lane("attention", chunk=512), [([4] * 30, 600, {"logit_bias": {4: 99}})]
    free = priced(lambda rows: rows / 50)
    run_all(lane, jobs)
    assert max(free) == 63 and len(free) < 25
    speculation._costs.clear()
    cliff = priced(lambda rows: rows / 50 if rows < 8 else rows)
    run_all(lane, jobs)
    assert max(set(cliff), key=cliff.count) == 7 and sum(rows > 7 for rows in cliff) <= 6  # each rung once
    speculation._costs.clear()
    dear = priced(lambda rows: 1.2 * rows)
    run_all(lane, jobs)
    assert 600 < len(dear) + 1.2 * sum(dear) < 660
    recovered = priced(lambda rows: rows / 50)
    run_all(lane, jobs)
    assert len(recovered) < 300


def test_a_full_batch_gives_its_spare_rows_to_the_likeliest_drafts(priced):
    lane, drafted = small_lane("attention"), priced(lambda rows: rows / 60)
    with lanec.Engine(lane) as engine:
        others = [engine.submit([n], 50, ignore_end=True, temperature=9, seed=n) for n in range(30)]
        copier = engine.submit([4] * 9, 150, ignore_end=True, logit_bias={4: 99})
        while not copier.finish:
            engine.step()
        assert not any(other.finish for other in others) and max(drafted) <= lane.chunk - 31
        drain(engine)


def test_real_timings_stop_a_draft_model_that_costs_as_much_as_it_saves(monkeypatch, steady_drafts):
    monkeypatch.setattr(Speculation, "timed", steady_drafts)
    lane = small_lane("attention")
    (request,), stats = run_all(lane, [([1], 200, {})], speculate=small_lane("attention", "numpy"))
    assert request.tokens == alone(lane, [1], 200) and stats["guessed_tokens"] < 40
