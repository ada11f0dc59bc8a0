import json
import re
import sys

import numpy as np
import pytest
from tiny_tokenizers import byte_level, sentencepiece

from lanec import Error
from lanec.lanes.text.constraints import LONGEST_UNTRIED, constraint_for
from lanec.lanes.text.logprobs import token_logprobs
from lanec.lanes.text.stream import TextStream

PADDING = 7
SCHEMA = {
    "type": "object",
    "properties": {"hello é": {"enum": ["a w", "</s>"]}, "n": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["hello é", "n"],
    "additionalProperties": False,
}


def chained(count):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(count)}
    return {"$defs": links | {f"d{count}": {"const": 7}}, "$ref": "#/$defs/d0"}


def random_walk(tokenizer, seed, **rule):
    random, size = np.random.default_rng(seed), tokenizer.size + PADDING
    constraint, stream, text = constraint_for(tokenizer, size, **rule), TextStream(tokenizer, [40]), ""
    while not constraint.finished:
        token = int(constraint.mask(random.standard_normal(size, np.float32)).argmax())
        assert token < tokenizer.size
        constraint.accept(token)
        text += "" if token in tokenizer.end_tokens else stream.push(token)
    return text + stream.flush()


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_random_logits_give_text_that_obeys(make):
    tokenizer = make()
    for seed in range(10):
        value = json.loads(random_walk(tokenizer, seed, json_schema=SCHEMA))
        assert list(value) == ["hello é", "n"] and value["hello é"] in ("a w", "</s>") and 0 <= value["n"] <= 99
        assert re.fullmatch("hello [ab]+", random_walk(tokenizer, seed, grammar='start: "hello " /[ab]+/'))
        assert random_walk(tokenizer, seed, grammar='root ::= "yes" | "no"') in ("yes", "no")
        assert random_walk(tokenizer, seed, grammar='\ufeffstart: word\rword: "yes"\r') == "yes"


def test_a_schema_that_passes_its_trial_is_followed():
    assert len(json.dumps(chained(200))) > LONGEST_UNTRIED
    assert random_walk(byte_level(), 0, json_schema=chained(200)) == "7"


@pytest.mark.parametrize(
    ("grammar", "endless"),
    [
        ('%ignore / +/\nstart: "a" /[^\\s\\S]/+', " "),
        ('start: /a+/ /a+/ "b"', "a"),
        ('root ::= ("")* x{2} "b"\nx ::= "a"+', "a"),
    ],
)
def test_a_grammar_that_forces_endless_text_gives_its_masks(grammar, endless):
    tokenizer = byte_level()
    constraint = constraint_for(tokenizer, tokenizer.size, grammar=grammar)
    constraint.accept(*tokenizer.encode("a"))
    allowed = np.flatnonzero(constraint.mask(np.zeros(tokenizer.size, np.float32)) == 0)
    assert allowed.tolist() == tokenizer.encode(endless)
    assert json.loads(random_walk(tokenizer, 0, json_schema={"const": "whitespace_pattern"})) == "whitespace_pattern"


def test_every_end_token_is_allowed_once_the_text_is_complete():
    tokenizer = byte_level(eot_token_id=2)
    constraint = constraint_for(tokenizer, tokenizer.size, grammar="start: /a+/")
    fresh, logits, [a] = constraint.copy(), np.zeros(tokenizer.size, np.float32), tokenizer.encode("a")
    constraint.accept(a)
    assert set(np.flatnonzero(constraint.mask(logits) == 0)) == {1, 2, a}
    assert set(np.flatnonzero(fresh.mask(logits) == 0)) == {a}
    constraint.accept(2)
    assert constraint.finished and not logits.any()
    with pytest.raises(Error, match="cannot be followed"):
        fresh.accept(tokenizer.encode("b")[0])


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({}, "either"),
        ({"json_schema": "{"}, "`json_schema` cannot be read"),
        ({"json_schema": [1]}, "JSON object"),
        ({"json_schema": {"type": "array", "contains": {"const": 1}}}, "contains"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 3}, "`grammar` cannot be read"),
        ({"grammar": 'start: "\ud800"'}, "`grammar` cannot be read"),
        ({"grammar": 'start: endless\nendless: endless "b"'}, "`grammar` cannot be used: [^{]*$"),  # by its first mask
        ({"json_schema": chained(30_000)}, "`json_schema` is too large"),  # compiled here, it overflows the stack
    ],
)
def test_a_bad_rule_is_refused(rule, cause):
    with pytest.raises(Error, match=cause):
        constraint_for(byte_level(), 300, **rule)


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(Error, match=r"lanec\[serve\]"):
        constraint_for(byte_level(), 300, json_schema={})


@pytest.mark.parametrize(("size", "top"), [(5, 20), (5000, 0), (5000, 20)])
def test_logprobs_are_those_of_a_sorted_softmax(size, top):
    logits = np.random.default_rng(0).standard_normal(size, np.float32) * 30
    exact = logits - np.logaddexp.reduce(logits.astype(np.float64))
    found = token_logprobs(logits, 3, top)
    assert found.token == 3 and found.logprob == pytest.approx(exact[3], abs=1e-5)
    assert dict(found.top) == pytest.approx({token: exact[token] for token in np.argsort(-exact)[:top]}, abs=1e-5)
    assert [token for token, _ in found.top] == list(np.argsort(-exact)[:top])
