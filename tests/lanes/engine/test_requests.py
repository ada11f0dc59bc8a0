"""What a request can ask for, how it ends, and the ways to wait for it."""

import asyncio
import json
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path

import numpy as np
import pytest
from compiling import compile_text
from goldens import expected
from small_lanes import CONTEXT, COUNTER, alone, drain, run_all, small_lane, tokens
from tiny_tokenizers import byte_level

import lanec

# After each token comes the one that `successor` names.
SPEAKER = """
tensor successor[267] : i32

step decode(token, pos) {
  return f32(arange(267) == successor[token])
}
"""


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return compile_text(tmp_path_factory.mktemp("counter"), COUNTER, target="cpu", context=128, threads=1)


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """After "a" it says "bcé!", and ends."""
    tokenizer, successor = byte_level(), np.ones(267, np.int32)
    ids = tokenizer.encode("abcé!", special=False)
    successor[ids[:-1]] = ids[1:]
    lane = compile_text(tmp_path_factory.mktemp("speaker"), SPEAKER, {"successor": successor}, target="numpy")
    lane.optional_tokenizer = tokenizer
    return lane


@pytest.fixture
def engine():
    lane = small_lane("hybrid")
    before = lane.backend.usage()
    with lanec.Engine(lane, max_batch=4, max_queue=8) as engine:
        yield engine
    assert lane.backend.usage() == before


def test_text_stop_strings_and_the_end_token(speaker):
    engine = lanec.Engine(speaker)
    requests = [engine.submit("a"), engine.submit("a", stop="cé"), engine.submit("a", 3), engine.submit("a", 0)]
    updates = drain(engine)
    results = [(request.text, request.finish) for request in requests]
    assert results == [("bcé!", "stop"), ("b", "stop"), ("bc\ufffd", "length"), ("", "length")]
    for request in requests:
        own = [update for update in updates if update.request is request]
        assert "".join(update.text for update in own) == request.text
        assert [token for update in own for token in update.tokens] == request.tokens
        assert [update.finish for update in own] == [None] * (len(own) - 1) + [request.finish]


def test_a_schema_and_a_grammar(speaker):
    pytest.importorskip("llguidance")
    engine = lanec.Engine(speaker, speculate="lookup")
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 4}
    flags = json.loads(engine.wait("a", 99, json_schema=schema, temperature=1, seed=0).text)
    assert list(map(type, flags)) == [bool] * 4
    request = engine.wait("a", 99, grammar='start: "yes" | "no"')
    assert (request.text, request.finish) in (("yes", "stop"), ("no", "stop"))


def test_log_probabilities_are_those_of_transformers(engine):
    ids, logits = expected("jamba")
    scores = logits - np.log(np.exp(logits.astype(float)).sum(axis=1, keepdims=True))
    engine.wait(ids, 1)  # a prefix must not stand in for rows whose logits are needed
    request = engine.wait(ids, 2, logprobs=3, prompt_logprobs=0, ignore_end=True)
    assert request.prompt_logprobs[0] is None
    ours = [entry.logprob for entry in request.prompt_logprobs[1:]]
    np.testing.assert_allclose(ours, scores[np.arange(len(ids) - 1), ids[1:]], atol=1e-4)
    assert [entry.token for entry in request.logprobs] == request.tokens
    assert [token for token, _ in request.logprobs[0].top] == np.argsort(-scores[-1])[:3].tolist()
    np.testing.assert_allclose(request.logprobs[0].logprob, scores[-1].max(), atol=1e-4)


def test_log_probabilities_survive_preemption_and_speculation():
    lane = small_lane("attention")
    tight = small_lane("attention", memory=8 * lane.backend.plan.state.page_bytes)
    jobs = [(tokens(140, n), 70, {"logprobs": 1, "prompt_logprobs": 1}) for n in range(3)]
    (roomy, _), (squeezed, stats) = run_all(lane, jobs), run_all(tight, jobs, speculate="lookup")
    assert stats["preemptions"] > 0
    assert [(len(r.prompt_logprobs), len(r.logprobs)) for r in roomy] == [(140, 70)] * 3
    assert [(r.prompt_logprobs, r.logprobs) for r in squeezed] == [(r.prompt_logprobs, r.logprobs) for r in roomy]


def test_earlier_calls_are_part_of_a_prefix(counter):
    engine, prompt = lanec.Engine(counter), [1] * 30
    requests = [engine.wait(prompt, 1, calls=[("encode", (by,))]) for by in (2, 3, 2)] + [engine.wait(prompt, 1)]
    assert [(r.tokens, r.cached_tokens) for r in requests] == [([4], 0), ([5], 0), ([4], 16), ([2], 0)]


def test_one_failure_harms_no_other_request(counter):
    class Broken:
        finished = False
        accept = None

        def mask(self, logits):
            raise ValueError("broken")

    jobs = [([8], 10, {}), ([3], 10, {}), ([1, 7, 1], 5, {}), ([9], 5, {"constraint": Broken()}), ([0], 7, {})]
    requests, _ = run_all(counter, jobs)
    assert [request.finish for request in requests] == ["length", "error", "error", "error", "length"]
    assert [len(request.tokens) for request in requests] == [10, 4, 0, 0, 7]
    assert requests[0].tokens == alone(counter, [8], 10)
    assert "unlucky" in str(requests[1].error)
    assert "broken" in str(requests[3].error)
    with pytest.raises(lanec.Error, match="unlucky"):
        lanec.Engine(counter).wait([7])


