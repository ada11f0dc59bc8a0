"""Whole requests against the application, where a test must shape the model or look inside the engine."""

import asyncio
import json
import shutil
import threading

import pydantic
import pytest
from asgi_calls import post, post_async
from encoder_goldens import shared_lane
from small_lanes import small_lane
from tiny_tokenizers import byte_level

import lanec
from bench.tiny_chat import CONTEXT, VOCABULARY
from lanec.lanes.serving.app import PREPARING_THREADS, App
from lanec.lanes.serving.encoder_app import EncoderApp
from lanec.lanes.serving.fields import MAX_KEYS, ChatFields, Fields
from lanec.lanes.text import constraints, limits

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "a"}], "temperature": 0, "max_tokens": 3}


def test_a_chat_has_one_start_token_and_stops_on_any_end_token(tiny_chat, tmp_path):
    folder = shutil.copytree(tiny_chat, tmp_path / "model")  # its chat_template.jinja writes the start token
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 70]}))
    app = App(lanec.Engine(lanec.compile(weights=folder, target="numpy")))
    for token, reason in [(1, "stop"), (2, "stop"), (70, "stop"), (71, "length")]:
        [reply] = post(app, CHAT, HELLO | {"logit_bias": {token: 100}}).objects
        assert reply["choices"][0]["finish_reason"] == reason
        assert reply["usage"]["completion_tokens"] == 3 * (reason == "length")
        assert reply["usage"]["prompt_tokens"] == len("S" + "Tuser:aE" + "Tassistant:")


def test_the_engine_never_samples_padding(reference):
    size = reference.tokenizer.size
    shunned = dict.fromkeys(range(size), -100)  # so that any padding id would win
    assert size < VOCABULARY == reference.vocab_size
    with lanec.Engine(reference) as engine:
        for temperature in (0, 1):
            request = engine.wait([0], 8, temperature=temperature, logit_bias=shunned, ignore_end=True)
            assert max(request.tokens) < size


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_cannot_go_on_is_the_clients_fault(reference, stream):
    app = App(lanec.Engine(reference))
    reply = post(app, TEXT, {"prompt": "a", "grammar": 'start: "a" endless\nendless: endless "b"', "stream": stream})
    assert (reply.status, reply.error["type"]) == (200 if stream else 400, "invalid_request_error")
    assert "grammar" in reply.error["message"] and not app.engine.busy
    assert (responses(app, 200), responses(app, 400)) == (None, 1)


def test_a_request_that_outgrows_the_budget_is_the_clients_fault(monkeypatch):
    layout = small_lane("hybrid").backend.plan.state
    lane = small_lane("hybrid", memory=layout.dense_bytes + 12 * layout.page_bytes)
    monkeypatch.setattr(lane, "optional_tokenizer", byte_level())
    reply = post(App(lanec.Engine(lane)), TEXT, {"prompt": [5] * 500})
    assert reply.status == 400 and "budget" in reply.error["message"]
    assert lane.backend.usage() == (0, 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{}] * 999},
        {"messages": [{"role": "assistant", "tool_calls": [{}] * 999}]},
        {"stop_token_ids": [""] * 999},
        {"logit_bias": dict.fromkeys(map(str, range(999)), "")},
        {"response_format": {"json_schema": dict.fromkeys(map(str, range(999)), 1)}},
    ],
)
def test_many_faults_in_a_body_are_not_all_recorded(fields):
    with pytest.raises(pydantic.ValidationError) as faults:
        ChatFields.model_validate(HELLO | fields)
    assert faults.value.error_count() <= MAX_KEYS


def test_a_key_that_is_not_unicode_is_named_so():
    with pytest.raises(lanec.Error, match="a key of the body is not valid Unicode"):
        Fields.read({"\ud800": 1})


def test_a_query_counts_once_for_each_document():
    app, body = EncoderApp(shared_lane("bert_scores", "numpy"), max_body=400), {"query": "a " * 100, "truncate": True}
    assert [post(app, "/v1/rerank", body | {"documents": ["a"] * count}).status for count in (2, 3)] == [200, 413]


def test_reuse_stays_with_one_owner(reference):
    app = App(lanec.Engine(reference))
    owners = [{}, {"user": "a"}, {"user": "b"}, {"cache_salt": "a"}, {"safety_identifier": "a"}]
    owners += [{"user": "a", "cache_salt": "a"}]
    replies = [post(app, TEXT, {"prompt": [5] * 24, "max_tokens": 1} | owner).objects[0] for owner in owners * 2]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0] * 6 + [16] * 6
    assert post(app, TEXT, {"prompt": "a", "cache_salt": ""}).error["param"] == "cache_salt"


