"""Two replicas on a local Ray, on one node and on two."""

import asyncio
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from asgi_calls import post
from starlette.responses import JSONResponse

import lanec
from bench.soak import ROOT
from bench.tiny_chat import CONTEXT
from lanec.lanes.serving.access import Access

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="needs the `ray` extra")
REPLICA = "x-lanec-replica"
LONG = {"max_tokens": CONTEXT - 300, "n": 4, "extra_body": {"ignore_eos": True}}
# When the first process of a PID namespace ends, so do all the others, and with them the network namespaces.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:  # a socket's path must be short
        yield folder


@pytest.fixture
def env(home):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    if env.pop("PYTHONDONTWRITEBYTECODE", None):  # a dozen processes import Ray, and its agent has only 15 seconds
        env.setdefault("PYTHONPYCACHEPREFIX", f"{home}/bytecode")
    return env


@pytest.fixture
def cluster(tiny_chat, home, env):
    command = [sys.executable, Path(__file__).with_name("local_ray.py"), "replicas", home, tiny_chat]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as driver:
        url = next((line.split()[1] for line in driver.stdout if line.startswith("ready ")), None)
        assert url, "Ray did not start"
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="123", max_retries=0, timeout=180)
        yield client, lambda replica: print(replica, file=driver.stdin, flush=True)
        driver.communicate(timeout=120)


def ask(client, topic, *later, **fields):
    """Gives the replica, and the reply."""
    messages = [{"role": "user", "content": f"{topic} " + "x" * 200}, *later]
    raw = client.chat.completions.with_raw_response.create(model="", messages=messages, **{"max_tokens": 4} | fields)
    return raw.headers[REPLICA], raw.parse()


def gauge(client, session, name):
    page = client.get(str(client.base_url.join("/metrics")), cast_to=str, options={"headers": session})
    return next(float(line.split()[1]) for line in page.splitlines() if line.startswith(f"{name} "))


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    raise AssertionError("it did not happen in two minutes")


def test_conversations_stay_put_and_outlive_a_replica(cluster):
    client, kill = cluster
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="12").models.list()
    for status, fields in ((413, {"user": "x" * 20000}), (400, {"n": 0})):
        with pytest.raises(openai.APIStatusError) as refusal:
            ask(client, 0, **fields)
        assert refusal.value.status_code == status

    homes = {topic: ask(client, topic)[0] for topic in range(24)}
    assert len(set(homes.values())) == 2
    for topic, home in homes.items():
        replica, reply = ask(client, topic, {"role": "assistant", "content": "a"}, {"role": "user", "content": "b"})
        assert replica == home and reply.usage.prompt_tokens_details.cached_tokens >= 128

    session = {"x-session-id": "one"}
    victim, stream = ask(client, 0, stream=True, extra_headers=session, **LONG | {"n": 64})
    stream.close()
    wait_until(lambda: gauge(client, session, "lanec_http_open") == gauge(client, session, "lanec_running") == 0)
    assert gauge(client, session, "lanec_generated_tokens_total") < 32 * LONG["max_tokens"]

    _, doomed = ask(client, 0, stream=True, extra_headers=session, **LONG | {"n": 30})
    with ThreadPoolExecutor(4) as pool:
        moved = [pool.submit(ask, client, 0, extra_headers=session, **LONG | {"n": 1}) for _ in range(2)]
        wait_until(lambda: gauge(client, session, "lanec_http_open") == 3)
        load = pool.map(lambda topic: ask(client, topic), homes)
        kill(victim)
        with pytest.raises(openai.APIError, match="has died"):
            list(doomed)
        for replica, reply in (future.result() for future in moved):
            assert replica != victim and reply.usage.completion_tokens == LONG["max_tokens"]
        assert all(reply.choices[0].finish_reason for _, reply in load)


