"""The engine under LongRoPE, whose factors change when a sequence passes its trained length."""

import numpy as np
import pytest
from goldens import expected, golden_config, golden_lane
from small_lanes import alone, run_all

import lanec

TOKENS, LOGITS = expected("phi3_long")
TRAINED = golden_config("phi3_long")["original_max_position_embeddings"]


@pytest.fixture(scope="module")
def lane():
    return golden_lane("phi3_long", "cpu", chunk=7, threads=1)


@pytest.mark.parametrize("speculates", [False, True])
def test_tokens_are_a_plain_generations(lane, speculates):
    for length in range(TRAINED - 9, TRAINED + 2):
        prompt = TOKENS[:length].tolist()
        [request], _ = run_all(lane, [(prompt, 12, {"logprobs": 0})], speculate=lane if speculates else None)
        assert request.tokens == alone(lane, prompt, 12)
        [plain], _ = run_all(lane, [(prompt, 12, {"logprobs": 0})])
        assert request.logprobs == plain.logprobs


def test_a_long_prompt_is_scored_as_in_one_pass(lane):
    [request], _ = run_all(lane, [(TOKENS, 0, {"prompt_logprobs": 0})])
    scores = LOGITS - np.logaddexp.reduce(LOGITS, axis=1, keepdims=True)
    theirs = scores[np.arange(len(TOKENS) - 1), TOKENS[1:]]
    np.testing.assert_allclose([entry.logprob for entry in request.prompt_logprobs[1:]], theirs, atol=1e-4)


def test_a_prefix_is_reused_only_on_its_own_side(lane):
    with lanec.Engine(lane) as engine:
        requests = [engine.wait(TOKENS[:length], 1, ignore_end=True) for length in (20, 21, 40, 39, 20)]
    assert [request.cached_tokens for request in requests] == [0, 16, 0, 32, 0]
    assert requests[2].tokens == [LOGITS[39].argmax()] and requests[4].tokens == requests[0].tokens
