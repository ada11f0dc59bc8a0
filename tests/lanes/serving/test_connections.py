"""A connection that holds no running request is closed in time."""

import asyncio
import socket
import threading
from contextlib import suppress

import pytest

from lanec.lanes.serving import process

SECONDS = 0.3
HEAD = b"GET /%s HTTP/1.1\r\nHost: localhost\r\n"


async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await asyncio.sleep(3 * SECONDS * (scope["path"] == "/slow"))
    await send({"type": "http.response.body", "body": b"done"})


app.close = lambda: None


@pytest.fixture
def connection(monkeypatch):
    monkeypatch.setattr(process, "HEADER_SECONDS", SECONDS)
    server = process.Server(app, 0)
    with socket.create_server(("127.0.0.1", 0)) as bound:
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        with socket.create_connection(bound.getsockname(), timeout=30) as connection:
            yield connection
        server.should_exit = True
        thread.join()


def answered(connection, request):
    connection.sendall(request)
    reply = b""
    while not reply.endswith(b"0\r\n\r\n") and (more := connection.recv(999)):
        reply += more
    return b"done" in reply


@pytest.mark.parametrize("sent", [b"", HEAD % b""])
def test_silence(connection, sent):
    connection.sendall(sent)
    assert connection.recv(1) == b""


@pytest.mark.parametrize("before", [None, b"\r\n", b"Content-Length: 99999\r\n\r\n"], ids=["first", "next", "unread"])
def test_a_trickle(connection, before):
    assert before is None or answered(connection, HEAD % b"" + before)
    connection.sendall(HEAD % b"" + b"X: ")
    connection.settimeout(SECONDS / 10)
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"x")
            with suppress(TimeoutError):
                connection.recv(1)


def test_a_long_answer_and_the_rest_after_it_are_not_cut(connection):
    assert answered(connection, HEAD % b"slow" + b"\r\n")
    threading.Event().wait(2 * SECONDS)
    assert answered(connection, HEAD % b"" + b"\r\n")
