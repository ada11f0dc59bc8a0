"""/v1/responses and /v1/messages: their prompts against a chat's, and their replies against their clients' types."""

import asyncio
import json

import pytest
from api_bodies import CHAT, MESSAGES, RESPONSES, TOOLS, body_for, recorded_prompts
from asgi_calls import post
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

import lanec
from bench.scripted_chat import ANSWER, RESULT, THOUGHTS, write_scripted
from lanec.lanes.serving.apis import conversation_start
from lanec.lanes.serving.app import App

ASK, TOLD = ["Weather?"], ["Weather?", ("Hm.", "Oslo", RESULT)]
OSLO = '{"city": "Oslo"}'
BILLING = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=fa690;"
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def app(scripted):
    with lanec.Engine(scripted) as engine:
        yield App(engine)


@pytest.fixture
def prompt_of(app):
    prompts = recorded_prompts(app.engine)

    def text(path, body):
        assert post(app, path, body | {"max_tokens": 1}).error is None
        return app.engine.lane.tokenizer.decode(prompts[-1])

    return text


@pytest.fixture(scope="module")
def anthropic():
    return pytest.importorskip("anthropic", reason="it needs the dependency group `clients`")


def saying(tmp_path, text):
    program = write_scripted(tmp_path, (text, text))
    return App(lanec.Engine(lanec.compile(program, weights=tmp_path, target="numpy")))


def events_of(app, path, body):
    reply = post(app, path, body | {"stream": True})
    names = [event.partition(b"\n")[0].decode() for event in reply.body.split(b"\n\n") if event[:1] not in b":"]
    assert names == [f"event: {event['type']}" for event in reply.objects]
    return reply.objects


def respond(app, body, stream):
    """The response, after a check that its events build it."""
    if not stream:
        return Response.model_validate(post(app, RESPONSES, body).objects[0], strict=True)
    events = [RESPONSE_EVENT.validate_python(event, strict=True) for event in events_of(app, RESPONSES, body)]
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id) == ("response.output_item.added", item.id)
        whole = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == whole
    return response


def message(anthropic, app, body, stream):
    if not stream:
        return anthropic.types.Message.model_validate(post(app, MESSAGES, body).objects[0], strict=True)
    events, kinds = events_of(app, MESSAGES, body), TypeAdapter(anthropic.types.RawMessageStreamEvent)
    start, *changes, end, stop = (kinds.validate_python(event, strict=True) for event in events)
    assert (start.type, end.type, stop.type) == ("message_start", "message_delta", "message_stop")
    blocks = []
    for event in changes:
        if event.type == "content_block_start":
            blocks.append(event.content_block.to_dict())
        elif event.type == "content_block_delta":
            [(key, text)] = event.delta.model_dump(exclude={"type"}).items()
            blocks[-1] |= {"input": json.loads(text)} if key == "partial_json" else {key: blocks[-1][key] + text}
        assert event.index == len(blocks) - 1
    whole = start.message.to_dict() | end.delta.to_dict() | {"content": blocks, "usage": end.usage.to_dict()}
    return anthropic.types.Message.model_validate(whole, strict=True)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_each_api_gives_the_same_prompt(prompt_of, path):
    tool = json.dumps(TOOLS[CHAT][0]["function"])
    turn = f'<assistant><think>Hm.</think><call>{{"name": "weather", "arguments": {OSLO}}}</call><end>'
    expected = f"{tool}<turn>system:Be\nbrief.<end><turn>user:Weather?<end>{turn}<turn>tool:{RESULT}<end><assistant>"
    for system in (["Be", "brief."], [BILLING, "Be", "brief."], [BILLING + "Be\nbrief."]):
        assert prompt_of(path, body_for(path, system, TOLD)) == expected
    assert "system" not in prompt_of(path, body_for(path, [BILLING], ASK))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_conversations_turns_begin_alike(path):
    bodies = [
        body_for(path, [BILLING.replace("fa", x), "Hi."], y) for x, y in (("00", ASK), ("11", TOLD), ("22", "ab"))
    ]
    first, second, other = map(conversation_start, bodies)
    assert first == second != other


