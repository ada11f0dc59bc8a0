"""Several models on one port: picking, and sharing the memory and the cores."""

import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
import soundfile
from asgi_calls import post
from encoder_goldens import FOLDER, assert_close, new_lane, shared_lane
from tiny_whisper import WHISPER, chirps

import lanec
from bench.tiny_chat import serving
from lanec.cli import main
from lanec.lanes.backends import turns
from lanec.lanes.backends.budget import Budget, Charge, Crowded, share
from lanec.lanes.serving.settings import Settings

TEXT = "/v1/completions"


def test_a_request_picks_its_model(tiny_chat):
    short = lanec.compile(weights=tiny_chat, target="numpy", context=8)
    lanes = [new_lane("bert", "numpy"), lanec.compile(weights=tiny_chat, target="numpy"), short]
    app = Settings(["embed", "long", "short"]).app(*lanes)
    body = {"prompt": "a", "max_tokens": 10, "ignore_eos": True}
    for given, name, tokens in [({}, "long", 10), ({"model": "short", "user": "x" * 20000}, "short", 6)]:
        (reply,) = post(app, TEXT, body | given).objects
        assert (reply["model"], reply["usage"]["completion_tokens"]) == (name, tokens)
    assert post(app, "/v1/embeddings", {"input": "a"}).objects[0]["model"] == "embed"
    for given, status, words in [
        (body | {"model": "shorts"}, 404, "did you mean `short`"),
        (body | {"model": "embed"}, 400, "those that do are `long`, `short`"),
        (body | {"model": ["long"]}, 400, "`model`"),
        (b"{", 400, "not valid JSON"),
    ]:
        reply = post(app, TEXT, given)
        assert reply.status == status and words in reply.error["message"]
    sample = app._metrics.registry.get_sample_value
    assert [sample("lanec_generated_tokens_total", {"model": name}) for name in ("long", "short")] == [10, 6]
    assert sample("lanec_first_token_seconds_count", {"model": "short"}) == 1
    assert sample("lanec_http_responses_total", {"path": TEXT, "status": "200"}) == 2


def test_names_must_match_the_models(tiny_chat, capsys):
    for names, message in [(["--name", "a"], "2 of `weights`, but 1 of `name`"), ([], "two models are named")]:
        assert main(["serve", *["--weights", str(tiny_chat)] * 2, "--target", "numpy", "--port", "0", *names]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_four_kinds_of_model_share_a_process(tiny_chat, reference):
    models = {"chat": tiny_chat, "embed": FOLDER / "bert", "rerank": FOLDER / "bert_scores", "speech": WHISPER}
    flags = [flag for name, weights in models.items() for flag in ("--weights", weights, "--name", name)]
    soundfile.write(audio := io.BytesIO(), chirps(1, 3, 16000), 16000, format="WAV")
    with serving(*flags, "--target", "numpy", "--cache", "f32", "--context", 1000) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        contexts = {card.id: card.max_model_len for card in client.models.list()}
        assert list(contexts) == list(models) and (contexts["chat"], contexts["embed"]) == (1000, 48)
        hello = [{"role": "user", "content": "a"}]
        reply = client.chat.completions.create(model="chat", messages=hello, max_tokens=6, temperature=0)
        assert reply.choices[0].message.content == "".join(reference.generate("a", 6))
        vector = client.embeddings.create(model="embed", input="a").data[0].embedding
        assert_close(vector, shared_lane("bert", "numpy").embed("a"))
        ranking = client.post("/rerank", cast_to=object, body={"model": "rerank", "query": "a", "documents": ["b"]})
        assert ranking["model"] == "rerank" and len(ranking["results"]) == 1
        file = ("a.wav", audio.getvalue() + bytes(5 << 20))  # over the limit of the other paths
        assert client.audio.transcriptions.create(model="speech", file=file).text
        with pytest.raises(openai.BadRequestError, match="does not serve"):
            client.audio.transcriptions.create(model="chat", file=("a.wav", b"a"))
        with pytest.raises(openai.APIStatusError, match="413"):
            client.embeddings.create(model="embed", input="a" * (5 << 20))


@pytest.mark.slow
def test_engines_that_share_a_budget_wait_for_each_other(tiny_chat):
    def lane(**options):
        return lanec.compile(weights=tiny_chat, target="cpu", threads=1, chunk=32, **options)

    alone, prompts = lane(), [[5 + number] * 100 for number in range(6)]
    expected = [lanec.Engine(alone).wait(prompt, 150, ignore_end=True).tokens for prompt in prompts]
    with alone.sequence() as sequence:
        sequence.reserve(300)
        limit = alone.budget.used  # one request fits, and two do not
    app = Settings(["a", "b"]).app(lane(memory=limit), lane(memory=limit))
    engines, most = [member.engine for member in app.members], []

    def answer(number):
        tokens = []
        for update in engines[number % 2].updates(prompts[number], 150, ignore_end=True):
            most.append(sum(engine.lane.budget.used for engine in engines))
            tokens += update.tokens
        return tokens

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, range(6))) == expected
    assert max(most) <= limit and all(engine.stats()["preemptions"] for engine in engines)
    with pytest.raises(lanec.OutOfMemory):
        engines[0].wait([5] * 400, 1)
    assert engines[1].wait(prompts[0], 150, ignore_end=True).tokens == expected[0]
    app.close()


