import numpy as np
import pytest
from tiny_tokenizers import byte_level

from lanec.base.errors import Error
from lanec.lanes.text.generation import Generation
from lanec.lanes.text.sampling import Sampling

TOKENIZER = byte_level(eot_token_id=2)
PROMPT = TOKENIZER.encode("abc")


class Script:
    """A sequence whose likeliest tokens spell a text. Its last id is padding, which a tokenizer must rule out."""

    def __init__(self, text, pos=0, padding=9):
        self.ids, self.pos, self.padding = TOKENIZER.encode(text), pos, padding
        self.fed = []

    def prefill(self, tokens):
        self.fed += tokens
        self.pos += len(tokens)
        logits = np.zeros(TOKENIZER.size + 1, np.float32)
        logits[[self.ids.pop(0), -1]] = 5, self.padding
        return logits

    def decode(self, token):
        return self.prefill([token])


@pytest.mark.parametrize(
    ("script", "options", "text", "count", "finish", "fed"),
    [
        ("xyz</s>q", {}, "xyz", 3, "stop", 6),
        ("xy<é>q", {}, "xy", 2, "stop", 5),
        ("</s>", {}, "", 0, "stop", 3),
        ("xyz", {"end_tokens": TOKENIZER.encode("y")}, "x", 1, "stop", 4),
        ("x</s>yz", {"ignore_end": True, "max_tokens": 3}, "x</s>y", 3, "length", 5),
        ("xyz", {"max_tokens": 2}, "xy", 2, "length", 4),
        ("xyz", {"max_tokens": 0}, "", 0, "length", 0),
        ("xyz", {"context": 5}, "xy", 2, "context", 4),
        ("xyz", {"context": 3}, "", 0, "context", 0),
        ("xyzw", {"stop": "yz"}, "x", 3, "stop", 5),
        ("xyzw", {"stop": ["q", "yz"], "max_tokens": 3}, "x", 3, "stop", 5),
        ("xyzw", {"stop": "yz", "max_tokens": 2}, "xy", 2, "length", 4),
        ("xy</s>", {"stop": "yz"}, "xy", 2, "stop", 5),
        ("x🦙", {"max_tokens": 3}, "x\ufffd", 3, "length", 5),
    ],
)
def test_how_a_generation_ends(script, options, text, count, finish, fed):
    sequence, closed = Script(script), []
    options = {"context": 99, "on_close": lambda: closed.append(1), **options}
    generation = Generation(sequence, PROMPT, tokenizer=TOKENIZER, **options)
    assert (sequence.fed, generation.finish) == ([], None)
    pieces = list(generation)
    assert all(pieces)
    assert "".join(pieces) == generation.text == text
    assert generation.tokens == TOKENIZER.encode(script)[:count]
    assert sequence.fed == (PROMPT + generation.tokens)[:fed]
    assert (generation.finish, generation.prompt_tokens, closed) == (finish, 3, [1])
    assert generation.decode_steps == max(0, fed - 3)
    assert (generation.prefill_seconds > 0, generation.decode_seconds > 0) == (fed > 0, fed > 3)
    assert list(generation) == []


def test_without_a_tokenizer_only_the_given_ids_end_it():
    generation = Generation(Script("x</s><é>", padding=0), np.array(PROMPT), 99, end_tokens=[2])
    assert list(generation) == []
    assert (generation.tokens, generation.text, generation.finish) == (TOKENIZER.encode("x</s>"), "", "stop")


def test_sampling_is_seeded_and_skips_padding():
    def tokens(seed):
        generation = Generation(Script("x" * 30), PROMPT, 33, TOKENIZER, Sampling(1, seed=seed), ignore_end=True)
        list(generation)
        return generation.tokens

    assert tokens(1) == tokens(1) != tokens(2)
    assert max(tokens(1)) < TOKENIZER.size


@pytest.mark.parametrize("how", ["closed", "dropped", "dropped unstarted", "failed", "with"])
def test_on_close_runs_once(how):
    closed = []
    generation = Generation(Script("xy"), PROMPT, 99, TOKENIZER, on_close=lambda: closed.append(1))
    if how != "dropped unstarted":
        assert next(generation) == "x"
    assert closed == []
    if how == "closed":
        generation.close()
    elif how == "failed":
        with pytest.raises(IndexError):
            list(generation)
    elif how == "with":
        with generation:
            pass
    if not how.startswith("dropped"):
        assert (closed, list(generation), generation.finish) == ([1], [], None)
        generation.close()
    del generation
    assert closed == [1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 2}, "3 tokens, but the context holds 2"),
        ({"sequence": Script("x", pos=98)}, "3 tokens after the 98 .* holds 99"),
        ({"prompt": []}, "empty"),
        ({"prompt": "text"}, "list of token ids"),
        ({"prompt": np.array(3)}, "list of token ids"),
        ({"prompt": [1, -1]}, "-1"),
        ({"prompt": [0.5]}, "0.5"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop": ""}, "`stop`"),
        ({"stop": [3]}, "`stop`"),
        ({"stop": 3}, "`stop`"),
        ({"stop": "x", "tokenizer": None}, "need a tokenizer"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, cause):
    closed = []
    usual = {"sequence": Script("x"), "prompt": PROMPT, "context": 99, "tokenizer": TOKENIZER}
    with pytest.raises(Error, match=cause):
        Generation(**usual | options, on_close=lambda: closed.append(1))
    assert closed == [1]


@pytest.mark.parametrize("options", [{}, {"stop": "y"}, {"max_tokens": 2}, {"context": 5}])
def test_a_kept_sequence_holds_each_token_that_has_been_seen(options):
    sequence = Script("xyz</s>q")
    generation = Generation(sequence, PROMPT, tokenizer=TOKENIZER, earlier=[], **{"context": 99} | options)
    for _ in generation:
        assert sequence.fed == PROMPT + generation.tokens
    assert (sequence.fed, generation.decode_steps) == (PROMPT + generation.tokens, len(generation.tokens))
