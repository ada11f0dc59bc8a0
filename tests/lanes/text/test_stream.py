import random

import pytest
from tiny_tokenizers import byte_level, sentencepiece

from lanec.lanes.text.stream import TextStream


def pieces(tokenizer, ids, prompt=(), stops=()):
    stream = TextStream(tokenizer, prompt, stops)
    return [*map(stream.push, ids), stream.flush()]


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_pieces_join_to_the_whole_text_for_any_ids(make):
    tokenizer, chance = make(), random.Random(0)
    for _ in range(500):
        ids = [chance.randrange(tokenizer.size) for _ in range(chance.randrange(10))]
        assert "".join(pieces(tokenizer, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_a_prompt_may_end_anywhere(make):
    tokenizer, text = make(), "hello  world ééé a🦙 日本 a"
    ids = tokenizer.encode(text, special=False)
    for cut in range(len(ids)):
        before = tokenizer.decode(ids[:cut]).rstrip("\ufffd")
        assert before + "".join(pieces(tokenizer, ids[cut:], ids[:cut])) == text


def test_text_is_held_no_longer_than_it_must_be():
    tokenizer = byte_level()
    assert pieces(tokenizer, tokenizer.encode("ééé")) == ["", "é", "é", "é", ""]
    assert pieces(tokenizer, tokenizer.encode("aabxa"), stops=["abc"]) == ["", "a", "", "abx", "", "a"]


def test_no_part_of_a_stop_string_leaks():
    tokenizer, chance = sentencepiece(add_space_prefix=False), random.Random(0)
    for _ in range(1000):
        text = "".join(chance.choices("abc é", k=12))
        stops = ["".join(chance.choices("abc é", k=chance.randint(1, 4))) for _ in range(3)]
        ends = ((end, stop) for end in range(13) for stop in sorted(stops, key=len, reverse=True))
        expected = next((text[: end - len(stop)] for end, stop in ends if text[:end].endswith(stop)), text)
        assert "".join(pieces(tokenizer, tokenizer.encode(text, special=False), stops=stops)) == expected


def test_a_stop_string_in_the_prompt_does_not_count():
    tokenizer = byte_level()
    assert "".join(pieces(tokenizer, tokenizer.encode("bc"), tokenizer.encode("aba"), ["ab"])) == "bc"


def test_a_run_of_invalid_bytes_is_not_hoarded():
    assert pieces(sentencepiece(), [3 + 0x80] * 1000) == ["\ufffd"] * 1000 + [""]
