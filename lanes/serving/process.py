"""Runs the application on a socket until a signal, and then lets its requests finish."""

from __future__ import annotations

import asyncio
import ipaddress
import signal
import socket
from collections.abc import Callable

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from lanec.base.errors import Error

from .access import ANY, HOST
from .service import Service

GRACE_SECONDS = 5  # after the drain, for requests that were cut short to send their errors
KEEP_ALIVE = 75  # seconds; longer than clients keep an idle connection, so that they are the ones to close it
HEADER_SECONDS = 20  # from a connection's start, or a later request's first byte, to the end of its headers


def bind(host: str, port: int) -> socket.socket:
    """Claims the address before a model is loaded. Connections are refused until the server listens."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as fault:
        raise Error(f"`{host}` is not an address to listen on: {fault}", "give `--host` such as 127.0.0.1") from None
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as fault:
        bound.close()
        raise cannot_listen(host, port, fault) from None
    return bound


def cannot_listen(host: str, port: int, fault: OSError) -> Error:
    return Error(f"cannot listen on {host}, port {port}: {fault.strerror}", "choose another `--port` or `--host`")


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def names_of(host: str, bound: socket.socket) -> list[str]:
    """The names that `--host` allows. Other machines know this one by names that it cannot list."""
    if not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
        return [ANY]
    return [host] if HOST.fullmatch(host.lower()) else []


class Connection(H11Protocol):
    """uvicorn times only the silence after a response. This also times what arrives while no request is running.

    The class extends the h11 protocol, since h11 also limits the size of the headers.
    """

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time(self.cycle is None or self.cycle.response_complete)

    def connection_lost(self, exc: Exception | None) -> None:
        self._time(False)
        super().connection_lost(exc)

    def _time(self, waiting: bool) -> None:
        if waiting and self._deadline is None:
            self._deadline = self.loop.call_later(HEADER_SECONDS, self.transport.close)
        elif not waiting and self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None


class Server(uvicorn.Server):
    def __init__(self, app: Service, drain: float) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            http=Connection,
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE,
            timeout_graceful_shutdown=int(drain) + GRACE_SECONDS,
        )
        super().__init__(config)
        self._app, self._drain = app, drain

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain, self._app.close)
        await super().shutdown(sockets)


def run(app: Service, bound: socket.socket, drain: float, on_ready: Callable[[], object]) -> None:
    server = Server(app, drain)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises a signal again when it has drained
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    try:
        bound.listen(server.config.backlog)
    except OSError as fault:
        host, port = bound.getsockname()[:2]
        raise cannot_listen(host, port, fault) from None
    on_ready()
    server.run([bound])
