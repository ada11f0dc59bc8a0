"""Logits processors see every id so far, once for each token, whatever else the loop does."""

import itertools

import numpy as np
import pytest
from small_lanes import KINDS, VOCAB, alone, run_all, small_lane, tokens

import lanec


def no_recent_repeats(ids, logits):
    logits[ids[-5:]] = -np.inf
    return logits


def only(*allowed):
    return lambda ids, logits: np.where(np.isin(np.arange(len(logits)), allowed), logits, -np.inf)


def by_hand(lane, prompt, count, processors):
    ids = list(prompt)
    with lane.sequence() as sequence:
        for _ in range(count):
            logits = sequence.prefill(ids[sequence.pos :])
            for processor in processors:
                logits = processor(ids, logits)
            ids.append(int(logits.argmax()))
    return ids[len(prompt) :]


def test_they_apply_in_order_before_the_sampler_and_change_no_log_probability():
    lane, flip = small_lane("attention"), lambda ids, logits: logits[::-1]
    orders = [[flip, no_recent_repeats], [no_recent_repeats, flip]]
    answers = [alone(lane, [1, 2], 20, logits_processors=order) for order in orders]
    assert answers == [by_hand(lane, [1, 2], 20, order) for order in orders] and answers[0] != answers[1]
    assert set(alone(lane, [1], 30, temperature=9, logit_bias={9: 100}, logits_processors=[only(4, 5)])) == {4, 5}
    plain, processed = (lane.generate([1], 1, logprobs=3, logits_processors=x) for x in (None, [only(4)]))
    assert list(plain) == list(processed) and plain.logprobs[0].top == processed.logprobs[0].top


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("how", ["speculation", "preemption", "sequence"])
def test_each_call_has_the_ids_before_its_token(kind, how):
    lane, prompt, seen = small_lane(kind), tokens(90), []
    processors = [lambda ids, logits: seen.append(ids) or logits, only(1, 2, 3, 4, 5, 6, 7), no_recent_repeats]
    if how == "speculation":
        answer = alone(lane, prompt, 60, logits_processors=processors, speculate="lookup")
    elif how == "sequence":
        (sequence := lane.sequence()).prefill(prompt[:50])
        answer = alone(lane, prompt[50:], 60, logits_processors=processors, sequence=sequence, speculate=lane)
    else:
        layout = lane.backend.plan.state
        tight = small_lane(kind, memory=2 * layout.dense_bytes + (3 if kind == "windowed" else 7) * layout.page_bytes)
        jobs = [(tokens(90, 1), 60, {}), (tokens(9, 2), 60, {}), (prompt, 60, {"logits_processors": processors})]
        requests, stats = run_all(tight, jobs)
        answer = requests[-1].tokens
        assert stats["preemptions"] > 0
    assert seen == [prompt + answer[:count] for count in range(60)]
    assert answer == by_hand(lane, prompt, 60, processors[1:])


def test_beams_find_the_best_text_that_they_allow():
    lane, allowed = small_lane("hybrid"), (3, 9, 20)

    def distinct_neighbours(ids, logits):
        logits[ids[-1]] = -np.inf
        return logits

    def score(answer):
        rows = lane.sequence().prefill([1, *answer[:-1]], all_logits=True)
        return (rows - np.logaddexp.reduce(rows, axis=1, keepdims=True))[range(4), answer].sum()

    texts = [list(x) for x in itertools.product(allowed, repeat=4) if all(a != b for a, b in itertools.pairwise(x))]
    found = alone(lane, [1], 4, beams=len(texts), logits_processors=[only(*allowed), distinct_neighbours])
    assert found == max(texts, key=score)
    with pytest.raises(lanec.Error, match="every token of every beam"):
        alone(lane, [1], 4, beams=2, logits_processors=[only(3), distinct_neighbours])


def broken(ids, logits):
    raise KeyError("mine")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (broken, r"raised KeyError\('mine'\)"),
        (lambda ids, logits: None, "gave None"),
        (lambda ids, logits: logits[None], rf"gave the shape \[1, {VOCAB}\]"),
        (lambda ids, logits: logits > 0, "gave bool values"),
        (lambda ids, logits: logits * np.nan, "gave nan for token 0"),
        (only(), "forbids every token"),
    ],
)
def test_a_fault_fails_only_its_own_request(fault, cause):
    def sixth(ids, logits):
        return fault(ids, logits) if len(ids) == 6 else logits

    lane, options = small_lane("attention"), {"logits_processors": [lambda ids, logits: logits, sixth]}
    (bad, good), _ = run_all(lane, [([1], 9, options), ([2], 9, {})], speculate=lane)
    assert (bad.finish, bad.tokens, good.tokens) == ("error", alone(lane, [1], 5), alone(lane, [2], 9))
    with lane.sequence() as sequence:
        generation = lane.generate([1], 9, ignore_end=True, sequence=sequence, speculate=lane, **options)
        with pytest.raises(lanec.Error, match=rf"`logits_processors\[1\]` \(sixth\) {cause}") as caught:
            list(generation)
        assert sequence.tokens == [1, *generation.tokens] == [1, *bad.tokens]
    assert str(bad.error) == str(caught.value) and isinstance(caught.value.__cause__, KeyError) == (fault is broken)


@pytest.mark.parametrize("given", [broken, [3], "text"])
def test_they_are_a_list_of_functions(given):
    with pytest.raises(lanec.Error, match="must be a list of functions"):
        small_lane("attention").generate([1], logits_processors=given)
