"""The same application on Ray Serve: a gateway, and replicas that each keep their own conversations.

`serve run lanec.lanes.serving.cluster:build weights=W replicas=2`
"""

from __future__ import annotations

import asyncio
import hashlib
import inspect
import json
import os
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import fields, replace
from functools import partial
from typing import Any

from lanec.base.errors import Error, suggest

try:
    import ray
    from ray import serve
    from ray.exceptions import RayActorError
except ImportError:
    raise Error("serving on a cluster needs Ray Serve", "install the `ray` extra: `lanec[ray]`") from None

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lanec.base.checks import whole
from lanec.base.json_values import parse_object
from lanec.weights.text_files import read_text

from ..engine.worker import Worker
from ..lane import Lane
from ..loading import load_model
from .access import HEALTH, Access, on_loopback, path_of
from .apis import conversation_start
from .bodies import AUDIO_PATHS, LARGE_BODY, read_body
from .encoder_app import PATHS
from .errors import ERROR_HANDLERS, HttpError
from .middleware import Cors, Guard
from .settings import Settings
from .sharing import further_model

ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
PROMPT_START = 256  # characters or ids of a plain prompt, which decide its replica
ATTEMPTS = 4
# A node that is cut off closes no connection, and Ray takes a minute to call it dead. So replicas send heartbeats.
HEARTBEAT, SILENCE = 2, 10  # seconds between them, and without one until the gateway gives a replica up
HEALTH_TIMEOUT = 5  # seconds; after three of Ray's checks fail, a replica gets no more requests
ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}  # the one node that Ray cannot do without
UNCACHED = (AUDIO_PATHS, *PATHS["embed"], *PATHS["score"])  # no replica is better than another for these
GIVE_KEY = "give `api_key_file`, a path on the cluster, or start Ray with LANEC_API_KEY set"
GIVE_KEY_OR_OPEN = f"{GIVE_KEY}; or give `open: true` to let anybody in"


def build(arguments: Mapping[str, Any]) -> Any:
    """Takes `replicas`, Ray's `num_cpus` and `num_gpus` for each, `Settings`, and the arguments of `lanec.compile`."""
    given = {key: _value(key, value) for key, value in arguments.items()}
    if not isinstance(open_ := given.pop("open", False), bool):
        raise Error(f"`open` is {open_!r}", "give true or false")
    given["api_key"] = _api_key(given, open_)
    replicas = whole("replicas", given.pop("replicas", 1), 1, 1 << 16)
    resources = {"num_cpus": given.pop("num_cpus", given.get("threads", 1)), "num_gpus": given.pop("num_gpus", 0)}
    settings = Settings(**{field.name: given.pop(field.name) for field in fields(Settings) if field.name in given})
    for key in given.keys() - (known := inspect.signature(load_model).parameters.keys()):
        hint = suggest(key, [*known, "replicas", "api_key_file", "open", *vars(settings)])
        raise Error(f"`{key}` is not a setting", hint)
    if not given.get("weights"):
        raise Error("a deployment needs `weights`", "give a Hugging Face id, or a path that every node has")
    weights = given["weights"] = given["weights"] if isinstance(given["weights"], list | tuple) else [given["weights"]]
    settings.names(len(weights))
    # A replica takes one request too many, so that it is the one to say that its queue is full.
    held = (settings.max_batch + settings.max_queue) * len(weights) + 1
    replica = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options=resources,
        max_ongoing_requests=held,
        request_router_config={"request_router_class": ROUTER},
        health_check_period_s=HEARTBEAT,
        health_check_timeout_s=HEALTH_TIMEOUT,
    )
    # Replicas that share a node must not each take all of its cores.
    compiling = {"program": None, "threads": max(1, int(resources["num_cpus"]))} | given
    gateway = serve.deployment(
        serve.ingress()(Gateway), ray_actor_options=ON_HEAD, max_ongoing_requests=held * replicas
    )
    # The gateway checks access, and holds only the key's digest. So Ray never has the key, to store or to log.
    keyless = replace(settings, api_key=None)
    return gateway.bind(replica.bind(compiling, keyless), settings.access(), open_, settings.max_body, settings.cors)


def _api_key(given: dict[str, Any], open_: bool) -> Any:
    """Ray builds a Serve config's application in a task, which has the cluster's environment and not the deployer's."""
    from_config = ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    if from_config and given.get("api_key") is not None:
        raise Error("Ray logs a config's `args`, so they cannot hold `api_key`", f"choose a new key, and {GIVE_KEY}")
    if (path := given.pop("api_key_file", None)) is not None:
        if given.get("api_key") is not None:
            raise Error("`api_key` and `api_key_file` cannot both be used", "give one of them")
        return read_text(os.path.expanduser(str(path))).strip()
    key = given.get("api_key", os.environ.get("LANEC_API_KEY") or None)
    if from_config and key is None and not open_:
        raise Error("this deployment has no API key: a config does not bring the deploying shell's", GIVE_KEY_OR_OPEN)
    return key


