"""Who may use the server: those with its key, or without one, anybody but a foreign page in a browser.

A page has two ways in. It can post from its own origin, and then its browser sends `Origin`. Or it can point its own
name at this machine (DNS rebinding), and then the browser sends that name as `Host`, over plain HTTP, with `Origin` on
all but a GET. Such a page can add most headers, `X-Forwarded-For` among them, but no `Sec-…` header, and can drop none.
"""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable

from starlette.requests import Request
from starlette.types import Scope

from lanec.base.errors import Error

from .errors import HttpError

ANY = "*"
HEALTH = "/health"
AUTHORITY = r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+?)\.?)(?::[0-9]*)?"
HOST, ORIGIN = re.compile(AUTHORITY), re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://(?:{AUTHORITY})?")
PRIVATE_DOMAINS = (".localhost", ".local", ".localdomain", ".internal", ".home.arpa")  # nobody can register these
FORWARDING = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class Access:
    """`hosts` are further names of this server, and `origins` those of pages that may use it."""

    def __init__(self, key: str | None = None, hosts: Iterable[str] | str = (), origins: Iterable[str] | str = ()):
        if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", key)):
            raise Error("the API key is empty, or cannot be sent in a header", "use visible ASCII characters")
        self._digest = None if key is None else hashlib.sha256(key.encode()).digest()
        self._hosts = {_name(host) or ANY for host in _listed(hosts, HOST, "a host's name", "llm.example.com")}
        self._origins = _listed(origins, ORIGIN, "an origin", "https://chat.example.com")

    @property
    def has_key(self) -> bool:
        return self._digest is not None

    def check(self, request: Request) -> None:
        if path_of(request.scope) == HEALTH:
            return
        if self._digest is not None:  # no page can borrow a key, as it could a cookie
            _check_key(request, self._digest)
            return
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if origin is not None and not self._admits_origin(origin.lower(), host, request):
            hint = "list it with `--allow-origin`, or set an API key"
            raise HttpError(f"pages from {origin} may not use this server", hint, status=403, code="foreign_origin")
        if origin is None and not self._admits_host(host, request):
            hint = "list it with `--allow-host`, or have the proxy send X-Forwarded-For, or set an API key"
            raise HttpError(f"this server is not known as {host}", hint, status=403, code="foreign_host")

    def admits_page(self, request: Request) -> bool:
        """Whether the page that sent a request may use the server. Its preflight has no key yet."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        return origin is not None and (self.has_key or self._admits_origin(origin.lower(), host, request))

    def _is_ours(self, name: str | None) -> bool:
        """Whether a stranger's DNS cannot be what led a browser here."""
        if name is None:
            return False
        private = "." not in name or name.endswith(PRIVATE_DOMAINS) or _address(name) is not None
        return private or name in self._hosts or name == socket.gethostname().lower()

    def _admits_host(self, host: str, request: Request) -> bool:
        """Whether to admit a request without `Origin`. A page can make one only as a GET."""
        if not host or self._is_ours(_name(host)) or ANY in self._hosts or not on_loopback(request.scope):
            return True
        headers = request.headers
        browser = "accept-language" in headers or headers.get("user-agent", "").startswith("Mozilla")
        rebound = browser and request.method in ("GET", "HEAD") and "sec-fetch-mode" not in headers
        return _proxied(request) and not rebound

    def _admits_origin(self, origin: str, host: str, request: Request) -> bool:
        headers, ours = request.headers, _name(host)
        if not self._origins.isdisjoint((origin, ANY)):
            return True
        if not (parts := ORIGIN.fullmatch(origin)):  # "null", which any page can send
            return False
        name = parts["name"] or parts["address"]
        if parts["scheme"] not in ("http", "https") or _is_loopback(name) or name in self._hosts:
            return self._admits_host(host, request)  # an application, or a page of the user's own
        if name == ours and self._is_ours(name):
            return True
        # A page that has come with a certificate is not rebound. If it is at this server's address, a proxy serves it.
        same = headers.get("sec-fetch-site") == "same-origin" or (name == ours and _proxied(request))
        if same and parts["scheme"] == "https":
            return True
        # A browser asks before it sends these. We agree to no stranger, so the application that mounts us has.
        asked = headers.get("content-type", "").partition(";")[0] == "application/json" or "authorization" in headers
        mounted = "router" in request.scope  # this check comes before our own router
        return mounted and asked and name != ours and self._admits_host(host, request)


def path_of(scope: Scope) -> str:
    """The request's path, below the place where the application is mounted."""
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))


def client_of(scope: Scope) -> str | None:
    """The client's address. What a proxy forwards in its place may be any text."""
    address = _address(str((scope.get("client") or [""])[0]).partition("%")[0])
    return None if address is None else str(address)


def on_loopback(scope: Scope) -> bool:
    """Whether the connection came to an address that other machines cannot reach."""
    return _is_loopback((scope.get("server") or [None])[0])


def _check_key(request: Request, digest: bytes) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    keys = [given] * (scheme.lower() == "bearer") + [request.headers.get("x-api-key", "")]
    # Digests have one length, so the comparison's time says nothing of the key's.
    if not any(hmac.compare_digest(hashlib.sha256(key.strip().encode()).digest(), digest) for key in keys):
        hint = "send it as `Authorization: Bearer KEY`, or as `x-api-key: KEY`"
        raise HttpError("the API key is missing or wrong", hint, status=401, code="invalid_api_key")


def _proxied(request: Request) -> bool:
    """Unless it is told otherwise, nginx adds no header, but speaks HTTP/1.0, which no browser does."""
    return request.scope.get("http_version") == "1.0" or any(header in request.headers for header in FORWARDING)


def _name(host: str) -> str | None:
    parts = HOST.fullmatch(host)
    return parts and (parts["name"] or parts["address"])


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _is_loopback(name: str | None) -> bool:
    address = _address(name or "")
    return address.is_loopback if address else f".{name}".endswith(".localhost")


def _listed(given: Iterable[str] | str, form: re.Pattern[str], what: str, example: str) -> set[str]:
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    listed = {str(item).lower().removesuffix("/") for item in items}
    for item in listed:
        if item != ANY and not form.fullmatch(item):
            raise Error(f"`{item}` is not {what}", f"give one such as {example}, or `{ANY}` for all")
    return listed