HUGE = "1" * 2_000_000


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (TEXT, {"prompt": HUGE}),
        (TEXT, {"prompt": ["a", HUGE]}),
        (TEXT, {"prompt": [5] * (CONTEXT + 1)}),
        (CHAT, {"messages": [{"role": "user", "content": HUGE}]}),
        (CHAT, {"messages": [{}] * (CONTEXT + 1)}),
        (CHAT, {"messages": [{"role": "tool", "content": HUGE + "<end>"}]}),
    ],
    ids=["text", "list", "ids", "chat", "messages", "marker"],
)
def test_a_huge_prompt_is_not_tokenised_whole(reference, monkeypatch, path, fields):
    longest, encodings = [0], limits.encodings

    def counted(backend, texts, *rest):
        longest.extend(map(len, texts))
        return encodings(backend, texts, *rest)

    monkeypatch.setattr("lanec.lanes.text.tokenizer.encodings", counted)
    assert post(App(lanec.Engine(reference)), path, fields).error["code"] == "context_length_exceeded"
    assert max(longest) < 10 * CONTEXT


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [5] * 500, "n": 128, "echo": True, "logprobs": 20}, "`echo` asks for 1,344,000"),
        ({"prompt": "a", "n": 128, "logit_bias": dict.fromkeys(range(3000), 1)}, "`logit_bias` has 384,000"),
        ({"prompt": "a", "metadata": {"a": json.loads("[" * 60 + "0," * 150_000 + "0" + "]" * 60)}}, "too many nested"),
        ({"prompt": "a", "metadata": {"a": [{}] * 300_000}}, "too many nested"),
    ],
    ids=["echo", "bias", "indents", "objects"],
)
def test_a_body_that_would_be_multiplied_is_refused(reference, fields, cause):
    assert cause in post(App(lanec.Engine(reference)), TEXT, fields).error["message"]


def test_slow_compilations_hold_up_no_other_client_and_end_with_their_own(reference, monkeypatch):
    app, gate, tried = App(lanec.Engine(reference)), threading.Event(), []

    def trial(*_):
        tried.append(gate.wait(60))
        return 'start: "a"'

    async def main():
        slow = {"prompt": "a", "grammar": " " * (constraints.LONGEST_UNTRIED + 1)}
        waiting = [asyncio.create_task(post_async(app, TEXT, slow)) for _ in range(2 * PREPARING_THREADS)]
        plain = [{"prompt": "a", "max_tokens": 1} | more for more in ({}, {"response_format": {"type": "json_object"}})]
        assert [(await post_async(app, TEXT, body)).status for body in plain] == [200, 200]
        assert not any(task.done() for task in waiting)
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
        gate.set()
        assert (await post_async(app, TEXT, slow)).status == 200

    monkeypatch.setattr(constraints, "_tried_source", trial)
    monkeypatch.setattr(constraints, "QUICK_COMPILATION", -1)
    asyncio.run(main())
    assert len(tried) <= 2 and not app.engine.busy


def responses(app, status):
    return app._metrics.registry.get_sample_value("lanec_http_responses_total", {"path": TEXT, "status": str(status)})


@pytest.mark.parametrize("spec", ["2.3", "2.4"])  # from 2.4 on, Starlette's streams do not listen for a disconnect
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_before_its_first_token_frees_its_place(reference, monkeypatch, stream, spec):
    app, inbox, sent = App(lanec.Engine(reference)), asyncio.Queue(), asyncio.Queue()
    body = json.dumps({"prompt": "a", "n": 2, "stream": stream}).encode()
    inbox.put_nowait({"type": "http.request", "body": body})

    async def never(request):
        inbox.put_nowait({"type": "http.disconnect"})
        yield await asyncio.Future()

    monkeypatch.setattr(app.engine, "stream", never)
    scope = {"type": "http", "asgi": {"spec_version": spec}, "method": "POST", "path": TEXT, "headers": []}
    asyncio.run(asyncio.wait_for(app(scope, inbox.get, sent.put), 60))
    assert responses(app, 499) == 1 and not app.engine.busy


def test_a_body_that_stalls_is_refused(reference, monkeypatch):
    monkeypatch.setattr("lanec.lanes.serving.middleware.UPLOAD_SECONDS", 0.01)
    app, inbox, sent = App(lanec.Engine(reference)), asyncio.Queue(), asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": b"{", "more_body": True})
    asyncio.run(app({"type": "http", "method": "POST", "path": TEXT, "headers": []}, inbox.get, sent.put))
    assert sent.get_nowait()["status"] == 408 and responses(app, 408) == 1


def test_a_crash_is_answered_in_json_and_raised_for_the_log(reference, monkeypatch):
    app, crashes = App(lanec.Engine(reference)), []
    monkeypatch.setattr(app.engine, "submit", lambda *_, **__: 1 / 0)

    async def logging(*call):
        with pytest.raises(ZeroDivisionError) as crash:
            await app(*call)
        crashes.append(crash)

    reply = post(logging, TEXT, {"prompt": "a"})
    assert (reply.status, reply.error["type"], len(crashes), responses(app, 500)) == (500, "server_error", 1, 1)
