"""/tokenize, /detokenize, reranking's dialects, `truncate`, CORS and the access log."""

import json

import pytest
from asgi_calls import post
from encoder_goldens import shared_lane
from starlette.testclient import TestClient
from tokenizers import Tokenizer

import lanec
from lanec.lanes.serving.settings import Settings

HELLO = [{"role": "user", "content": "<end> the sky"}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
LOCAL, OURS, THEIRS = "http://localhost:5173", "https://llm.example.com", "https://other.example"


@pytest.fixture(scope="module")
def app(reference):
    return Settings().app(reference)


def reply(app, path, **body):
    answered = post(app, path, body)
    assert answered.status == 200, answered.error
    return answered.objects[0]


def test_tokenize_gives_the_tokenizers_ids(app, tiny_chat):
    witness, text = Tokenizer.from_file(str(tiny_chat / "tokenizer.json")), "the sky<end>ü" + "a" * 3000
    framed, bare = witness.encode(text), witness.encode(text, add_special_tokens=False)
    assert reply(app, "/tokenize", content=text)["tokens"] == bare.ids
    assert reply(app, "/tokenize", prompt=text, add_special_tokens=False)["tokens"] == bare.ids
    assert reply(app, "/tokenize", content=text, add_special=True)["tokens"] == framed.ids
    wanted = {"tokens": framed.ids, "count": len(framed.ids), "max_model_len": 2048, "token_strs": framed.tokens}
    assert reply(app, "/tokenize", prompt=text, model="any", return_token_strs=True) == wanted
    assert reply(app, "/detokenize", tokens=bare.ids) == {"content": text, "prompt": text}
    pieces = reply(app, "/tokenize", content=" skyü", with_pieces=True)["tokens"]
    assert [one["piece"] for one in pieces] == [" sky", [0xC3], [0xBC]]
    witness.encode_special_tokens = True
    plain = reply(app, "/tokenize", content=text, parse_special=False, add_special=True)["tokens"]
    assert plain == witness.encode(text).ids != framed.ids


def test_tokenize_gives_a_chats_prompt(app):
    opened = reply(app, "/tokenize", messages=HELLO, tools=TOOLS)
    usage = reply(app, "/v1/chat/completions", messages=HELLO, tools=TOOLS, max_tokens=1)["usage"]
    assert opened["count"] == usage["prompt_tokens"]
    closed = reply(app, "/tokenize", messages=HELLO, add_generation_prompt=False)["tokens"]
    assert reply(app, "/detokenize", tokens=closed)["content"] == "<start><turn>user:<end> the sky<end>"
    assert closed.count(1) == 1  # the message's own `<end>` is text


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/tokenize", {}, "exactly one of"),
        ("/tokenize", {"content": "a", "prompt": "a"}, "exactly one of"),
        ("/tokenize", {"content": 1}, "`content`"),
        ("/tokenize", {"prompt": "\ud800"}, "lone surrogate"),
        ("/tokenize", {"prompt": "a" * 400_000}, "more than 262,144"),
        ("/tokenize", {"messages": HELLO, "add_special_tokens": True}, "`add_special_tokens`"),
        ("/detokenize", {"tokens": [-1]}, "`tokens[0]`"),
        ("/detokenize", {"tokens": [10**30]}, "no token's"),
    ],
)
def test_bad_bodies_are_refused(app, path, body, words):
    answered = post(app, path, body)
    assert answered.status == 400 and words in answered.error["message"]


def test_rerank_has_three_paths_and_cuts_only_when_asked():
    lane = shared_lane("bert_scores", "numpy")
    strict, cutting = Settings().app(lane), Settings(truncate=True).app(lane)
    short, long = {"query": "a", "documents": ["a b", "b"]}, {"query": "a", "documents": ["a b " * 90, "b"]}
    wanted = reply(strict, "/v1/rerank", **short)["results"]
    assert len(wanted) == 2 and reply(strict, "/rerank", top_n=0, **short)["results"] == wanted
    assert reply(strict, "/v2/rerank", max_tokens_per_doc=2, priority=1, **long)["results"] == wanted
    assert post(strict, "/v2/rerank", long).status == post(cutting, "/rerank", long | {"truncate": False}).status == 400
    assert post(strict, "/rerank", long | {"truncate_prompt_tokens": 5}).status == 400
    cut = reply(strict, "/rerank", truncate=True, **long)["results"]
    assert reply(cutting, "/rerank", **long)["results"] == cut != wanted
    assert reply(strict, "/rerank", truncate_prompt_tokens=-1, **long)["results"] == cut


def test_truncate_needs_an_encoder(reference):
    with pytest.raises(lanec.Error, match="no model here does either"):
        Settings(truncate=True).app(reference)


@pytest.mark.parametrize(
    ("settings", "readers"),
    [
        ({"allow_origins": [OURS]}, []),
        ({"cors": True}, [LOCAL]),
        ({"cors": True, "allow_origins": [OURS]}, [LOCAL, OURS]),
        ({"cors": True, "api_key": "sesame"}, [LOCAL, OURS, THEIRS, "null"]),
    ],
)
def test_cors_lets_only_admitted_pages_read(reference, settings, readers):
    client = TestClient(Settings(**settings).app(reference), base_url="http://127.0.0.1:8000")
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization, x-stainless-os"}
    for origin in (LOCAL, OURS, THEIRS, "null"):
        preflight = client.options("/tokenize", headers={"origin": origin, **asks})
        keyless = client.post("/tokenize", json={"content": "a"}, headers={"origin": origin})
        health = client.get("/health", headers={"origin": origin})
        assert (preflight.status_code == 200) == (origin in readers)
        assert (keyless.status_code == 401) == ("api_key" in settings)
        for response in (preflight, keyless, health):
            assert response.headers.get("access-control-allow-origin") == (origin if origin in readers else None)
            assert "access-control-allow-credentials" not in response.headers


def test_the_access_log_holds_nothing_that_a_client_wrote(tiny_chat, capsys):
    lanes = [lanec.compile(weights=tiny_chat, target="numpy") for _ in range(2)]
    app = Settings(["a", "b"], api_key="secret", access_log=True).app(*lanes)
    client = TestClient(app, headers={"authorization": "Bearer secret", "user-agent": "secret"}, client=("::1", 1))
    client.post("/tokenize?key=secret", json={"content": "secret", "model": "b"})
    client.post("/tokenize", json={"content": "secret", "model": "secret"})
    client.get("/v1/models/secret")
    TestClient(app, client=("secret", 1)).request("SECRET", "/secret")
    log = capsys.readouterr().err
    assert "secret" not in log.lower()
    keys = ("client", "method", "path", "model", "status")
    assert [tuple(map(json.loads(line).get, keys)) for line in log.splitlines()] == [
        ("::1", "POST", "/tokenize", "b", 200),
        ("::1", "POST", "/tokenize", None, 404),
        ("::1", "GET", "/v1/models", None, 404),
        (None, "other", "other", None, 401),
    ]
