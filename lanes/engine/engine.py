"""Continuous batching: many requests share each pass, and come and go between passes."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any, Literal, Self

from lanec.base.checks import whole
from lanec.base.errors import Error
from lanec.weights.adapters import Adapter

from ..lane import Lane, sampling_for
from ..text.answer import Answer
from ..text.vocabulary import end_ids
from .following import AsyncUpdates, Stepper, Updates, follow, follow_async
from .masks import Constraint
from .prompts import prepare_prompt
from .request import Request, Update
from .runner import COUNTS, Runner
from .scheduler import Scheduler
from .speculation import Draft, Guesser, Lookup
from .submission import MOST_LOGPROBS, check_ids, checked_constraint, checked_start
from .task import Task
from .text_lane import Picture, Prompt

RULES = ("json_schema", "grammar", "constraint")


class Engine:
    """Any thread may call any method. One request's failure never harms the others."""

    def __init__(
        self,
        lane: Lane,
        *,
        max_batch: int = 32,
        max_queue: int = 1024,
        prefix_cache: bool = True,
        speculate: Literal["lookup"] | Lane | None = None,
    ) -> None:
        _check_lane("lane", lane)
        self.lane = lane
        self.max_batch = whole("max_batch", max_batch, 1, 1 << 16)
        self.max_queue = whole("max_queue", max_queue, 1, 1 << 24)
        counts = Counter(dict.fromkeys(COUNTS, 0))
        scheduler = Scheduler(lane, self.max_batch, prefix_cache, _guessers(speculate, lane, counts), counts)
        self._runner = Runner(lane, scheduler, self.max_queue, counts)
        self._ids = itertools.count()
        self._stepper = Stepper()

    def submit(
        self,
        prompt: Prompt,
        max_tokens: int | None = None,
        *,
        raw: bool = False,
        stop: str | Iterable[str] | None = None,
        ignore_end: bool = False,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        grammar: str | None = None,
        constraint: Constraint | None = None,
        adapter: Adapter | str | os.PathLike[str] | None = None,
        calls: Iterable[tuple[str, Any]] = (),
        images: Picture | Iterable[Picture] | None = None,
        cache_salt: str | None = None,
        **sampling: Any,
    ) -> Request:
        """Checks a request, and queues it. `sampling` is as for `Lane.generate`."""
        lane = self.lane
        self._runner.check_room()
        settings = sampling_for("submit", sampling)
        start = checked_start(lane, calls, adapter, cache_salt)
        opening = prepare_prompt(lane, prompt, raw, images, begun=any(step == "encode" for step, _ in start.calls))
        if opening.source_tokens and prompt_logprobs is not None:
            raise Error("`prompt_logprobs` cannot be given for a prompt that an encoder reads", "leave it out")
        answer = Answer(
            opening.tokens,
            0,
            lane.context,
            lane.optional_tokenizer,
            settings,
            max_tokens=max_tokens,
            stop=stop,
            end_tokens=end_ids(lane.config),
            ignore_end=ignore_end,
            source_tokens=opening.source_tokens,
        )
        check_ids(lane, answer.prompt)
        task = Task(
            Request(next(self._ids), answer.prompt_tokens),
            answer,
            checked_start(lane, start.calls + opening.calls, start.adapter, cache_salt) if opening.calls else start,
            checked_constraint(lane, json_schema, grammar, constraint),
            None if logprobs is None else whole("logprobs", logprobs, 0, MOST_LOGPROBS),
            None if prompt_logprobs is None else whole("prompt_logprobs", prompt_logprobs, 0, MOST_LOGPROBS),
            lane.optional_tokenizer.size if lane.optional_tokenizer else None,
        )
        self._runner.add(task)
        return task.request

    def step(self) -> list[Update]:
        """Runs one pass, and gives an update for each request that has news, from this pass or another thread's."""
        return self._runner.step()

    def cancel(self, request: Request) -> None:
        """Ends a request and frees its state: at once, or when the running pass ends. A finished one is left alone."""
        if not isinstance(request, Request):
            raise Error(f"`cancel` takes a request, not {type(request).__name__}", "give what `submit` returned")
        self._runner.cancel(request)

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished, or `step` has updates left to give."""
        return self._runner.busy

    def updates(self, request: Request | Prompt, *args: Any, **options: Any) -> Generator[Update, None, None]:
        """Follows a request, or submits one, while a background thread steps. Closing or dropping it cancels."""
        return Updates(self._updates(request, args, options), partial(self._leave, request))

    def stream(self, request: Request | Prompt, *args: Any, **options: Any) -> AsyncGenerator[Update, None]:
        """`updates`, for asyncio."""
        return AsyncUpdates(self._stream(request, args, options), partial(self._leave, request))

    def wait(self, request: Request | Prompt, *args: Any, **options: Any) -> Request:
        """`updates`, to the end. It raises the request's error, if it has one."""
        *_, last = self.updates(request, *args, **options)
        if last.error:
            raise last.error
        return last.request

    def stats(self) -> dict[str, int]:
        """What the engine holds now, and totals since it was made. Pages and bytes are the whole lane's."""
        return self._runner.stats()

    def clear_prefixes(self) -> None:
        """Frees the state that was kept for reuse."""
        self._runner.clear_prefixes()

    def close(self) -> None:
        """Cancels every request, and frees all state."""
        self._runner.close()
        self._stepper.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _updates(
        self, request: Request | Prompt, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Generator[Update, None, None]:
        request = self._follow(request, args, options)
        try:
            yield from follow(request)
        finally:
            self._leave(request)

    async def _stream(
        self, request: Request | Prompt, args: tuple[Any, ...], options: dict[str, Any]
    ) -> AsyncGenerator[Update, None]:
        import asyncio  # slow to import, and of no use to most callers

        if not isinstance(request, Request) and any(options.get(name) is not None for name in RULES[:2]):
            rules = [options.pop(name, None) for name in RULES]  # compiling may take seconds
            options["constraint"] = await asyncio.to_thread(checked_constraint, self.lane, *rules)
        request = self._follow(request, args, options)
        updates = follow_async(request)
        try:
            async for update in updates:
                yield update
        finally:
            self._leave(request)
            await updates.aclose()

    def _leave(self, request: Request | Prompt) -> None:
        """A prompt is submitted only when its iterator starts, so until then it has nothing to cancel."""
        if isinstance(request, Request) and request.finish:
            self._runner.outbox.follow(request)
        elif isinstance(request, Request):
            self.cancel(request)

    def _follow(self, request: Request | Prompt, args: tuple[Any, ...], options: dict[str, Any]) -> Request:
        if not isinstance(request, Request):
            request = self.submit(request, *args, **options)
        elif args or options:
            raise Error("a request that was already submitted takes no options", "give them to `submit`")
        elif not self._runner.has(request) and not request.finish:
            raise Error("this request belongs to another engine")
        self._runner.outbox.follow(request)
        self._stepper.start(self._runner.step_or_fail, lambda: self._runner.unfinished)
        return request


def _guessers(speculate: object, lane: Lane, counts: Counter[str]) -> Callable[[], Guesser] | None:
    if isinstance(speculate, Lane):
        _check_lane("speculate", speculate)
        return partial(Draft, counts, speculate, lane.vocab_size)
    if speculate not in (None, "lookup"):
        raise Error(f"`speculate` cannot be {speculate!r}", 'give "lookup", a draft lane, or None')
    return partial(Lookup, counts) if speculate else None


def _check_lane(name: str, lane: object) -> None:
    if not isinstance(lane, Lane):
        raise Error(f"`{name}` cannot be {type(lane).__name__}", "give what `lanec.compile` returned")
    if lane.model.options.device_results:
        raise Error(f"the engine samples on the host, so `{name}` cannot have `device_results`", "compile it without")
    lane.vocab_size  # noqa: B018  it refuses a program that gives no logits