@pytest.mark.parametrize("stream", [False, True])
def test_responses(app, stream):
    first = respond(app, body_for(RESPONSES, [], ASK), stream)
    thought, call = first.output
    assert (thought.content[0].text, call.name, call.arguments) == (THOUGHTS[0], "weather", OSLO)
    assert (first.status, first.usage.output_tokens_details.reasoning_tokens) == ("completed", len(THOUGHTS[0]))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    body = body_for(RESPONSES, [], ASK)
    body["input"] += [thought.to_dict(), call.to_dict(), result]
    second = respond(app, body, stream)
    assert second.output_text == ANSWER
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens
    assert post(app, f"{RESPONSES}/input_tokens", body).objects[0]["input_tokens"] == second.usage.input_tokens
    cut = respond(app, body | {"max_output_tokens": len(THOUGHTS[1]) + 4}, stream)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (cut.output_text, cut.output[-1].status) == (ANSWER[:2], "incomplete")


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_text_of_a_response_has_logprobs(app, stream):
    body = body_for(RESPONSES, [], TOLD) | {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    entries = respond(app, body, stream).output[-1].content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in entries] == [(letter, 2) for letter in ANSWER]


@pytest.mark.parametrize("stream", [False, True])
def test_custom_tools_and_namespaces(tmp_path, stream):
    calls = [{"name": "patch", "arguments": {"input": "+a\n"}}, {"name": "files__read", "arguments": {}}]
    app = saying(tmp_path, "\n".join(f"<call>{json.dumps(call)}</call>" for call in calls))
    read = {"type": "function", "name": "read"}
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "files", "description": "", "tools": [read]},
    ]
    body = {"input": "Go.", "tools": [*tools, read, {"type": "web_search"}]}
    patch, reading = output = respond(app, body, stream).output
    assert (patch.type, patch.input, reading.namespace, reading.name) == ("custom_tool_call", "+a\n", "files", "read")
    prompts = recorded_prompts(app.engine)
    post(app, RESPONSES, body | {"input": [item.to_dict() for item in output], "max_output_tokens": 1})
    assert all(json.dumps(call) in app.engine.lane.tokenizer.decode(prompts[0]) for call in calls)


@pytest.mark.parametrize("stream", [False, True])
def test_messages(anthropic, app, stream):
    first = message(anthropic, app, body_for(MESSAGES, [], ASK), stream)
    thought, call = first.content
    assert (thought.thinking, call.name, call.input) == (THOUGHTS[0], "weather", {"city": "Oslo"})
    assert first.stop_reason == "tool_use" and thought.signature
    body = body_for(MESSAGES, [], TOLD)
    second = message(anthropic, app, body, stream)
    assert (second.content[-1].text, second.stop_reason) == (ANSWER, "end_turn")
    [count], usage = post(app, f"{MESSAGES}/count_tokens", body).objects, second.usage
    assert (
        count == {"input_tokens": usage.input_tokens + usage.cache_read_input_tokens} and usage.cache_read_input_tokens
    )
    stopped = message(anthropic, app, body | {"stop_sequences": ["snow", " in"]}, stream)
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == (
        "It rains",
        "stop_sequence",
        " in",
    )
    assert message(anthropic, app, body | {"max_tokens": 3}, stream).stop_reason == "max_tokens"


@pytest.mark.parametrize("stream", [False, True])
def test_broken_arguments_are_no_empty_input(anthropic, app, stream):
    count = len(THOUGHTS[0]) + 3 + len('{"name": "weather", "arguments": {"ci')
    reply = message(anthropic, app, body_for(MESSAGES, [], ASK) | {"max_tokens": count}, stream)
    assert (reply.content[-1].input, reply.stop_reason) == ({"invalid_json": '{"ci'}, "max_tokens")


def test_what_else_a_message_can_hold(prompt_of):
    document = {"type": "document", "title": "A", "source": {"type": "text", "media_type": "text/plain", "data": "B"}}
    failed = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [{"type": "text", "text": "C"}]}
    hosted = [{"type": kind} for kind in ("redacted_thinking", "server_tool_use", "web_search_tool_result")]
    turns = [[document], [*hosted, {"type": "text", "text": "D"}], [failed, {"type": "text", "text": "E"}], "It is"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(turns)]
    body = {"messages": messages, "tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    expected = (
        "<turn>user:A\nB<end><assistant>D<end><turn>tool:The tool failed:\nC<end><turn>user:E<end><assistant>It is"
    )
    assert prompt_of(MESSAGES, body) == expected