@pytest.mark.slow
def test_a_recording_that_is_crowded_out_waits_without_holding_memory(tiny_chat):
    options = {"target": "cpu", "cache": "f32", "threads": 1, "memory": 64 << 20}
    speech, chat = lanec.compile(weights=WHISPER, **options), lanec.compile(weights=tiny_chat, target="numpy")
    app = Settings(["speech", "chat"]).app(speech, chat)
    soundfile.write(audio := io.BytesIO(), chirps(1, 3, 16000), 16000, format="WAV")
    form = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%s\r\n--x--\r\n' % audio.getvalue()
    ask, peaks = partial(post, app, "/v1/audio/transcriptions", form, "multipart/form-data; boundary=x"), []
    make_room = speech.budget.make_room
    speech.budget.make_room = lambda needed: peaks.append(needed) or make_room(needed)
    expected = ask()
    with ThreadPoolExecutor(1) as pool:
        for room in (0, max(peaks) - 1):  # it runs short at once, and while it decodes
            held, waiting = Charge(chat.budget, options["memory"] - room), pool.submit(ask)
            while chat.budget.admits("a new request") and not waiting.done():
                time.sleep(0.01)
            assert not waiting.done() and speech.budget.used == 0
            del held
            assert waiting.result() == expected and expected.status == 200
    speech.budget.limit = max(peaks)  # for one recording at a time
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: ask(), range(4))) == [expected] * 4


def test_work_that_is_crowded_out_is_done_again_and_goes_first():
    share(budgets := [Budget(), Budget()], 100)
    ours, theirs = budgets
    running, cached = [Charge(theirs, 50)], [Charge(theirs, 20), Charge(theirs, 20)]
    theirs.evict = lambda: bool(cached and cached.pop())
    assert Charge(ours, 30).size == 30 and len(cached) == 1
    with pytest.raises(Crowded):
        Charge(ours, 60)

    def check():
        assert not theirs.admits("a new request")
        running.clear()

    assert ours.patiently(lambda: Charge(ours, 60).size, check) == 60
    assert theirs.admits("a new request")


def test_short_passes_get_as_long_a_turn_as_long_ones(monkeypatch):
    monkeypatch.setattr(turns, "LINGER", 60)
    monkeypatch.setattr(turns, "SLICE", 60)
    cores, order = turns.Cores(), []
    decoder, encoder = turns.Turn(cores), turns.Turn(cores)

    def encode():
        with encoder:
            order.append("encoder")

    with decoder:
        (thread := threading.Thread(target=encode)).start()
        while not cores._queue:
            time.sleep(0.001)
    for _ in range(3):
        time.sleep(0.005)
        with decoder:
            order.append("decoder")
    with decoder:
        cores._slice_end = 0
    thread.join()
    assert order == ["decoder"] * 3 + ["encoder"]


@pytest.mark.slow
def test_lanes_take_turns_only_if_their_threads_outnumber_the_cores(tiny_chat, monkeypatch):
    owners = []
    monkeypatch.setattr(turns.Cores, "take", lambda _, owner: owners.append(owner))
    for cores, count in [(4, 0), (3, 2)]:
        monkeypatch.setattr("lanec.lanes.serving.sharing.default_threads", lambda cores=cores: cores)
        app = Settings(["a", "b"]).app(*(lanec.compile(weights=tiny_chat, target="cpu", threads=2) for _ in "ab"))
        for name in "ab":
            assert post(app, TEXT, {"model": name, "prompt": "a", "max_tokens": 1}).status == 200
        assert len(set(owners)) == count
