"""OpenAI's own client against a real process."""

import json
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import openai
import pydantic
import pytest

from bench import soak
from bench.tiny_chat import CONTEXT, WORDS, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
HELLO = [{"role": "user", "content": "Why is the sky blue?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "parameters": CITY | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "clock"})]
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT, "ignore_eos": True, "n": 40}


@pytest.fixture(scope="module")
def server(tiny_chat, tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "log"
    with path.open("w") as log, serving("--weights", tiny_chat, "--name", "a/tiny", *soak.FLAGS, log=log) as served:
        yield served
    assert path.read_text().splitlines()[-1].startswith("serving ")  # and nothing was logged after it


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="a/tiny", messages=messages, **fields)


def complete(client, prompt, **fields):
    return client.completions.create(model="a/tiny", prompt=prompt, **fields)


def streamed(client, **fields):
    with client.chat.completions.stream(model="a/tiny", messages=HELLO, **fields) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def connect(server):
    return closing(HTTPConnection(server.url.removeprefix("http://"), timeout=120))


def send(server, body, path=soak.TEXT, method="POST"):
    with connect(server) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def scripted(reference, *words):
    """Fields that make the model say these tokens in order, and end."""
    ids = [token for word in (*words, "<end>") for token in reference.tokenizer.encode(word, special=False)]
    assert len(ids) == len(words) + 1
    bias = {str(token): 50 - 3 * place / len(words) for place, token in enumerate(ids)}
    return {"logit_bias": bias, "presence_penalty": 2, "frequency_penalty": 2, "temperature": 0}


def test_models_health_and_metrics(server, client):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in client.models.list()] == ["a/tiny"] == [client.models.retrieve("a/tiny").id]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    assert send(server, None, "/health", "GET") == (200, {"status": "ok"})
    assert [send(server, None, path, "GET")[0] for path in ("/nothing", soak.CHAT)] == [404, 405]
    before = server.metrics()
    complete(client, "a", max_tokens=5, extra_body={"ignore_eos": True})
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (grown["lanec_generated_tokens_total"], grown["lanec_first_token_seconds_count"]) == (5, 1)


@pytest.mark.parametrize("cold", [{"temperature": 0}, {"temperature": 1e-8}, {"top_p": 1e-8}, {"top_p": 0}])
def test_chat_gives_the_interpreters_text(client, reference, cold):
    expected = reference.generate(HELLO, 24)
    text = "".join(expected)
    whole = chat(client, max_completion_tokens=24, **cold)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, expected.finish)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.prompt_tokens, len(expected.tokens))
    *chunks, last = chat(client, max_tokens=24, stream=True, stream_options={"include_usage": True}, **cold)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", expected.finish)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_second_turn_reuses_the_first(client):
    first = [{"role": "developer", "content": "x" * 300}, {"role": "user", "content": [{"type": "text", "text": "a"}]}]
    answer = chat(client, first, max_tokens=3).choices[0].message
    assert chat(client, [*first, answer, *HELLO], max_tokens=1).usage.prompt_tokens_details.cached_tokens >= 256


def test_seeded_choices_differ_and_repeat(client):
    fields = {"n": 3, "seed": -7, "max_tokens": 30}
    texts = [choice.message.content for choice in chat(client, **fields).choices]
    assert len(set(texts)) == 3
    assert [choice.message.content for choice in streamed(client, **fields).choices] == texts


def test_each_prompt_has_its_choices(client, reference):
    prompts = [[0, 50, 60], [0, 70]]
    reply = complete(client, prompts, n=2, temperature=0)
    texts = ["".join(reference.generate(prompt, 16)) for prompt in prompts for _ in range(2)]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == 5


def test_nothing_of_a_stop_string_leaks(client, reference):
    fields = scripted(reference, "é", " the", " sky") | {"stop": " the s", "logprobs": True}
    for choice in (chat(client, **fields).choices[0], streamed(client, **fields).choices[0]):
        assert (choice.message.content, choice.finish_reason) == ("é", "stop")
        assert [(entry.token, entry.bytes) for entry in choice.logprobs.content] == [("é", [0xC3, 0xA9])]


