"""Embeddings, reranking and translation over HTTP."""

import asyncio
import json
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import openai
import pytest
from encoder_goldens import FOLDER, assert_close, expected, hidden_states, shared_lane, unit

import lanec
from bench.tiny_chat import serving
from lanec.lanes.serving.batching import Batcher

pytestmark = pytest.mark.slow

TEXTS = expected("bert")["texts"].tolist()
VECTORS = [unit(rows.mean(0)) for rows in hidden_states()]


def served(case, *flags):
    return serving("--weights", FOLDER / case, "--target", "numpy", "--cache", "f32", "--name", case, *flags)


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def post(server, path, **body):
    try:
        response = build_opener(ProxyHandler({})).open(Request(server.url + path, json.dumps(body).encode()))
    except HTTPError as refusal:
        response = refusal
    with response:
        return response.status, json.load(response)


@pytest.fixture(scope="module")
def embedder():
    with served("bert") as server:
        yield server


@pytest.mark.parametrize("format", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_openai_client_gets_embeddings(embedder, format):
    with client_of(embedder) as client:
        reply = client.embeddings.create(model="bert", input=TEXTS, **format)
        assert_close([one.embedding for one in reply.data], VECTORS)
        assert reply.usage.prompt_tokens == expected("bert")["lengths"].sum()
        for given in (TEXTS[3], [2, 5, 3], [[2, 5, 3]]):
            assert_close(client.embeddings.create(model="bert", input=given, **format).data[0].embedding, VECTORS[3])
        assert [model.id for model in client.models.list()] == ["bert"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": "a " * 60}, "62 tokens, but the model takes 48"),
        ({"input": []}, "at least one id"),
        ({"input": [""] * 2049}, "2048"),
        ({"input": [[2, 99, 3]]}, "99"),
        ({"input": [5, 6, 7]}, "check_embedding_ctx_length=False"),
        ({"input": [[2, 5, 3], [2, 5]]}, "input 2 lack this model's special tokens, as in [2, …, 3]"),
        ({"input": [[5, 3]]}, "special tokens"),
        ({"input": "a", "prompt_name": "title"}, "this checkpoint has query, document"),
        ({"input": "a", "dimensions": 33}, "from 1 to 32"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"inputs": "a"}, "input"),
        ({"input": "a", "input_type": "query"}, "give `prompt_name`"),
        ({"input": "a", "dimension": 8}, "did you mean `dimensions`"),
    ],
)
def test_refusals(embedder, body, words):
    status, reply = post(embedder, "/v1/embeddings", **body)
    assert status == 400 and words in reply["error"]["message"]


def test_fields_that_change_no_vector_are_accepted(embedder):
    others = {"keep_alive": "5m", "request_id": "x", "priority": 1, "embed_dtype": "float32"}
    assert post(embedder, "/v1/embeddings", input="a", **others) == post(embedder, "/v1/embeddings", input="a")


def test_a_text_is_cut_on_request_and_other_paths_are_absent(embedder):
    assert post(embedder, "/v1/embeddings", input="a " * 60, truncate=True)[1]["usage"]["total_tokens"] == 48
    for path in ("/v1/completions", "/v1/rerank"):
        status, reply = post(embedder, path, prompt="a")
        assert status == 404 and "/v1/embeddings" in reply["error"]["message"]


def test_a_prompt_is_chosen_by_name_and_vectors_are_cut():
    changes = ["--set", 'pooling.prompts.query="a "', "--set", "pooling.truncate_dim=8"]
    with served("bert", *changes) as server:
        reply = post(server, "/v1/embeddings", input=TEXTS[0], prompt_name="query")[1]
    assert_close(reply["data"][0]["embedding"], shared_lane("bert", "numpy").embed("a " + TEXTS[0])[:8])


def test_rerank():
    golden = expected("bert_scores")
    documents, best = [{"text": TEXTS[0]}, *TEXTS[1:]], np.argsort(-golden["logits"])[:3]
    with served("bert_scores") as server:
        body = {"query": str(golden["query"]), "top_n": 3, "return_documents": True}
        results = post(server, "/v1/rerank", documents=documents, **body)[1]["results"]
        assert post(server, "/v1/rerank", documents=[], **body)[1]["results"] == []
    assert [(one["index"], one["document"]["text"]) for one in results] == [(index, TEXTS[index]) for index in best]
    assert_close([one["relevance_score"] for one in results], 1 / (1 + np.exp(-golden["logits"][best])))


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
def test_a_completion_of_an_encoder_and_decoder():
    answer = json.loads((FOLDER / "t5_flan" / "answers.json").read_text())[0]
    with served("t5_flan") as server, client_of(server) as client:
        reply = client.completions.create(model="t5_flan", prompt=answer["prompt"], max_tokens=12, temperature=0)
    assert reply.choices[0].text == answer["text"]
    assert reply.usage.prompt_tokens == len(shared_lane("t5_flan", "numpy").encode(answer["prompt"]))


def test_requests_share_batches_and_fail_or_leave_alone(monkeypatch):
    lane, batches = shared_lane("bert", "numpy"), []
    call, text = lane.call, ([2, 5, 3],)
    monkeypatch.setattr(lane, "chunk", 12)
    monkeypatch.setattr(lane, "call", lambda step, calls: batches.append(len(calls)) or call(step, calls))

    async def requests():
        batcher = Batcher(lane, "embed")
        endless = asyncio.create_task(batcher.run([text] * 1000))
        short, bad = await asyncio.gather(batcher.run([text] * 2), batcher.run([([2, 99, 3],)]), return_exceptions=True)
        endless.cancel()
        await batcher.run([text])
        batcher.close()
        with pytest.raises(lanec.Error, match="shutting down"):
            await batcher.run([text])
        return short, bad

    short, bad = asyncio.run(requests())
    assert_close(short, [VECTORS[3]] * 2)
    assert isinstance(bad, lanec.Error)
    assert batches[0] == 4 and sum(batches) < 30