def _value(key: str, value: Any) -> Any:
    """`serve run` gives every value as text."""
    is_text = key in ("api_key", "api_key_file", "program") or (key in ("name", "weights") and str(value)[:1] != "[")
    if isinstance(value, str) and not is_text:
        with suppress(ValueError):
            return json.loads(value)
    return value


class Replica:
    def __init__(self, compiling: Mapping[str, Any], settings: Settings) -> None:
        first, *rest = compiling["weights"]
        models = [load_model(**{**compiling, "weights": first}), *(further_model(compiling, one) for one in rest)]
        self._app = settings.app(*map(Lane, models))

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[Message]:
        """The ASGI messages of one response, and empty ones as heartbeats. A cancelled call is a client that left."""
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        task = asyncio.create_task(self._app(scope, inbox.get, outbox.put))
        task.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while (message := await _next_or_heartbeat(outbox)) is not None:
                if "headers" in message:
                    name = serve.get_replica_context().replica_id.unique_id
                    message["headers"] = [*message["headers"], (b"x-lanec-replica", name.encode())]
                yield message
            task.result()
        finally:
            inbox.put_nowait({"type": "http.disconnect"})


async def _next_or_heartbeat(outbox: asyncio.Queue[Message | None]) -> Message | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(HEARTBEAT):
            return await outbox.get()
    return {}


class Gateway:
    def __init__(self, replicas: Any, access: Access, open_: bool, max_body: int, cors: bool) -> None:
        self._replicas, self._access, self._max_body, self._cors = replicas, access, max_body, cors
        self._reader = Worker("lanec-route")  # one body at a time, since a parsed one takes up to 25 times its size
        self._local_only = not (access.has_key or open_)  # Serve keeps the address that it was first started with

    def __serve_build_asgi_app__(self) -> ASGIApp:
        guard = Middleware(Guard, check=self._check, max_body=self._max_body)
        app = Starlette(middleware=[guard], exception_handlers=ERROR_HANDLERS)
        app.router.default = self._relay
        return Cors(app, self._access) if self._cors else app

    def _check(self, request: Request) -> None:
        self._access.check(request)
        if self._local_only and not on_loopback(request.scope) and path_of(request.scope) != HEALTH:
            message = "this deployment has no API key, so it answers only on the loopback address"
            raise HttpError(message, "deploy it with a key, or with `open: true` to let anybody in", status=403)

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        """If its replica is lost, a request goes to another, unless the client has had a part of the answer."""
        if scope["type"] != "http":
            return
        request = Request(scope, receive)
        body = await read_body(request)
        headers = [(name, value) for name, value in request.scope["headers"] if name == b"content-type"]
        scope = {"type": "http", "method": request.method, "headers": headers, "path": path_of(request.scope)}
        scope["client"] = request.scope.get("client")
        key = request.headers.get("x-session-id") or await self._key(scope["path"], body)
        cause = "the replica that had this request has died, or cannot be reached"
        lost = HttpError(cause, "send the request again", status=503)
        for attempt in range(ATTEMPTS):
            head, begun = None, False
            try:
                async with aclosing(self._answer(key + "+" * attempt, scope, body)) as messages:
                    async for message in messages:
                        if head is None:
                            head = message
                            continue
                        if not begun:
                            begun = True
                            await send(head)
                        await send(message)
                        if not message.get("more_body"):
                            return
            except (RayActorError, TimeoutError):
                if begun:
                    await send({"type": "http.response.body", "body": lost.event(scope["path"])})
                    return
        raise lost

    async def _key(self, path: str, body: bytes) -> str:
        if path.startswith(UNCACHED):
            return secrets.token_hex()
        return await asyncio.wrap_future(self._reader.submit(len(body) / LARGE_BODY, partial(conversation_key, body)))

    async def _answer(self, key: str, scope: Scope, body: bytes) -> AsyncGenerator[Message, None]:
        """Raises `TimeoutError` if the replica falls silent, or none is there to take the request."""
        messages = self._replicas.options(stream=True, session_id=key).answer.remote(scope, body)
        complete = False
        try:
            while not complete:
                async with asyncio.timeout(SILENCE):
                    message = await anext(messages, None)
                if message is None:
                    return
                if message:
                    complete = message["type"] == "http.response.body" and not message.get("more_body")
                    yield message
        finally:
            if not complete:
                messages.cancel()


def conversation_key(body: bytes) -> str:
    """A key that is the same for each turn of a conversation: it covers the messages up to the user's first."""
    try:
        given = parse_object(body, "the body")
    except Error:
        given = {}
    prompt = given.get("prompt")
    prefix = prompt[:PROMPT_START] if isinstance(prompt, str | list) else conversation_start(given)
    identity = [
        *map(given.get, ("model", "cache_salt", "user", "safety_identifier")),
        given.get("prompt_cache_key") or prefix,
    ]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