def log_softmax(reference, ids):
    with reference.sequence() as sequence:
        logits = sequence.prefill(ids, all_logits=True)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_chat_logprobs_are_the_interpreters(client, reference):
    expected = reference.generate(HELLO, 6)
    list(expected)
    rows = log_softmax(reference, reference.encode(HELLO) + expected.tokens)[-7:-1]
    fields = {"max_tokens": 6, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    for reply in (chat(client, **fields), streamed(client, **fields)):
        entries = reply.choices[0].logprobs.content
        assert [entry.logprob for entry in entries] == pytest.approx(rows[range(6), expected.tokens], abs=1e-4)
        tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
        np.testing.assert_allclose(tops, -np.sort(-rows)[:, :3], atol=1e-4)


@pytest.mark.parametrize("new", [0, 2])
def test_echo_scores_the_prompt(client, reference, new):
    prompt, fields = "in the sky", {"echo": True, "logprobs": 1, "max_tokens": new, "logit_bias": {"70": 100}}
    ids = reference.tokenizer.encode(prompt) + [70] * new
    [choice] = complete(client, prompt, **fields).choices
    assert choice.text == reference.tokenizer.decode(ids[1:])
    assert choice.logprobs.tokens[:5] == ["<start>", "i", "n", " the", " sky"]
    assert choice.logprobs.text_offset == [0, 0, 1, 2, 6, 10, 11][: len(ids)]
    expected = log_softmax(reference, ids)[range(len(ids) - 1), ids[1:]]
    assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-4)
    chunks = [chunk.choices[0] for chunk in complete(client, prompt, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [start for chunk in chunks for start in chunk.logprobs.text_offset] == choice.logprobs.text_offset


def test_response_formats(client, reference):
    class Lamp(pydantic.BaseModel):
        lit: bool
        spare: bool | None

    reply = client.chat.completions.parse(model="any", messages=HELLO, response_format=Lamp, n=4, seed=0)
    assert reply.model == "a/tiny" and all(isinstance(choice.message.parsed, Lamp) for choice in reply.choices)
    brief = {str(reference.tokenizer.encode(letter)[-1]): 4 for letter in '"}'}
    reply = chat(client, response_format={"type": "json_object"}, logit_bias=brief, seed=0)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    assert complete(client, "a", extra_body={"grammar": 'start: "yes" | "no"'}).choices[0].text in ("yes", "no")


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def test_a_streams_choices_open_in_order(client):
    chunks = [chunk.choices[0] for chunk in chat(client, n=5, max_tokens=2, stream=True)]
    assert [(chunk.index, chunk.delta.role) for chunk in chunks[:5]] == [(index, "assistant") for index in range(5)]
    assert not any(chunk.delta.role for chunk in chunks[5:])


@pytest.mark.parametrize("ask", [chat, streamed])
def test_tool_calls(client, reference, ask):
    script = scripted(reference, " sky", "<call>", *WORDS[:2], "</call>")
    [free] = ask(client, tools=TOOLS, **script).choices
    assert (free.message.content, free.finish_reason) == (" sky", "tool_calls")
    assert calls_of(free) == [("weather", {"city": "Oslo"})]
    [barred] = ask(client, tools=TOOLS, tool_choice="none", **script).choices
    assert (calls_of(barred), barred.finish_reason) == ([], "stop")

    required = ask(client, tools=TOOLS, tool_choice="required", n=12, seed=0).choices
    allowed = [("clock", {}), ("weather", {"city": "Oslo"}), ("weather", {"city": "Bern"})]
    assert all(choice.finish_reason == "tool_calls" and not choice.message.content for choice in required)
    assert all(call in allowed for choice in required for call in calls_of(choice))
    assert min(counts := [len(calls_of(choice)) for choice in required]) == 1 < max(counts)
    named = ask(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "clock"}}, n=4).choices
    assert [calls_of(choice) for choice in named] == [[("clock", {})]] * 4

    result = {"role": "tool", "tool_call_id": free.message.tool_calls[0].id, "content": "rain"}
    turn = f"<turn>assistant: sky<call>{WORDS[0]}{WORDS[1]}</call><end><turn>tool:rain<end><turn>assistant:"
    expected = reference.tokenizer.encode(f"<start>weather;clock;<turn>user:{HELLO[0]['content']}<end>{turn}")
    reply = chat(client, [*HELLO, free.message, result], tools=TOOLS, max_tokens=1)
    assert reply.usage.prompt_tokens == len(expected)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"audio": {"voice": "x"}}, "audio"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"temprature": 0}, "temprature"),
        ({"n": 0}, "n"),
        ({"n": 41}, "n"),
        ({"n": True}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"280": 1}}, "logit_bias"),
        ({"stop": [1]}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, extra_body=fields)
    assert refusal.value.param.startswith(param) and f"`{param}" in refusal.value.body["message"]
    assert refusal.value.type == "invalid_request_error"


def test_limits(server):
    for body, status in soak.BAD:
        assert send(server, body)[0] == status
    error = send(server, {"prompt": "a" * 3000})[1]["error"]
    assert error["code"] == "context_length_exceeded" and "3001" in error["message"] and "2048" in error["message"]
    fits = json.dumps({"prompt": "a"}).ljust(soak.MAX_BODY).encode()
    assert [send(server, iter([fits[:9], fits[9:] + extra]))[0] for extra in (b"", b" ")] == [200, 413]  # in chunks
    nested = [b'{"prompt": "a", "metadata": {"a": %s}}' % (b"[" * depth + b"]" * depth) for depth in (62, 63)]
    assert [send(server, body)[0] for body in nested] == [200, 400]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_it(server, stream):
    before = soak.when_idle(server)
    with connect(server) as connection:
        connection.request("POST", soak.TEXT, json.dumps(ENDLESS | {"stream": stream}))
        while not server.metrics()["lanec_running"]:
            pass
        assert send(server, ENDLESS)[0] == 429
    made = soak.when_idle(server)["lanec_generated_tokens_total"] - before["lanec_generated_tokens_total"]
    assert made < ENDLESS["n"] * CONTEXT / 2
