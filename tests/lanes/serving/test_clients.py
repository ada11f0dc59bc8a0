"""Stock clients, with their default settings, against a real process."""

import socket

import pytest

from bench.clients import CLIENTS, environment, tool_loop
from bench.scripted_chat import ANSWER, write_scripted
from bench.tiny_chat import serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = write_scripted(tmp_path_factory.mktemp("scripted"))
    with serving(program, "--weights", program.parent, "--threads", 1) as served:
        yield served


@pytest.fixture(autouse=True)
def loopback_only(server, monkeypatch):
    asked, resolve = set(), socket.getaddrinfo

    def guarded(host, *rest, **more):
        asked.add(host)
        assert host == "127.0.0.1"
        return resolve(host, *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name, value in environment(server.url).items():
        monkeypatch.setenv(name, value)
    yield
    assert asked <= {"127.0.0.1"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_loop_of_two_turns(server, client, stream):
    pytest.importorskip(CLIENTS[client][0], reason="it needs the dependency group `clients`")
    before = server.metrics()
    assert tool_loop(client, stream) == (["Oslo"], ANSWER)
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert grown["lanec_requests_total"] == 2 and grown["lanec_cached_tokens_total"] > 0
