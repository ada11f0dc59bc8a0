"""Each family of vision models gives transformers' tokens and logits, from the text and the pixels on."""

import numpy as np
import pytest
from encoder_goldens import (
    FAMILIES,
    assert_close,
    check_answer,
    check_family,
    expected,
    new_lane,
    pictures,
    shared_lane,
)
from goldens import EVERYTHING

import lanec
from lanec.lanes.engine.prompts import Start, prepare_prompt
from lanec.lanes.tasks.image_cells import filling_tokens, within_edges

pytest.importorskip("PIL")
BLOCKS = "gemma3_vision"  # its image tokens see each other
QUICK = (BLOCKS, "mistral3_vision")
GOLDEN = expected(BLOCKS)
TEXT, TOKENS = str(GOLDEN["text"]), GOLDEN["tokens"]
FIRST_IMAGE = TOKENS.tolist().index(66)


def opened(lane):
    return Start(calls=prepare_prompt(lane, TEXT, True, pictures(BLOCKS), begun=False).calls).sequence(lane)


@pytest.mark.parametrize("case", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES])
def test_tokens_and_logits_match_transformers(case):
    check_family(shared_lane(case, "numpy"), case)


@pytest.mark.slow
@pytest.mark.parametrize("case", FAMILIES if EVERYTHING else ["gemma4_moe_vision", "qwen3_vl_vision"])
def test_the_cpu_answers_as_transformers_does_in_chunks_shorter_than_an_image(case):
    lane = new_lane(case, "cpu", chunk=5)
    check_family(lane, case)
    check_answer(lane, case)


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_chunk_and_the_engine_keeps_images_whole():
    short, long = (new_lane(BLOCKS, "cpu", chunk=chunk) for chunk in (4, 64))
    np.testing.assert_array_equal(opened(short).prefill(TOKENS), opened(long).prefill(TOKENS))
    with lanec.Engine(short) as engine:
        for reuses in (False, True):
            images = [picture[::-1] for picture in pictures(BLOCKS)], pictures(BLOCKS), None
            requests = [engine.submit(TEXT, 8, raw=True, images=each, ignore_end=True) for each in images]
            while not all(request.finish for request in requests):
                engine.step()
            assert [request.finish for request in requests] == ["length"] * 3
            assert requests[1].tokens == GOLDEN["answer"].tolist()
            assert (requests[1].cached_tokens > 0) == reuses


def test_an_image_whose_tokens_see_each_other_is_never_cut():
    sequence = opened(shared_lane(BLOCKS, "numpy"))
    with pytest.raises(lanec.Error, match="in one `prefill`"):
        sequence.prefill(TOKENS[: FIRST_IMAGE + 3])
    with pytest.raises(lanec.Error, match="without `all_logits`"):
        sequence.prefill(TOKENS, all_logits=True)
    sequence.prefill(TOKENS)
    with pytest.raises(lanec.Error, match=f"roll back to {FIRST_IMAGE}"):
        sequence.rollback(FIRST_IMAGE + 3)
    assert sequence.cheap_rollback(FIRST_IMAGE + 3) <= FIRST_IMAGE
    sequence.rollback(FIRST_IMAGE)
    assert_close(sequence.prefill(TOKENS[FIRST_IMAGE:]), GOLDEN["logits"][-1])


def test_a_raw_prompt_without_places_gets_its_images_after_the_start_token():
    lane = shared_lane("mistral3_vision", "numpy")
    tokens = prepare_prompt(lane, "a", True, np.zeros((8, 8, 3), np.uint8), begun=False).tokens
    assert tokens == [1, 66, 66, 62, 66, 66, 63, 4]


def test_sizes_are_those_of_the_released_processors():
    """The cells that transformers' functions give, at the released checkpoints' settings."""
    sizes = [(640, 480), (4000, 3000), (30, 20), (3000, 16), (20, 3999)]
    assert [filling_tokens(size, 48, 280) for size in sizes] == [[19, 14], [19, 14], [20, 13], [229, 1], [1, 236]]
    assert [within_edges(size, 28, 1540, 1540) for size in sizes] == [[23, 18], [55, 42], [2, 1], [55, 1], [1, 55]]


@pytest.mark.parametrize(
    ("case", "config", "words"),
    [
        (BLOCKS, {"preprocessor.do_pan_and_scan": True}, "`preprocessor.do_pan_and_scan`"),
        (BLOCKS, {"preprocessor.size.height": 13}, "not whole cells of 4"),
        (BLOCKS, {"preprocessor.size.height": 8}, "must be 12 pixels square"),
        ("mistral3_vision", {"preprocessor.do_resize": False}, "18 × 13 is not whole cells"),
        ("gemma4_unified_vision", {"preprocessor.max_soft_tokens": 2**30}, "would be resized to"),
    ],
)
def test_a_preprocessor_that_cannot_be_followed_is_refused(case, config, words):
    with pytest.raises(lanec.Error, match=words):
        list(new_lane(case, "numpy", config=config).generate([1], 1, images=pictures(case)[0]))
