"""`generate` and `submit` take the same options, and give the same answers."""

import asyncio
import inspect
import json
import threading
from pathlib import Path

import numpy as np
import pytest
from compiling import compile_text
from goldens import golden_lane
from small_lanes import CHUNK, COUNTER, KINDS, alone, drain, run_all, small_lane, state_of, tokens

import lanec
from bench.tiny_chat import write_checkpoint
from lanec.lanes.text import constraints

every_kind = pytest.mark.parametrize("kind", KINDS)
FEW = {"logit_bias": {4: 50, 5: 50}}  # so that the text repeats itself
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}}}]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return lanec.compile(weights=write_checkpoint(tmp_path_factory.mktemp("chat")), threads=1)


def both(lane, *args, **options):
    """A generation that has run, once the engine has given the same."""
    generation = lane.generate(*args, **options)
    assert "".join(generation) == generation.text
    with lanec.Engine(lane) as engine:
        request = engine.wait(*args, **options)
    for name in ("text", "tokens", "finish", "logprobs", "prompt_logprobs", "prompt_tokens"):
        assert getattr(generation, name) == getattr(request, name)
    assert [call[1:] for call in generation.tool_calls] == [call[1:] for call in request.tool_calls]
    return generation


@pytest.mark.parametrize("quick", [1, 0])
def test_a_schema_and_a_grammar(chat, monkeypatch, quick):
    pytest.importorskip("llguidance")
    monkeypatch.setattr(constraints, "QUICK_MASK", quick)
    schema = CITY | {"additionalProperties": False}
    assert json.loads(both(chat, "a", json_schema=schema, temperature=1, seed=0).text)["city"] in ("Oslo", "Rome")
    threads = set(threading.enumerate())
    generation = chat.generate("a", grammar='start: "abc"', sequence=(sequence := chat.sequence()))
    assert ("".join(generation), generation.finish) == ("abc", "stop") and set(threading.enumerate()) <= threads
    assert sequence.tokens == chat.encode("a") + generation.tokens


def test_a_stream_compiles_its_grammar_off_the_event_loop(chat, monkeypatch):
    pytest.importorskip("llguidance")
    threads, matcher = [], constraints._matcher
    monkeypatch.setattr(constraints, "_matcher", lambda *x: threads.append(threading.current_thread()) or matcher(*x))

    async def text(engine):
        return "".join([update.text async for update in engine.stream("a", 9, grammar='start: "abc"')])

    with lanec.Engine(chat) as engine:
        assert asyncio.run(text(engine)) == "abc" and threads and threading.current_thread() not in threads


def test_log_probabilities():
    lane, prompt = small_lane("hybrid"), tokens(3 * CHUNK)
    generation = both(lane, prompt, 5, logprobs=2, prompt_logprobs=0, ignore_end=True)
    ids = prompt + generation.tokens
    rows = lane.sequence().prefill(ids[:-1], all_logits=True)
    scores = (rows - np.logaddexp.reduce(rows, axis=1, keepdims=True))[range(len(rows)), ids[1:]]
    ours = [entry.logprob for entry in generation.prompt_logprobs[1:] + generation.logprobs]
    np.testing.assert_allclose(ours, scores, atol=1e-5)
    assert both(lane, prompt, 0, prompt_logprobs=0).prompt_logprobs == generation.prompt_logprobs
    (sequence := lane.sequence()).prefill(prompt[:9])
    list(rest := lane.generate(prompt[9:], 0, prompt_logprobs=0, sequence=sequence))
    assert rest.prompt_logprobs == [None, *generation.prompt_logprobs[10:]]


def test_an_adapter():
    folder = Path(__file__).parents[1] / "peft"
    lane, logits = golden_lane("llama_untied_biases", "cpu", lora_rank=4, threads=1), np.load(folder / "logits.npy")
    adapted, plain = (both(lane, range(9), 1, adapter=x, logprobs=0, ignore_end=True) for x in (folder, None))
    best = logits[8].max() - np.logaddexp.reduce(logits[8])
    assert adapted.logprobs[0].logprob == pytest.approx(best, abs=1e-4) and adapted.logprobs != plain.logprobs