@pytest.mark.parametrize("outage", ["brief", "dead"] if os.environ.get("LANEC_TEST_ALL") else ["brief"])
def test_one_of_two_nodes_is_cut_off_under_load(tiny_chat, home, env, outage):
    if missing := [program for program in ("unshare", "nsenter", "ip") if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}, to make network namespaces")
    link = ["ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    if (trial := subprocess.run([*ISOLATED, *link], capture_output=True, text=True, check=False)).returncode:
        pytest.skip(f"this machine makes no linked network namespaces: {trial.stderr.strip()}")
    script = Path(__file__).with_name("two_nodes.py")
    subprocess.run([*ISOLATED, sys.executable, script, home, tiny_chat, outage], env=env, timeout=600, check=True)


@pytest.fixture
def gateway(monkeypatch):
    """Builds the gateway's application, with no replica, as Ray's task for a config does or as a driver does."""
    import ray

    from lanec.lanes.serving import cluster

    def built(mode, **arguments):
        monkeypatch.setattr(ray, "is_initialized", lambda: True)
        monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(worker=SimpleNamespace(mode=mode)))
        replica, *rest = cluster.build({"weights": "any", "max_body": 1} | arguments)._bound_deployment.init_args
        assert b"sesame" not in pickle.dumps([rest, replica._bound_deployment.init_args])
        app = cluster.Gateway(None, *rest).__serve_build_asgi_app__()

        def admits(address="192.0.2.1", **headers):
            async def at_address(scope, receive, send):
                await app(scope | {"server": (address, 8000)}, receive, send)

            return post(at_address, "/v1/completions", {}, headers=headers).status == 413

        return admits

    monkeypatch.delenv("LANEC_API_KEY", raising=False)
    return SimpleNamespace(
        config=lambda **given: built(ray.WORKER_MODE, **given), driver=lambda **given: built(ray.SCRIPT_MODE, **given)
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's, when it is imported
def test_a_config_needs_a_key_that_ray_does_not_log(gateway, tmp_path, monkeypatch):
    (path := tmp_path / "key").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    for arguments, cause in [({}, "no API key"), ({"api_key": "sesame"}, "Ray logs"), ({"open": "no"}, "true or")]:
        with pytest.raises(lanec.Error, match=cause) as refusal:
            gateway.config(**arguments)
        assert "sesame" not in str(refusal.value)
    assert gateway.config(open=True)()
    keyed = [gateway.config(api_key_file=str(path)), gateway.driver(api_key="sesame")]
    monkeypatch.setenv("LANEC_API_KEY", "sesame")
    for admits in [*keyed, gateway.config()]:
        assert admits(authorization="Bearer sesame") and not admits()


def test_a_gateway_without_a_key_answers_only_its_own_machine(gateway):
    admits = gateway.driver()
    assert admits("127.0.0.1") and not admits()
    assert not admits("127.0.0.1", origin="https://other.example") and not admits("127.0.0.1", host="other.example")


def test_heartbeats_keep_a_slow_answer_and_silence_ends_in_an_error(monkeypatch):
    from lanec.lanes.serving import cluster

    context, keys, cancelled = SimpleNamespace(replica_id=SimpleNamespace(unique_id="a")), [], []
    monkeypatch.setattr(cluster.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(cluster, "SILENCE", 0.2)

    async def slowly(scope, receive, send):
        await asyncio.sleep(0.5)
        await JSONResponse({})(scope, receive, send)

    def remote(scope, body):
        messages = cluster.Replica.answer(SimpleNamespace(_app=slowly), scope, body)
        methods = {"__anext__": lambda _: anext(messages), "cancel": lambda _: cancelled.append(scope)}
        return type("Messages", (), methods)()

    def options(session_id, **_):
        keys.append(session_id)
        return SimpleNamespace(answer=SimpleNamespace(remote=remote))

    app = cluster.Gateway(SimpleNamespace(options=options), Access(), False, 99, False).__serve_build_asgi_app__()
    monkeypatch.setattr(cluster, "HEARTBEAT", 0.01)
    assert [post(app, "/v1/embeddings", {"input": "a"}).status for _ in range(2)] == [200, 200]
    assert len(set(keys)) == len(keys) == 2 and not cancelled  # equal requests for embeddings are spread too
    monkeypatch.setattr(cluster, "HEARTBEAT", 60)
    assert post(app, "/v1/messages", {}).error["type"] == "overloaded_error" and len(cancelled) == cluster.ATTEMPTS
