"""`generate`: how it ends, what it runs, and what it leaves behind."""

import numpy as np
import pytest
from compiling import compile_text
from tiny_tokenizers import byte_level

from lanec.base.errors import Error

TOKENIZER = byte_level(eot_token_id=2)
PROMPT = TOKENIZER.encode("abc")

# Its likeliest tokens spell a text. Its last id is padding, which a tokenizer must rule out.
SCRIPTED = f"""
tensor script[128] : i32
tensor padding[1]
tensor seen[context]

step decode(token, pos) {{
  assert script[pos] >= 0, "the script has run out"
  seen[pos] := token
  ids = arange({TOKENIZER.size + 1})
  return 5 * f32(ids == script[pos]) + padding * f32(ids == {TOKENIZER.size})
}}
"""


@pytest.fixture
def scripted(tmp_path):
    def make(text, context=99, tokenizer=TOKENIZER, padding=9, end_tokens=None, target="numpy"):
        """The lane lists the tokens that it has run in `fed`."""
        ids = [0, 0, *TOKENIZER.encode(text)]
        weights = {"script": np.int32(ids + [-1] * (128 - len(ids))), "padding": np.float32([padding])}
        config = {"eos_token_id": end_tokens}
        lane = compile_text(tmp_path, SCRIPTED, weights, target=target, context=context, config=config, threads=1)
        lane.optional_tokenizer, lane.fed, run = tokenizer, [], lane.backend.run
        lane.backend.run = lambda step, parts: lane.fed.extend(parts[0].args[0].tolist()) or run(step, parts)
        return lane

    return make


def split(options):
    """Those of the lane, and those of `generate`."""
    own = {name: value for name, value in options.items() if name in ("context", "end_tokens", "tokenizer")}
    return own, {name: value for name, value in options.items() if name not in own}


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
def test_how_a_generation_ends(scripted, script, options, text, count, finish, fed):
    own, options = split(options)
    lane = scripted(script, **own)
    generation = lane.generate(PROMPT, **options)
    assert (lane.fed, generation.finish) == ([], None)
    pieces = list(generation)
    assert all(pieces)
    assert "".join(pieces) == generation.text == text
    assert generation.tokens == TOKENIZER.encode(script)[:count]
    assert lane.fed == (PROMPT + generation.tokens)[:fed]
    assert (generation.finish, generation.prompt_tokens) == (finish, 3)
    assert generation.decode_steps == max(0, fed - 3)
    assert (generation.prefill_seconds > 0, generation.decode_seconds > 0) == (fed > 0, fed > 3)
    assert list(generation) == []


def test_without_a_tokenizer_only_the_given_ids_end_it(scripted):
    generation = scripted("x</s><é>", tokenizer=None, padding=0, end_tokens=[2]).generate(np.array(PROMPT))
    assert list(generation) == []
    assert (generation.tokens, generation.text, generation.finish) == (TOKENIZER.encode("x</s>"), "", "stop")


def test_sampling_is_seeded_and_skips_padding(scripted):
    def tokens(seed):
        generation = scripted("x" * 30, 33).generate(PROMPT, temperature=1, seed=seed, ignore_end=True)
        list(generation)
        return generation.tokens

    assert tokens(1) == tokens(1) != tokens(2)
    assert max(tokens(1)) < TOKENIZER.size


@pytest.mark.parametrize("how", ["ended", "closed", "dropped", "dropped unstarted", "failed", "with"])
def test_its_state_is_freed_at_once(scripted, how):
    lane = scripted("xy</s>" if how == "ended" else "xy", target="cpu")
    generation = lane.generate(PROMPT)
    if how != "dropped unstarted":
        assert next(generation) == "x" and lane.usage().pages
    if how == "ended":
        assert list(generation) == ["y"]
    elif how == "closed":
        generation.close()
    elif how == "failed":
        with pytest.raises(Error, match="run out"):
            list(generation)
        assert generation.text == "xy"
    elif how == "with":
        with generation:
            pass
    if not how.startswith("dropped"):
        assert (lane.usage().pages, list(generation), generation.finish) == (0, [], "stop" if how == "ended" else None)
        generation.close()
    del generation
    assert not lane.usage().pages


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 2}, "3 tokens, but the context holds 2"),
        ({"held": 98}, "3 tokens after the 98 .* holds 99"),
        ({"prompt": []}, "empty"),
        ({"prompt": b"text"}, "cannot be bytes"),
        ({"prompt": np.array(3)}, "cannot be ndarray"),
        ({"prompt": [1, -1]}, "-1"),
        ({"prompt": [0.5]}, "0.5"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop": ""}, "`stop`"),
        ({"stop": [3]}, "`stop`"),
        ({"stop": 3}, "`stop`"),
        ({"stop": "x", "tokenizer": None}, "need a tokenizer"),
    ],
)
def test_bad_arguments_are_refused_at_once(scripted, options, cause):
    own, options = split(options)
    lane = scripted("x" * 99, **own)
    if held := options.pop("held", 0):
        options["sequence"] = lane.sequence()
        options["sequence"].prefill([0] * held)
    with pytest.raises(Error, match=cause):
        lane.generate(**{"prompt": PROMPT} | options)
    assert len(lane.fed) == held


@pytest.mark.parametrize("options", [{}, {"stop": "y"}, {"max_tokens": 2}, {"context": 5}, {"max_tokens": 0}])
def test_a_callers_sequence_holds_each_token_that_has_been_seen(scripted, options):
    own, options = split(options)
    lane = scripted("xyz</s>q", **own)
    generation = lane.generate(PROMPT, sequence=(sequence := lane.sequence()), **options)
    for _ in generation:
        assert sequence.tokens == PROMPT + generation.tokens
    assert lane.fed == sequence.tokens == PROMPT + generation.tokens
    assert generation.finish and generation.decode_steps == len(generation.tokens)


def test_a_callers_sequence_after_an_error(scripted):
    sequence = (lane := scripted("xyz")).sequence()
    generation = lane.generate(PROMPT, sequence=sequence)
    with pytest.raises(Error, match="run out"):
        list(generation)
    assert (generation.text, sequence.tokens) == ("xy", PROMPT + generation.tokens)
    sequence.rollback(1)
    with pytest.raises(Error, match="run out"):
        list(lane.generate(PROMPT * 2, sequence=sequence))
    assert sequence.tokens == PROMPT[:1]


def test_a_sequence_that_changes_under_a_generation_stops_it(scripted):
    sequence = (lane := scripted("xyzw")).sequence()
    left, going = lane.generate(PROMPT, sequence=sequence), lane.generate(PROMPT[:1], sequence=sequence)
    assert next(left) == "x"
    sequence.rollback(1)
    left.close()
    assert sequence.pos == 1
    next(going)
    sequence.decode(9)
    with pytest.raises(Error, match="the sequence changed"):
        list(going)
    assert sequence.tokens[-1] == 9
