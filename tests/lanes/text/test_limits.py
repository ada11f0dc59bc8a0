import random

import pytest
import tokenizers
from tiny_tokenizers import byte_level, byte_level_metadata, load_tokenizer, sentencepiece

from lanec import Error
from lanec.lanes.text.limits import WINDOW, TooLong
from lanec.lanes.text.metadata import read_metadata

TEMPLATE = {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}</s>{% endfor %}"}
HUGE = {"digits": "1", "spaces": " ", "word": "hell", "CJK": "日本語", "emoji": "🦙", "markers": "</s>"}


class Metered:
    """Stands for a backend, and notes the length of each text that it is given."""

    def __init__(self, tokenizer):
        self.lengths, self._backend = [], tokenizer._backend
        tokenizer._backend = self

    def __getattr__(self, name):
        def encode(texts, **options):
            self.lengths += [len("".join(text)) for text in texts]
            return getattr(self._backend, name)(texts, **options)

        return encode if name.startswith("encode") else getattr(self._backend, name)


@pytest.fixture
def word_pieces(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", "a", "##a", "1", "##1", "日"]), "utf-8")
    return load_tokenizer(tmp_path, None, {"model_type": "bert"})


@pytest.mark.parametrize("limit", [100, 20_000])
@pytest.mark.parametrize("kind", HUGE)
def test_a_huge_text_is_refused_after_work_that_the_limit_bounds(kind, limit):
    tokenizer = load_tokenizer(None, byte_level_metadata() | TEMPLATE, {})
    text, meter = HUGE[kind] * 300_000, Metered(tokenizer)
    chat = [{"role": "user", "content": text}]
    for work, given in ((tokenizer.encode, text), (tokenizer.chat, chat), (tokenizer.frame, ["a", text])):
        meter.lengths.clear()
        with pytest.raises(TooLong, match=f"more than {limit} tokens") as refusal:
            work(given, limit=limit)
        assert max(meter.lengths, default=0) <= WINDOW and sum(meter.lengths) < 6 * limit + 2000
    assert isinstance(refusal.value, Error) and refusal.value.index == 1


def test_a_text_that_just_fits_keeps_its_ids(word_pieces):
    chance = random.Random(0)
    for tokenizer in (byte_level(add_bos_token=True), sentencepiece(), word_pieces):
        for _ in range(15):
            runs = chance.choices(["12", " ", "a", "hell", "\n", "日", "</s>", "a" * 101 + " "], k=4)
            text = "".join(run * chance.choice([1, 30, 2500 // len(run)]) for run in runs)
            ids = tokenizer.encode(text)
            assert tokenizer.encode(text, limit=len(ids)) == ids
            with pytest.raises(TooLong) as refusal:
                tokenizer.encode(text, limit=len(ids) - 1)
            assert refusal.value.tokens == len(ids)


def test_long_unknown_words_count_as_one_token_wherever_a_window_ends(word_pieces):
    for length in range(700, 1200, 23):
        assert word_pieces.encode(("a" * length + " ") * 10, limit=11) == [1] + [0] * 10


@pytest.mark.parametrize(("side", "text"), [("lstrip", " " * 50_000 + "<m>"), ("rstrip", "<m>" + "\u3000" * 50_000)])
def test_spaces_that_a_token_swallows_do_not_count(tmp_path, side, text):
    backend = read_metadata(byte_level_metadata()).backend
    backend.add_special_tokens([tokenizers.AddedToken("<m>", **{side: True})])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(tmp_path, None, {}).encode(text, limit=1) == [backend.token_to_id("<m>")]


def test_truncation_tokenises_only_what_is_kept(word_pieces):
    meter = Metered(word_pieces)
    [pair] = word_pieces.frame(["1 " * 500_000], "a " * 500_000, limit=20, truncate="right")
    assert sum(meter.lengths) < 6000
    assert (pair.ids[:21], pair.ids[-21:]) == ([1] + [3] * 20, [5] * 20 + [2])
    [end] = word_pieces.frame(["a " * 500_000 + "1 " * 10 + " " * 5000], limit=20, truncate="left")
    assert sum(meter.lengths) < 40_000
    assert end.ids[-21:] == [3] * 10 + [5] * 10 + [2]
