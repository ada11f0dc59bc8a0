"""Other servers' fields, and the schemas of ordinary pydantic models."""

import datetime
import enum
import fractions
import pathlib
import re
import uuid

import pydantic
import pytest
from api_bodies import CHAT, TOOLS, WEATHER, body_for
from asgi_calls import post

import lanec
from bench.scripted_chat import ANSWER
from lanec.lanes.serving.app import App
from lanec.lanes.text.constraints import constraint_for

TEXT = "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "a"}], "seed": 3, "max_tokens": 6}


@pytest.fixture(scope="module")
def app(tiny_chat):
    with lanec.Engine(lanec.compile(weights=tiny_chat, target="cpu", threads=1, context=512)) as engine:
        yield App(engine)


def said(app, fields, body=HELLO):
    reply = post(app, CHAT, body | fields)
    assert reply.error is None
    return reply.objects[0]["choices"][0]["message"]["content"]


def test_fields_that_change_no_answer_are_accepted(app):
    harmless = {"store": True, "service_tier": "flex", "prediction": {}, "verbosity": "low", "web_search_options": {}}
    harmless |= {"stream_options": {"include_obfuscation": True}, "keep_alive": "5m", "provider": {"order": []}}
    harmless |= {"top_k": -1, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "repeat_last_n": 64, "best_of": 1}
    harmless |= {"stop": [""], "grammar": "", "modalities": ["text"], "tools": [{"type": "web_search"}], "models": []}
    assert said(app, harmless) == said(app, {})


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 0.01}, {"repetition_penalty": 0.01}),
        ({"max_tokens": None, "n_predict": 2}, {"max_tokens": 2}),
        ({"seed": None, "random_seed": 4}, {"seed": 4}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"logit_bias": [[70, 100]]}, {"logit_bias": {"70": 100}}),
        ({"guided_choice": ["é/"]}, {"grammar": 'start: "é/"'}),
        ({"structured_outputs": {"regex": r"a/\/b"}}, {"grammar": 'start: "a//b"'}),
        ({"guided_json": {"const": 7}}, {"grammar": 'start: "7"'}),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, {"grammar": 'start: "7"'}),
    ],
)
def test_a_dialects_field_is_honoured(app, theirs, ours):
    assert said(app, theirs) == said(app, ours) != said(app, {})


@pytest.mark.parametrize(
    "fields",
    [{"mirostat": 2}, {"repeat_last_n": 64, "repeat_penalty": 1.1}, {"functions": [WEATHER]}, {"min_tokens": 7}],
)
def test_what_would_change_the_answer_is_refused(app, fields):
    assert post(app, CHAT, HELLO | fields).error["param"] == next(iter(fields))


def test_limits_on_tokens(app):
    def made(**fields):
        [reply] = post(app, TEXT, {"prompt": "a", "temperature": 0} | fields).objects
        return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]

    [letter] = app.engine.lane.tokenizer.encode("b", special=False)
    assert made(max_tokens=-1, ignore_eos=True) == (510, "length")
    assert [made(logit_bias={1: 100}, min_tokens=least) for least in (0, 5)] == [(0, "stop"), (5, "stop")]
    assert made(logit_bias={letter: 100}, stop_token_ids=[letter]) == (0, "stop")
    assert made(logit_bias={letter: 100}, stop="b", min_tokens=5) == (6, "stop")
    plain = post(app, TEXT, {"prompt": "a", "add_special_tokens": False, "max_tokens": 1}).objects[0]
    assert plain["usage"]["prompt_tokens"] == 1


def test_only_allowed_tools_are_called(scripted):
    app, clock = App(lanec.Engine(scripted)), {"type": "function", "function": {"name": "clock"}, "cache_control": {}}

    def called(mode, tool):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool]}}
        body = body_for(CHAT, [], ["a"]) | {"tools": [*TOOLS[CHAT], clock], "tool_choice": choice, "max_tokens": 90}
        [reply] = post(app, CHAT, body | {"temperature": 0}).objects
        names = {call["function"]["name"] for call in reply["choices"][0]["message"]["tool_calls"]}
        return names, reply["usage"]["prompt_tokens"]

    (weather, size), *others = called("auto", TOOLS[CHAT][0]), called("auto", clock), called("required", clock)
    assert weather == {"weather"} and others == [({"clock"}, size)] * 2


@pytest.mark.parametrize("off", [{"reasoning": {"enabled": False}}, {"think": False}, {"enable_thinking": False}])
def test_switches_of_reasoning(scripted, off):
    app = App(lanec.Engine(scripted))
    sizes = [post(app, CHAT, HELLO | more).objects[0]["usage"]["prompt_tokens"] for more in ({}, off)]
    assert sizes[1] == sizes[0] + len(["<think>", "</think>"])
    assert said(app, {"max_tokens": -1}, {"messages": [{"role": "user", "content": "~"}]}) == ANSWER


class Colour(enum.Enum):
    RED = "r.d"
    BLUE = "blue"


class Report(pydantic.BaseModel):
    tags: set[str]
    colours: frozenset[Colour]
    path: pathlib.Path
    format: bytes  # a property with a keyword's name
    counts: dict[Colour, bool]
    owners: dict[uuid.UUID, bool]
    id: pydantic.UUID4
    secret: pydantic.SecretStr
    data: pydantic.Base64Bytes
    address: pydantic.IPvAnyAddress
    share: fractions.Fraction | bool
    at: datetime.time


def test_an_ordinary_pydantic_model_is_followed(app):
    brief = {app.engine.lane.tokenizer.encode(letter)[-1]: 5 for letter in '",]}1'}
    shape = {"type": "json_schema", "json_schema": {"name": "Report", "schema": Report.model_json_schema()}}
    body = HELLO | {"response_format": shape, "logit_bias": brief, "max_tokens": -1, "n": 6}
    reports = [Report.model_validate_json(x["message"]["content"]) for x in post(app, CHAT, body).objects[0]["choices"]]
    assert any(report.counts for report in reports) and any(report.colours for report in reports)


def test_schemas_of_other_libraries(reference):
    """Earlier versions of pydantic write a Decimal so, and zod a record."""
    price = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}
    for schema in (price, {"type": "object", "propertyNames": {"type": "string"}}):
        assert not constraint_for(reference.tokenizer, reference.vocab_size, json_schema=schema).finished
    with pytest.raises(lanec.Error, match=re.escape("propertyNames")):
        constraint_for(reference.tokenizer, reference.vocab_size, json_schema={"propertyNames": {"minLength": 2}})
