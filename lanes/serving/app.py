"""The ASGI application of a model that generates text. `apis.py` has its paths."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from starlette.requests import Request as HttpRequest

from lanec.base.json_values import Json, parse_object

from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.worker import Worker
from ..text.constraints import NotQuick
from .apis import PATHS, Parse
from .bodies import LARGE_BODY, json_response, read_body
from .completion import Completion, Writer
from .errors import HttpError
from .metrics import Metrics
from .parsing import ParsedRequest, RequestParser
from .service import Service

PREPARING_THREADS = 4  # so that one long prompt does not hold up the short ones
MOST_PIXEL_BYTES = 1 << 31  # in unfinished requests; a small file can be a large image, and each choice has a copy


class Submitted(NamedTuple):
    parsed: ParsedRequest
    requests: list[Request]
    writer: Writer


class App(Service):
    """Serves an engine, which stays its caller's to close. `adapters` are offered as models, by name.

    `settings` are `name`, `api_key`, `allow_hosts`, `allow_origins` and `max_body`.
    """

    def __init__(self, engine: Engine, *, adapters: Mapping[str, Any] | None = None, **settings: Any) -> None:
        super().__init__(engine.lane, engine.lane.context, Metrics(engine), max_queue=engine.max_queue, **settings)
        self.engine = engine
        self._parser = RequestParser(engine.lane, self.name, adapters or {}, engine.max_queue)
        self._models = self._parser.models
        self._pixels = WeakKeyDictionary[Request, int]()  # in bytes; only the slow thread reads images
        self._threads = ThreadPoolExecutor(PREPARING_THREADS, "lanec-prepare")
        self._slow = Worker("lanec-prepare-slowly")  # for large bodies and costly grammars, one at a time
        for path, parse in PATHS.items():
            self.add_route(path, partial(self._generate, parse), ["POST"])

    def close(self) -> None:
        self.engine.close()

    async def _generate(self, parse: Parse, request: HttpRequest) -> Any:
        arrival = time.monotonic()
        body = await read_body(request)
        with self._place_in_queue():
            outcome = await self._prepare(parse, body)
        if isinstance(outcome, Submitted):
            return Completion(self.engine, *outcome, self._metrics, arrival)
        return json_response(outcome)

    async def _prepare(self, parse: Parse, body: bytes) -> Submitted | Json:
        """Slow work starts again from the bytes, so that a waiting request holds nothing else."""
        seconds = len(body) / LARGE_BODY
        if len(body) <= LARGE_BODY:
            try:
                return await self._outcome(self._threads.submit(self._submit, parse, body, True))
            except NotQuick as slow:
                seconds = slow.seconds
        return await self._outcome(self._slow.submit(seconds, partial(self._submit, parse, body, False)))

    async def _outcome(self, job: Future[Submitted | Json]) -> Submitted | Json:
        """If the client leaves first, the job is dropped, or the requests that it submits are cancelled."""
        try:
            return await asyncio.wrap_future(job)
        except asyncio.CancelledError:
            job.add_done_callback(self._abandon)
            raise
        finally:
            del job  # it holds the error, whose traceback holds this frame and the parsed body

    def _abandon(self, job: Future[Submitted | Json]) -> None:
        outcome = None if job.cancelled() or job.exception() else job.result()
        for request in outcome.requests if isinstance(outcome, Submitted) else []:
            self.engine.cancel(request)

    def _submit(self, parse: Parse, body: bytes, quick: bool) -> Submitted | Json:
        """All of a request's choices are queued, or none."""
        if isinstance(job := parse(self._parser, parse_object(body, "the body"), quick), dict):
            return job
        parsed, new_writer = job
        writer, requests = new_writer(parsed, self.engine.lane.tokenizer), list[Request]()
        if pixels := sum(arg.nbytes for _, args in parsed.options.get("calls", ()) for arg in map(np.asarray, args)):
            self._check_pixels(pixels * len(parsed.choices))
        try:
            for choice in parsed.choices:
                requests.append(self.engine.submit(parsed.prompt(choice), **parsed.options_of(choice)))
        except BaseException:
            for request in requests:
                self.engine.cancel(request)
            raise
        if pixels:
            del parsed.options["calls"]
            self._pixels.update(dict.fromkeys(requests, pixels))
        return Submitted(parsed, requests, writer)

    def _check_pixels(self, size: int) -> None:
        limit = f"the limit is {MOST_PIXEL_BYTES:,}"
        if size > MOST_PIXEL_BYTES:
            raise HttpError(f"the images take {size:,} bytes over all choices, and {limit}", "lower `n`", param="n")
        if size + sum(held for request, held in self._pixels.items() if not request.finish) > MOST_PIXEL_BYTES:
            message = f"the images of unfinished requests take too many bytes: {limit}"
            raise HttpError(message, "try again later", status=429, code="queue_full")
