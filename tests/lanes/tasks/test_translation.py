"""A program with `encode` and `decode` gives transformers' T5, greedily and with beams."""

import json

import numpy as np
import pytest
from encoder_goldens import FOLDER, check_translation, expected, new_lane, shared_lane

import lanec
from lanec.cli import main
from lanec.tools.chat import Chat
from lanec.tools.perplexity import perplexity

CASES = ["t5", "t5_flan"]


def answers(case, **wanted):
    listed = json.loads((FOLDER / case / "answers.json").read_text())
    return [answer for answer in listed if wanted.items() <= answer.items()]


GREEDY = answers("t5_flan", beams=1, ends=[1])


@pytest.mark.parametrize("target", ["numpy", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, target):
    check_translation(shared_lane(case, target), case)


@pytest.mark.parametrize("case", CASES)
def test_greedy_and_beam_answers_match_transformers(case, monkeypatch):
    lane = shared_lane(case, "cpu")
    for answer in answers(case):
        monkeypatch.setitem(lane.config, "eos_token_id", answer["ends"])
        generation = lane.generate(answer["prompt"], 12, beams=answer["beams"], length_penalty=answer["length_penalty"])
        assert ("".join(generation), generation.tokens) == (answer["text"], answer["tokens"]), answer
        assert generation.finish == ("length" if len(answer["tokens"]) == 12 else "stop")
        assert generation.prompt_tokens == len(lane.encode(answer["prompt"]))


def test_forks_share_what_encode_left():
    lane = shared_lane("t5", "cpu")
    with lane.sequence() as sequence:
        sequence.call("encode", expected("t5")["source"])
        before, forks = lane.backend.usage(), [sequence.fork() for _ in range(4)]
        lane.decode(forks, [0, 1, 2, 3])
        assert lane.backend.usage().bytes - before.bytes == 4 * lane.backend.plan.state.page_bytes


def test_the_engine_batches_prompts_with_different_sources():
    with lanec.Engine(shared_lane("t5_flan", "cpu")) as engine:
        requests = [engine.submit(answer["prompt"], 12) for answer in GREEDY * 2]
        while not all(request.finish for request in requests):
            engine.step()
        assert [(one.text, one.tokens) for one in requests] == [(one["text"], one["tokens"]) for one in GREEDY * 2]
        with pytest.raises(lanec.Error, match="prompt_logprobs"):
            engine.submit("a", prompt_logprobs=1)


@pytest.mark.parametrize("beams", [1, 4])
def test_a_callers_sequence_is_continued(beams):
    lane = shared_lane("t5_flan", "cpu")
    answer = answers("t5_flan", beams=beams, ends=[1])[0]
    with lane.sequence() as sequence, lane.sequence() as plain:
        sequence.call("encode", lane.encode(answer["prompt"]))
        generation = lane.generate([0], 12, sequence=sequence, beams=beams)
        list(generation)
        assert generation.tokens == answer["tokens"]
        plain.call("encode", lane.encode(answer["prompt"]))
        plain.prefill([0, *answer["tokens"]])
        np.testing.assert_array_equal(sequence.decode(5), plain.decode(5))
        with pytest.raises(lanec.Error, match="new sequence"):
            lane.generate("a", sequence=sequence)


def test_each_line_of_a_chat_is_a_source():
    chat = Chat(shared_lane("t5_flan", "cpu"), raw=True)
    for answer in GREEDY:
        with chat.answer(answer["prompt"], max_tokens=12) as (_, pieces):
            assert "".join(text for _, text in pieces) == answer["text"]


def test_a_batched_call_that_writes_state_starts_each_call_afresh():
    lane, sources = shared_lane("t5", "cpu"), [np.arange(2, 3 + length) for length in range(20)]
    for result, source in zip(lane.call("encode", [(source,) for source in sources]), sources, strict=True):
        np.testing.assert_array_equal(result, lane.sequence().call("encode", source))


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([3] * 49, {}, "49 tokens, but the context holds 48"),
        ([], {}, "empty"),
        ("a", {"beams": 0}, "`beams` cannot be 0"),
        ("a", {"beams": 2, "temperature": 0.5}, "cannot be combined with `temperature`"),
        ("a", {"beams": 2, "stop": "b"}, "cannot be combined with `stop`"),
        ("a", {"beams": 2, "length_penalty": float("nan")}, "length_penalty"),
        ("a", {"images": [b""]}, "no step `see`"),
    ],
)
def test_refusals(prompt, options, words):
    with pytest.raises(lanec.Error, match=words):
        shared_lane("t5", "numpy").generate(prompt, **options)


def test_more_beams_than_tokens_and_no_room():
    lane = shared_lane("t5_flan", "cpu")
    assert list(lane.generate("a", 0, beams=2)) == []
    wide, greedy = lane.generate("a", 1, beams=64), lane.generate("a", 1)
    assert list(wide) == list(greedy)


def test_a_config_without_a_start_token_is_refused():
    with pytest.raises(lanec.Error, match="decoder_start_token_id"):
        new_lane("t5", "numpy", config={"decoder_start_token_id": None}).generate("a")


def test_perplexity_needs_a_language_model():
    with pytest.raises(lanec.Error, match="writes from a source"):
        perplexity(shared_lane("t5", "numpy"), "a b c d e", 4)


def test_the_run_command_searches(capsys):
    answer = answers("t5_flan", beams=3, ends=[1])[0]
    options = ["--beams", "3", "--length-penalty", "2", "-n", "12", "--target", "numpy", "--cache", "f32"]
    assert main(["run", "--weights", str(FOLDER / "t5_flan"), "-p", answer["prompt"], *options]) == 0
    assert capsys.readouterr().out == answer["text"] + "\n"