@pytest.mark.parametrize(
    ("path", "off"), [(RESPONSES, {"reasoning": {"effort": "none"}}), (MESSAGES, {"thinking": {"type": "disabled"}})]
)
def test_reasoning_can_be_switched_off(prompt_of, path, off):
    assert prompt_of(path, body_for(path, [], ASK) | off).endswith("<assistant><think></think>")


def test_formats_and_forced_calls(reference):
    app, schema = App(lanec.Engine(reference)), {"type": "json_schema", "name": "x", "schema": {"const": [1]}}
    assert respond(app, {"input": "a", "text": {"format": schema}}, False).output_text == "[1]"
    [reply] = post(
        app, MESSAGES, body_for(MESSAGES, [], ASK) | {"tools": [], "output_config": {"format": schema}}
    ).objects
    assert reply["content"] == [{"type": "text", "text": "[1]"}]
    empty = {"type": "object", "additionalProperties": False}
    tools = [{"type": "function", "name": name, "parameters": empty} for name in "ab"]
    for choice in (
        tools[1],
        {"type": "allowed_tools", "mode": "required", "tools": [tools[1], {"type": "web_search"}]},
    ):
        body = {"input": "a", "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        assert [item.name for item in respond(app, body, False).output] == ["b"]
    tools = [{"name": name, "input_schema": empty} for name in "ab"]
    body = body_for(MESSAGES, [], ASK) | {"tools": tools, "tool_choice": {"type": "tool", "name": "b"}}
    assert [block["name"] for block in post(app, MESSAGES, body).objects[0]["content"]] == ["b"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"input": [{"id": "msg_1"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input[0].content[0]"),
        ({"input": []}, "input"),
        ({"max_output_tokens": "1"}, "max_output_tokens"),
        ({"reasoning": {"effort": "x"}}, "reasoning.effort"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ],
)
def test_a_refusal_names_the_responses_own_field(app, fields, param):
    reply = post(app, RESPONSES, {"input": "a"} | fields)
    assert (reply.status, reply.error["param"]) == (400, param) and f"`{param}`" in reply.error["message"]


def test_errors_have_anthropics_shape(anthropic, scripted):
    app, body = App(lanec.Engine(scripted), api_key="secret", max_body=20_000), body_for(MESSAGES, [], ASK)

    def refusal(body, path=MESSAGES, key="secret"):
        reply = post(app, path, body, headers={"x-api-key": key})
        return reply.status, reply.error and anthropic.types.ErrorResponse.model_validate(reply.objects[0]).error.type

    long = body_for(MESSAGES, [], ["a" * 9000])
    assert refusal(body) == refusal(long, f"{MESSAGES}/count_tokens") == (200, None)
    assert refusal(body, key="other") == (401, "authentication_error")
    assert refusal(body, f"{MESSAGES}/batches") == (404, "not_found_error")
    assert refusal(b"{") == refusal({"messages": [{"role": "tool"}]}) == refusal(long) == (400, "invalid_request_error")
    too_large = post(app, MESSAGES, b" " * 20_001, headers={"x-api-key": "secret"})
    assert (too_large.status, too_large.error["type"]) == (413, "request_too_large")


def test_a_stream_that_fails_ends_in_its_apis_way(reference):
    app, stuck = App(lanec.Engine(reference)), {"grammar": 'start: "a" endless\nendless: endless "b"', "tools": []}
    *_, error, failed = map(RESPONSE_EVENT.validate_python, events_of(app, RESPONSES, {"input": "a"} | stuck))
    assert (error.type, failed.response.status) == ("error", "failed") and "grammar" in failed.response.error.message
    last = events_of(app, MESSAGES, body_for(MESSAGES, [], ASK) | stuck)[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "invalid_request_error")


@pytest.mark.parametrize(("path", "sign"), [(RESPONSES, b": keep-alive\n\n"), (MESSAGES, b"event: ping\n")])
def test_a_stream_that_waits_shows_that_it_is_alive(app, monkeypatch, path, sign):
    stream = app.engine.stream

    async def late(request):
        await asyncio.sleep(0.05)
        async for update in stream(request):
            yield update

    monkeypatch.setattr("lanec.lanes.serving.completion.QUIET_SECONDS", 0.01)
    monkeypatch.setattr(app.engine, "stream", late)
    assert post(app, path, body_for(path, [], ASK) | {"stream": True}).body.startswith(sign)
