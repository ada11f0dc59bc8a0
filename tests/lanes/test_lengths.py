"""`longer_than`, through LongRoPE: a sequence has what one forward pass over all of its tokens gives."""

from pathlib import Path

import numpy as np
import pytest
from goldens import expected, golden_config, golden_lane
from small_lanes import alone, state_of

import lanec

TOKENS, LONG = expected("phi3_long")
TRAINED = golden_config("phi3_long")["original_max_position_embeddings"]


@pytest.fixture(scope="module", params=["cpu", "numpy"])
def lane(request):
    return golden_lane("phi3_long", request.param, chunk=7, threads=1)


@pytest.fixture(scope="module")
def short():
    """The logits under the short factors, which the `phi3_short` golden holds against transformers."""
    logits = golden_lane("phi3_long", "numpy", context=TRAINED).sequence().prefill(TOKENS[:TRAINED], all_logits=True)
    assert abs(logits - LONG[:TRAINED]).max() > 0.1
    return logits


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)


def test_one_call_takes_the_factors_of_its_end(lane, short):
    close(lane.sequence().prefill(TOKENS[:TRAINED], all_logits=True), short)
    close(lane.sequence().prefill(TOKENS[: TRAINED + 1], all_logits=True), LONG[: TRAINED + 1])


def test_decoding_changes_factors_and_a_rollback_changes_back(lane, short):
    sequence = lane.sequence()
    close([sequence.decode(token) for token in TOKENS], [*short, *LONG[TRAINED:]])
    other, straight = sequence.fork(), lane.sequence()
    assert sequence.cheap_rollback(3) == 0
    sequence.rollback(3)
    straight.prefill(TOKENS[:3])
    assert state_of(sequence) == state_of(straight)
    other.rollback(TRAINED + 2)
    close(lane.decode([sequence, other], TOKENS[[3, TRAINED + 2]]), [short[3], LONG[TRAINED + 2]])


def test_a_failed_call_past_the_threshold_changes_nothing(lane, short):
    sequence = lane.sequence()
    sequence.prefill(TOKENS[:4])
    with pytest.raises(lanec.Error, match="index"):
        sequence.prefill([*TOKENS[4:], 9999])
    close(sequence.decode(TOKENS[4]), short[4])


@pytest.mark.parametrize(("count", "length"), [(4, 0), (4, 40), (TRAINED, 0), (TRAINED + 3, 0)])
def test_a_saved_sequence_goes_on(lane, short, count, length, tmp_path):
    sequence = lane.sequence()
    sequence.expect(length)
    sequence.prefill(TOKENS[:count])
    sequence.save(tmp_path / "s")
    close(lane.restore(tmp_path / "s").decode(TOKENS[count]), (short if count < TRAINED else LONG)[count])


@pytest.mark.parametrize("context", [TRAINED, 48])
def test_a_short_sequence_that_was_saved_under_the_long_factors_is_computed_again(short, context):
    path = Path(__file__).with_name("saved") / "version-1-longrope.safetensors"  # of 5 tokens; never made again
    close(golden_lane("phi3_long", "numpy", context=context).restore(path).decode(TOKENS[5]), short[5])


def test_a_generation_has_the_tokens_of_whole_forward_passes(lane):
    ids = TOKENS[: TRAINED - 4].tolist()
    made = alone(lane, ids, 8)
    assert made == [int(lane.sequence().prefill(ids + made[:count]).argmax()) for count in range(8)]
