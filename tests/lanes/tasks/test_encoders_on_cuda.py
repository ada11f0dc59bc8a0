"""The encoder and vision programs on the emulated GPU."""

import pytest
from cuda_rig import EVERYTHING, emulated
from embedders import FOLDERS, check_embedder, embedder
from encoder_goldens import (
    FAMILIES,
    assert_close,
    check_answer,
    check_embeddings,
    check_family,
    check_translation,
    check_vision,
    hidden_states,
    new_lane,
)


@pytest.fixture(autouse=True)
def gpu():
    with emulated():
        yield


def test_bert_packs_texts_and_leaves_their_rows_on_the_device():
    lane = new_lane("bert", "cuda", device_results=True)
    check_embeddings(lane)
    results = lane.call("encode", [([2, 3],), ([2, 5, 3],)])
    assert_close(results[1].numpy(), hidden_states()[3])


@pytest.mark.parametrize("case", FOLDERS if EVERYTHING else ["qwen3_embedding"])
def test_an_embedder(case):
    check_embedder(embedder(case, "cuda"), case)


@pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
@pytest.mark.parametrize("case", ["t5", "t5_flan"])
def test_t5(case):
    check_translation(new_lane(case, "cuda"), case)


@pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
def test_vision():
    check_vision(new_lane("qwen3_5_vision", "cuda"), "qwen3_5_vision")


@pytest.mark.skipif(not EVERYTHING, reason="set LANEC_TEST_ALL=1")
@pytest.mark.parametrize("case", FAMILIES)
def test_each_family_of_vision_models_in_chunks_shorter_than_an_image(case):
    lane = new_lane(case, "cuda", chunk=8)
    check_family(lane, case)
    check_answer(lane, case)