def test_tool_calls_come_parsed_and_a_chat_goes_on_after_them(chat):
    pytest.importorskip("llguidance")
    question = {"role": "user", "content": "Weather?"}
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    generation = both(chat, [question], 99, **options)
    (call,) = generation.tool_calls
    assert (generation.text, call.name, list(call.arguments)) == ("", "weather", ["city"])
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    answer = both(chat, [question, generation.message, result], 5, tools=TOOLS, ignore_end=True)
    assert (answer.tool_calls, answer.message) == ([], {"role": "assistant", "content": answer.text})
    assert answer.prompt_tokens > generation.prompt_tokens + len("rain")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([1], {"tools": TOOLS}, "need a chat"),
        ("a", {"tools": TOOLS, "raw": True}, "need a chat"),
        ("a", {"tools": TOOLS, "grammar": 'start: "a"'}, "combined with `grammar`"),
        ("a", {"tool_choice": "required"}, "not in `tools`"),
        ("a", {"speculate": "guess"}, "`speculate` cannot be"),
        ("a", {"speculate": "draft"}, "has no step `draft"),
        ("a", {"beams": 2, "logprobs": 0}, "cannot be combined with `logprobs`"),
        ("a", {"sequence": 3}, "one of this lane's"),
        ("a", {"logprob": 1}, "did you mean `logprobs`"),
    ],
)
def test_refusals(chat, prompt, options, cause):
    for start in (chat.generate, lanec.Engine(chat).submit):
        with pytest.raises(lanec.Error, match=cause):
            start(prompt, **options)


@every_kind
@pytest.mark.parametrize("draft", ["lookup", "another"])
def test_speculative_decoding_changes_no_token_and_leaves_a_callers_sequence_right(kind, draft, monkeypatch):
    lane, prompt, passes = small_lane(kind), tokens(6) * 4, []
    speculate = "lookup" if draft == "lookup" else small_lane("attention" if kind == "recurrent" else "recurrent")
    plain, run = alone(lane, prompt, 150, **FEW), lane.backend.run
    monkeypatch.setattr(lane.backend, "run", lambda *args: passes.append(1) or run(*args))
    monkeypatch.setattr(lane.backend, "rescan", lambda *args, f=lane.backend.rescan: (f(*args), passes.pop()))
    assert alone(lane, prompt, 150, speculate=speculate, **FEW) == plain
    assert len(passes) <= (120 if draft == "lookup" else 150)
    with lane.sequence() as ours, lane.sequence() as theirs:
        assert alone(lane, prompt, 150, speculate=speculate, sequence=ours, **FEW) == plain
        theirs.prefill(prompt + plain)
        np.testing.assert_array_equal(ours.decode(1), theirs.decode(1))


def test_a_draft_lane_that_runs_out_of_context_is_dropped():
    lane = small_lane("attention")
    (request,), stats = run_all(lane, [(tokens(50), 9, {"speculate": small_lane("attention", context=32)})])
    assert (request.tokens, stats["draft_failures"]) == (alone(lane, tokens(50), 9), 1)


@every_kind
def test_the_engine_continues_a_sequence_in_a_crowd_and_caches_nothing_of_it(kind):
    lane, prompt = small_lane(kind), tokens(100)
    with lanec.Engine(lane, speculate="lookup") as engine, lane.sequence() as sequence, lane.sequence() as plain:
        sequence.prefill(prompt[:20])
        engine.submit([1], 50, ignore_end=True)
        request = engine.submit(prompt[20:], 60, sequence=sequence, ignore_end=True, **FEW)
        with pytest.raises(lanec.Error, match="another request"):
            engine.submit([1], sequence=sequence)
        while engine.busy:
            engine.step()
            assert not request.tokens or sequence.tokens == prompt + request.tokens
        assert (request.tokens, request.cached_tokens) == (alone(lane, prompt, 60, **FEW), 0)
        plain.prefill(prompt + request.tokens)
        np.testing.assert_array_equal(sequence.decode(1), plain.decode(1))
        assert engine.wait(prompt, 1).cached_tokens == 0


@pytest.mark.parametrize("steps", [0, 1, 9])
def test_a_cancelled_request_leaves_all_of_its_prompt_in_a_sequence_or_none(steps):
    lane = small_lane("hybrid")
    with lanec.Engine(lane) as engine, lane.sequence() as sequence, lane.sequence() as plain:
        sequence.decode(1)
        request = engine.submit(tokens(3 * CHUNK), sequence=sequence, ignore_end=True)
        for _ in range(steps):
            engine.step()
        engine.cancel(request)
        plain.prefill([1, *tokens(3 * CHUNK), *request.tokens] if steps > 3 else [1])
        assert (sequence.tokens, state_of(sequence)) == (plain.tokens, state_of(plain))
        assert engine.wait([2], 1, sequence=sequence, ignore_end=True).finish == "length"


