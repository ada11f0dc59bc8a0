"""A prompt for a sequence that already holds tokens has the ids that it would have in one whole text."""

import pytest
from tiny_tokenizers import byte_level, sentencepiece

import lanec
from bench.tiny_chat import TEMPLATE, write_checkpoint
from lanec.lanes.text.continuation import more_text


@pytest.fixture(scope="module")
def lane(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("chat"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("<start>", "<start><turn>system:Be brief.<end>"))
    return lanec.compile(weights=folder, config={"eos_token_id": 1}, threads=1)


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("closing", [[], [1]], ids=["open", "closed"])
@pytest.mark.parametrize("prompt", ["And?", [turn("user", "And?")]])
def test_a_chat_goes_on_with_one_system_prompt_and_a_closed_turn(lane, prompt, closing):
    sequence, (sky,) = lane.sequence(), lane.tokenizer.encode(" sky", special=False)
    assert "".join(lane.generate("Why?", 2, sequence=sequence, logit_bias={sky: 100})) == " sky sky"
    for token in closing:
        sequence.decode(token)
    list(lane.generate(prompt, 0, sequence=sequence))
    assert sequence.tokens == lane.encode([turn("user", "Why?"), turn("assistant", " sky sky"), turn("user", "And?")])


def test_raw_text_gets_no_second_start_token(lane):
    sequence = lane.sequence()
    for text in ("ab", " sky"):
        list(lane.generate(text, 0, raw=True, sequence=sequence))
    assert sequence.tokens == lane.encode("ab sky", raw=True)


@pytest.mark.parametrize("make", [sentencepiece, byte_level])
@pytest.mark.parametrize("text", [" world", "world", "\nw"])
def test_more_text_adds_just_that_text(make, text):
    tokenizer = make()
    first = tokenizer.encode("hello")
    assert tokenizer.decode(first + more_text(tokenizer, text, None)) == tokenizer.decode(first) + text


def test_another_lanes_sequence_is_refused(lane):
    with pytest.raises(lanec.Error, match="one of this lane's"):
        lane.generate("a", sequence=object())