def test_a_draft_that_fails_a_check_is_only_a_wrong_draft(counter, tmp_path):
    sevens = compile_text(tmp_path, "step decode(token, pos) {\n return f32(arange(16) == 7)\n}", target="numpy")
    (request,), _ = run_all(counter, [([8], 12, {})], speculate=sevens)
    assert request.tokens == alone(counter, [8], 12)


def test_lookup_takes_long_strides_through_a_repetition(counter):
    (request,), stats = run_all(counter, [([0], 120, {"calls": [("encode", (1,))]})], speculate="lookup")
    assert request.tokens == [2 * n % 16 for n in range(1, 121)]
    assert stats["passes"] < 25


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([67], {}, "not a token id"),
        ([1] * (CONTEXT + 1), {}, f"{CONTEXT + 1} tokens, but the context holds {CONTEXT}"),
        ("text", {}, "no tokenizer"),
        ([1], {"temprature": 1}, "did you mean `temperature`"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"logprobs": -1}, "logprobs"),
        ([1], {"calls": [("encode", ())]}, "no step `encode`"),
        ([1], {"calls": [("decode", (1, 0))]}, "in the prompt"),
        ([1], {"calls": ("encode", ())}, "each of `calls`"),
        ([1], {"constraint": 3}, "`constraint` cannot be int"),
        ([1], {"grammar": "x", "json_schema": {}}, "only one of"),
    ],
)
def test_bad_requests_are_refused_at_once(engine, prompt, options, message):
    with pytest.raises(lanec.Error, match=message):
        engine.submit(prompt, **options)
    assert not engine.busy


def test_the_queue_is_bounded_and_cancelling_frees_a_place_and_state(engine):
    before = engine.stats()["state_bytes"]
    requests = [engine.submit([n], ignore_end=True) for n in range(8)]
    with pytest.raises(lanec.QueueFull):
        engine.submit([1])
    engine.step()
    assert (engine.stats()["running"], engine.stats()["waiting"]) == (4, 4)
    for request in requests * 2:
        engine.cancel(request)
    assert {request.finish for request in requests} == {"cancelled"}
    assert (engine.busy, engine.step()) == (False, [])
    engine.clear_prefixes()
    assert engine.stats()["state_bytes"] == before
    assert engine.wait(tokens(CONTEXT - 2), ignore_end=True).finish == "context"
    last = engine.submit([1])
    engine.close()
    assert last.finish == "cancelled"
    with pytest.raises(lanec.Error, match="closed"):
        engine.submit([1])


def test_an_engine_that_is_dropped_frees_its_state():
    lane = small_lane("hybrid")
    before, engine = lane.backend.usage(), lanec.Engine(lane)
    engine.submit(tokens(50), 2)
    drain(engine)
    assert lane.backend.usage() != before
    del engine
    assert lane.backend.usage() == before


def test_an_interrupted_step_can_be_made_again(engine, monkeypatch):
    request, run = engine.submit(tokens(9), 9, ignore_end=True), engine.lane.backend.run

    def interrupted(*args):
        run(*args)
        raise KeyboardInterrupt

    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(engine.lane.backend, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            engine.step()
    drain(engine)
    assert request.tokens == alone(engine.lane, tokens(9), 9)


def test_threads_that_come_and_go(engine):
    def client(n):
        got = []
        for update in engine.updates(tokens(5 + n % 7 * 9, n % 3), 20, ignore_end=True):
            got += update.tokens
            if n % 4 == 0:
                break
        return got

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(client, range(84)))
    for n, got in enumerate(results):
        assert got == alone(engine.lane, tokens(5 + n % 7 * 9, n % 3), 20 if n % 4 else len(got))


def test_asyncio_streams_and_leaving_cancels(engine):
    class Slow:
        """It keeps its request from finishing before the reader leaves."""

        finished = False

        def mask(self, logits):
            time.sleep(0.05)
            return logits

        def accept(self, token):
            pass

    async def whole(n):
        return [token async for update in engine.stream([n], 20, ignore_end=True) for token in update.tokens]

    async def leave():
        request = engine.submit([1], ignore_end=True, constraint=Slow())
        async with aclosing(engine.stream(request)) as updates:
            await anext(updates)
        return [update async for update in engine.stream(request)][-1].finish

    async def main():
        return await asyncio.gather(leave(), *map(whole, range(6)))

    assert asyncio.run(main()) == ["cancelled", *(alone(engine.lane, [n], 20) for n in range(6))]


def test_the_example_serves_its_input(speaker, monkeypatch, capsys):
    example = Path(__file__).parents[3] / "examples" / "serving_loop.py"
    assert len(example.read_text().splitlines()) <= 30
    monkeypatch.setattr(lanec, "compile", lambda weights, **_: speaker)
    monkeypatch.setattr(sys, "argv", [example.name, "weights"])
    monkeypatch.setattr(sys, "stdin", iter(["a\n", "x" * 5000 + "\n", "c\n"]))
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr()
    assert sorted(printed.out.splitlines()) == ["a -> bcé!", "c -> é!"]
    assert "the context holds" in printed.err