def test_calls_that_came_before_a_failed_prompt_are_undone_too(tmp_path):
    lane = compile_text(tmp_path, COUNTER, target="cpu", context=64, threads=1)
    sequence, options = lane.sequence(), {"calls": [("encode", (2,))]}
    with pytest.raises(lanec.Error, match="unlucky"):
        alone(lane, [1, 7], 1, sequence=sequence, **options)
    assert state_of(sequence) == state_of(lane.sequence())
    assert alone(lane, [1], 1, sequence=sequence, **options) == [4] and sequence.state["shift"] == 2


def test_a_preempted_request_keeps_a_callers_sequence():
    roomy = small_lane("attention")
    lane = small_lane("attention", memory=4 * roomy.backend.plan.state.page_bytes)
    with lanec.Engine(lane, prefix_cache=False) as engine, lane.sequence() as sequence:
        engine.submit(tokens(35), 29, ignore_end=True)
        request = engine.submit(tokens(55, 1), 60, sequence=sequence, ignore_end=True)
        drain(engine)
        assert request.tokens == sequence.tokens[55:] == alone(roomy, tokens(55, 1), 60)
        assert engine.stats()["preemptions"] == 1


@every_kind
def test_beams_in_a_crowd_and_after_preemption(kind):
    lane = small_lane(kind)
    jobs = [(tokens(30, n), 12, {"beams": beams}) for n, beams in enumerate([1, 3, 4, CHUNK + 5])]
    expected = [alone(small_lane(kind, chunk=512), ids, count, **rest) for ids, count, rest in jobs]
    assert [request.tokens for request in run_all(lane, jobs, speculate="lookup")[0]] == expected
    layout = lane.backend.plan.state
    tight = small_lane(kind, memory=6 * layout.dense_bytes + 10 * layout.page_bytes)
    requests, stats = run_all(tight, jobs[:3])
    assert [request.tokens for request in requests] == expected[:3] and stats["preemptions"] > 0


def test_generate_runs_the_programs_own_prefill_once(tmp_path):
    own = "step prefill(tokens[T], pos) {\n total := 0\n return f32(arange(16) == 9)\n}"
    lane = compile_text(tmp_path, COUNTER + own, target="numpy", context=64)
    assert alone(lane, [1], 3) == alone(lane, [1, 2], 3) == [9, 10, 11]
    assert lanec.Engine(lane).wait([1], 3).tokens == [2, 3, 4]


@pytest.mark.parametrize("options", [{}, {"speculate": "lookup"}])
def test_an_abort_or_an_interrupt_ends_a_generation_with_its_sequence_in_step(options, monkeypatch):
    lane = small_lane("attention")
    for fault, cause in ((lane.abort, lanec.Error), (lambda: exit(), SystemExit)):
        count, run, sequence = iter(range(99)), lane.backend.run, lane.sequence()
        with monkeypatch.context() as patch:
            patch.setattr(lane.backend, "run", lambda *x, f=fault, c=count, r=run: (next(c) == 12 and f(), r(*x))[1])
            generation = lane.generate([4], ignore_end=True, sequence=sequence, logit_bias={4: 99}, **options)
            with pytest.raises(cause):
                list(generation)
        assert (sequence.tokens, generation.finish, list(generation)) == ([4, *generation.tokens], None, [])


def test_help_lists_the_options_with_their_defaults(chat):
    generate, submit = (inspect.signature(x).parameters for x in (chat.generate, lanec.Engine(chat).submit))
    assert generate == submit and [*generate][:2] == ["prompt", "max_tokens"]
    defaults = {name: x.default for name, x in generate.items() if x.kind == x.KEYWORD_ONLY}
    assert (defaults["top_p"], defaults["tool_choice"], len(defaults)) == (1, "auto", len(generate) - 2)
    assert both(chat, "a", max_tokens=3, **defaults).tokens == both(chat, "a", 3).tokens


def test_a_prompt_with_an_id_past_the_logits_is_not_scored(chat):
    with pytest.raises(lanec.Error, match="holds 288, which has no logit"):
        chat.generate([3, 288], 0, prompt_logprobs=0)
