"""The server's life: its key, its end, and a long mixed load."""

import json
import socket

import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

import lanec
from bench import soak
from bench.tiny_chat import CONTEXT, WIDTH, serving, write_checkpoint
from lanec.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def long_stream(client, n):
    fields = {"max_tokens": CONTEXT - 2, "n": n, "stream": True, "stream_options": {"include_usage": True}}
    return client.completions.create(model="", prompt="a", extra_body={"ignore_eos": True}, **fields)


@pytest.mark.slow
def test_the_key_guards_all_but_health_and_sigterm_drains(tiny_chat, monkeypatch):
    monkeypatch.setenv("LANEC_API_KEY", "open sesame")
    with serving("--weights", tiny_chat, "--threads", 1, "--drain", 600) as server:
        for key in ("open", "open sesame!"):
            with pytest.raises(openai.AuthenticationError):
                client_of(server, key).models.list()
        with pytest.raises(OSError, match="401"):
            server.metrics()
        assert client_of(server).get(f"{server.url}/health", cast_to=object) == {"status": "ok"}
        stream = long_stream(client_of(server, "open sesame"), 2)
        next(stream)
        server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 2 * (CONTEXT - 2)
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_requests_that_outlast_the_drain_are_told(tiny_chat):
    with serving("--weights", tiny_chat, "--threads", 1, "--drain", 0) as server:
        stream = long_stream(client_of(server), 128)
        next(stream)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="stopped before the answer was complete"):
            list(stream)
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_the_model_field_chooses_an_adapter(tiny_chat, reference, tmp_path):
    module, merged = "model.layers.0.mlp.down_proj", write_checkpoint(tmp_path / "merged")
    up, down = np.random.default_rng(0).standard_normal((2, WIDTH, 1), np.float32)
    weights = load_file(merged / "model.safetensors")
    save_file(weights | {f"{module}.weight": weights[f"{module}.weight"] + up @ down.T}, merged / "model.safetensors")
    factors = {f"base_model.model.{module}.lora_{side}.weight": x for side, x in (("A", down.T.copy()), ("B", up))}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1, "lora_alpha": 1}))
    lanes = {"base": reference, "legal": lanec.compile(weights=merged, target="numpy")}
    expected = {name: "".join(lane.generate("a", 12)) for name, lane in lanes.items()}
    assert expected["base"] != expected["legal"]

    flags = ("--name", "base", "--lora-rank", 1, "--adapter", f"legal={tmp_path}", "--speculate", "lookup")
    with serving("--weights", tiny_chat, "--threads", 1, *flags) as server:
        client, fields = client_of(server), {"messages": [{"role": "user", "content": "a"}], "temperature": 0}
        replies = [
            client.chat.completions.create(model=one.id, max_tokens=12, **fields) for one in client.models.list()
        ]
        assert {reply.model: reply.choices[0].message.content for reply in replies} == expected
        with pytest.raises(openai.NotFoundError, match="did you mean `legal`"):
            client.chat.completions.create(model="legl", **fields)


@pytest.mark.slow
def test_a_short_soak_leaks_no_page(tmp_path):
    path, models = tmp_path / "log", soak.model_flags(tmp_path, ["embed"])
    with path.open("w") as log, serving(*models, "--no-prefix-cache", *soak.FLAGS, log=log) as server:
        record = soak.soak(server, requests=240, clients=32, rounds=2, others=["embed"])
    assert record["pages"] == record["state_bytes"] == [0, 0]
    assert {"answered", "left", "refused: 400", "refused: 413"} <= record["outcomes"].keys()
    assert path.read_text().splitlines()[-1].startswith("serving ")  # and nothing was logged after it


def test_mistakes_in_flags_get_a_message(tiny_chat, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in [
            (["--port", str(taken.getsockname()[1])], "cannot listen"),
            (["--adapter", "legal"], "NAME=FOLDER"),
            (["--port", "0", "--api-key", ""], "API key is empty"),
        ]:
            assert main(["serve", "--weights", str(tiny_chat), "--target", "numpy", *flags]) == 1
            assert message in capsys.readouterr().err
