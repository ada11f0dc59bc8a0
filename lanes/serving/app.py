"""The ASGI application of a model that generates text: /v1/chat/completions and /v1/completions."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from starlette.requests import Request as HttpRequest

from lanec.base.json_values import Json, parse_object

from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.worker import Worker
from ..text.constraints import NotQuick
from .bodies import LARGE_BODY, read_body
from .completion import Completion
from .metrics import Metrics
from .parsing import ParsedRequest, RequestParser
from .service import Service

PREPARING_THREADS = 4  # so that one long prompt does not hold up the short ones
Parse = Callable[[Json, bool], ParsedRequest]
Submitted = tuple[ParsedRequest, list[Request]]


class App(Service):
    """Serves an engine, which stays its caller's to close. `adapters` are offered as models, by name.

    `settings` are `name`, `api_key`, `allow_hosts`, `allow_origins` and `max_body`.
    """

    def __init__(self, engine: Engine, *, adapters: Mapping[str, Any] | None = None, **settings: Any) -> None:
        super().__init__(engine.lane, engine.lane.context, Metrics(engine), max_queue=engine.max_queue, **settings)
        self.engine = engine
        parser = RequestParser(engine.lane, self.name, adapters or {}, engine.max_queue)
        self._models = parser.models
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "lanec-prepare")
        self._slow = Worker("lanec-prepare-slowly")  # for large bodies and costly grammars, one at a time
        self.add_route("/v1/chat/completions", partial(self._generate, parser.chat), ["POST"])
        self.add_route("/v1/completions", partial(self._generate, parser.completion), ["POST"])

    def close(self) -> None:
        self.engine.close()

    async def _generate(self, parse: Parse, request: HttpRequest) -> Any:
        arrival = time.monotonic()
        body = await read_body(request)
        with self._place_in_queue():
            parsed, requests = await self._prepare(parse, body)
        return Completion(self.engine, parsed, requests, self._metrics, arrival)

    async def _prepare(self, parse: Parse, body: bytes) -> Submitted:
        """Slow work starts again from the bytes, so that a waiting request holds nothing else."""
        seconds = len(body) / LARGE_BODY
        if len(body) <= LARGE_BODY:
            try:
                return await self._outcome(self._threads.submit(self._submit, parse, body, True))
            except NotQuick as slow:
                seconds = slow.seconds
        return await self._outcome(self._slow.submit(seconds, partial(self._submit, parse, body, False)))

    async def _outcome(self, job: Future[Submitted]) -> Submitted:
        """If the client leaves first, the job is dropped, or the requests that it submits are cancelled."""
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            job.add_done_callback(self._abandon)
            raise
        finally:
            del job  # it holds the error, whose traceback holds this frame and the parsed body

    def _abandon(self, job: Future[Submitted]) -> None:
        for request in [] if job.cancelled() or job.exception() else job.result()[1]:
            self.engine.cancel(request)

    def _submit(self, parse: Parse, body: bytes, quick: bool) -> Submitted:
        """All of a request's choices are queued, or none."""
        parsed = parse(parse_object(body, "the body"), quick)
        requests: list[Request] = []
        try:
            for choice in parsed.choices:
                requests.append(self.engine.submit(parsed.prompt(choice), **parsed.options_of(choice)))
        except BaseException:
            for request in requests:
                self.engine.cancel(request)
            raise
        return parsed, requests
