"""Pages in a browser are kept out, and proxies, containers and tunnels are not."""

import pytest
from asgi_calls import post
from encoder_goldens import shared_lane
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Mount

import lanec
from lanec.lanes.serving import process
from lanec.lanes.serving.access import Access
from lanec.lanes.serving.app import App
from lanec.lanes.serving.errors import HttpError
from lanec.lanes.serving.settings import Settings

PUBLIC, PROXY = {"host": "llm.example.com"}, {"x-forwarded-for": "192.0.2.1"}
BROWSER = {"accept-language": "en", "user-agent": "Mozilla/5.0"}
REBOUND = {"host": "other.example:8000", **BROWSER, **PROXY, "x-forwarded-proto": "https"}
OURS, THEIRS = {"origin": "https://llm.example.com"}, {"origin": "https://other.example"}


def status(headers, access=None, **scope):
    pairs = [(name.encode(), value.encode()) for name, value in ({"host": "127.0.0.1:8000"} | headers).items()]
    usual = {"type": "http", "method": "POST", "path": "/v1/models", "server": ("127.0.0.1", 8000), "headers": pairs}
    try:
        (access or Access()).check(Request(usual | scope))
    except HttpError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    ("headers", "scope"),
    [
        ({"host": "LocalHost.:9000"}, {}),  # a tunnel's own port
        ({"host": "[::1]:8000"}, {}),
        ({"host": "192.168.1.5"}, {}),
        ({"host": "host.docker.internal:8000"}, {}),
        ({"host": "backend"}, {}),  # nginx's name for an upstream
        (PUBLIC, {"path": "/health", "method": "GET"}),
        (PUBLIC, {"server": ("172.17.0.2", 8000)}),
        (PUBLIC, {"server": None}),  # a Unix socket
        (PUBLIC, {"http_version": "1.0"}),
        (PUBLIC | PROXY, {}),
        (PUBLIC | {"forwarded": "for=192.0.2.1"}, {"method": "GET"}),
        (PUBLIC | PROXY | BROWSER | {"sec-fetch-mode": "navigate"}, {"method": "GET"}),
        (PUBLIC | PROXY | OURS, {}),
        (OURS | {"sec-fetch-site": "same-origin"}, {}),  # through a proxy that does not pass `Host`
        ({"origin": "http://localhost:5173"}, {}),
        ({"origin": "vscode-webview://a1b2"}, {}),
        ({"host": "box.local", "origin": "http://box.local"}, {}),
    ],
)
def test_admitted(headers, scope):
    assert status(headers, **scope) == 200


@pytest.mark.parametrize(
    ("headers", "scope"),
    [
        (PUBLIC, {}),
        (PUBLIC, {"server": ("::ffff:127.0.0.1", 8000)}),
        ({"host": "localhost.other.example"}, {}),
        ({"host": "127.0.0.1.other.example"}, {}),
        ({"host": "other.example@localhost"}, {}),
        (PUBLIC | {"origin": "http://localhost"}, {}),
        ({"origin": "null"}, {}),
        ({"origin": ""}, {}),
        ({"origin": "http://localhost.other.example"}, {}),
        ({"origin": "http://192.0.2.1"}, {}),
        (THEIRS | {"content-type": "application/json"}, {}),
        (THEIRS, {"server": ("172.17.0.2", 8000)}),
        (THEIRS | PUBLIC | PROXY | {"sec-fetch-site": "cross-site"}, {}),
        (REBOUND, {"method": "GET"}),
        (REBOUND | {"origin": "http://other.example:8000"}, {}),
        (REBOUND | {"origin": "http://other.example:8000"}, {"server": ("172.17.0.2", 8000)}),
        ({"origin": "http://other.example:8000"} | PROXY, {}),  # the same, through a proxy that does not pass `Host`
    ],
)
def test_refused(headers, scope):
    assert status(headers, **scope) == 403


def test_lists_and_the_key_admit_the_rest():
    page = PUBLIC | {"origin": "http://llm.example.com"}
    named, listed = Access(None, "LLM.example.com:443"), Access(None, (), ["https://other.example/"])
    assert [status(headers, named) for headers in (PUBLIC, page, THEIRS)] == [200, 200, 403]
    assert [status(headers, listed) for headers in (THEIRS, OURS, PUBLIC)] == [200, 403, 403]
    assert [status(headers, Access(None, "*")) for headers in (PUBLIC, page)] == [200, 403]
    assert status({"origin": "null"}, Access(None, (), "*")) == 200
    assert [status(PUBLIC | THEIRS | {"authorization": f"Bearer {x}"}, Access("k")) for x in "kx"] == [200, 401]
    for mistake in ((["https://a.example"], []), ([], ["a.example"]), (["*.example"], [])):
        with pytest.raises(lanec.Error, match="give one such as"):
            Access(None, *mistake)


def test_a_server_that_other_machines_can_reach_takes_any_name():
    class Bound(tuple):
        def getsockname(self):
            return self

    assert process.names_of("0.0.0.0", Bound(("0.0.0.0", 80))) == ["*"]
    assert process.names_of("dev.example", Bound(("127.0.1.1", 80))) == ["dev.example"]


def test_every_application_checks(reference):
    for lane, path, body in [
        (reference, "/v1/completions", {"prompt": "a", "max_tokens": 1}),
        (shared_lane("bert_scores", "numpy"), "/v1/rerank", {"query": "a", "documents": ["a"]}),
    ]:
        app = Settings(allow_origins=[OURS["origin"]]).app(lane)  # it is not mounted, so JSON is not exempt
        assert [post(app, path, body, headers=one).status for one in (OURS, THEIRS, PUBLIC)] == [200, 403, 403]


def test_an_outer_application_decides_what_needs_a_preflight(reference):
    outer = Starlette(routes=[Mount("/llm", App(lanec.Engine(reference)))])
    kinds, body = ("application/json", "text/plain"), {"prompt": "a", "max_tokens": 1}
    assert [post(outer, "/llm/v1/completions", body, kind, headers=THEIRS).status for kind in kinds] == [200, 403]
    assert post(outer, "/llm/v1/completions", body, headers=THEIRS | {"host": "other.example"}).status == 403
