"""The server's life: its key, its end, and a long mixed load."""

import socket

import openai
import pytest

from bench import soak
from bench.tiny_chat import CONTEXT, serving
from lanec.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def long_stream(client, n):
    fields = {"max_tokens": CONTEXT - 2, "n": n, "stream": True, "stream_options": {"include_usage": True}}
    return client.completions.create(model="", prompt="a", extra_body={"ignore_eos": True}, **fields)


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


def test_requests_that_outlast_the_drain_are_told(tiny_chat):
    with serving("--weights", tiny_chat, "--threads", 1, "--drain", 0) as server:
        stream = long_stream(client_of(server), 128)
        next(stream)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="stopped before the answer was complete"):
            list(stream)
        assert server.process.wait(60) == 0


def test_a_short_soak_leaks_no_page(tiny_chat, tmp_path):
    path = tmp_path / "log"
    with path.open("w") as log, serving("--weights", tiny_chat, "--no-prefix-cache", *soak.FLAGS, log=log) as server:
        record = soak.soak(server, requests=240, clients=32, rounds=2)
    assert record["pages"] == [0, 0]
    assert {"answered", "left", "refused: 400", "refused: 413"} <= record["outcomes"].keys()
    assert path.read_text().splitlines()[1:] == []


def test_mistakes_in_flags_get_a_message(tiny_chat, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in [
            (["--port", str(taken.getsockname()[1])], "cannot listen"),
            (["--adapter", "legal"], "NAME=FOLDER"),
            (["--port", "0", "--api-key", ""], "API key is empty"),
        ]:
            assert main(["serve", "--weights", str(tiny_chat), "--target", "numpy", *flags]) == 1
            assert message in capsys.readouterr().err
