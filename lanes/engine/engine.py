"""Continuous batching: many requests share each pass, and come and go between passes."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from functools import partial
from typing import Any, Literal, Self

from lanec.ir.errors import Error

from ..adapters import Adapter
from ..backends.base import OutOfMemory
from ..lane import Lane, Prompt, sampling_for
from ..options import whole
from ..sequence import feed
from ..tasks.images import Picture
from ..tasks.opening import open_prompt
from ..text.answer import Answer
from ..text.vocabulary import end_ids
from .following import Stepper, follow, follow_async
from .request import Finish, QueueFull, Request, Update
from .scheduler import Scheduler
from .speculation import Draft, Guesser, Lookup
from .submission import MOST_LOGPROBS, check_ids, checked_constraint, checked_start
from .task import Constraint, Share, Task

COUNTS = (
    "requests",
    "passes",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "prefix_hits",
    "preemptions",
    "guessed_tokens",
    "accepted_tokens",
    "draft_failures",
)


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
        self._counts = Counter(dict.fromkeys(COUNTS, 0))
        self._tasks: dict[Request, Task] = {}  # the unfinished
        self._updates: list[Update] = []  # for `step` to return
        self._cancelled: list[Task] = []
        self._ids = itertools.count()
        self._closed = False
        self._entering = threading.RLock()  # guards `_tasks` and `_closed`; never held for long
        self._stepping = threading.Lock()  # guards the scheduler
        self._scheduler = Scheduler(lane, max_batch, prefix_cache, self._guessers(speculate), self._counts)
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
        **sampling: Any,
    ) -> Request:
        """Checks a request, and queues it. `sampling` is as for `Lane.generate`."""
        lane = self.lane
        self._check_room()
        settings = sampling_for("submit", sampling)
        start = checked_start(lane, calls, adapter)
        opening = open_prompt(lane, prompt, raw, images, begun=any(step == "encode" for step, _ in start.calls))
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
            checked_start(lane, start.calls + opening.calls, start.adapter) if opening.calls else start,
            checked_constraint(lane, json_schema, grammar, constraint),
            None if logprobs is None else whole("logprobs", logprobs, 0, MOST_LOGPROBS),
            None if prompt_logprobs is None else whole("prompt_logprobs", prompt_logprobs, 0, MOST_LOGPROBS),
        )
        with self._entering:
            self._check_room()
            self._tasks[task.request] = task
            self._counts["requests"] += 1
            self._scheduler.waiting.append(task)
        return task.request

    def step(self) -> list[Update]:
        """Runs one pass, and gives an update for each request that got a token, ended or failed."""
        with self._stepping, self.lane.lock:
            self._reap()
            if shares := self._scheduler.plan(self._fail):
                self._run(shares)
            del shares  # they may hold forks
            updates, self._updates = self._updates, []
        self._reap_if_idle()
        return updates

    def cancel(self, request: Request) -> None:
        """Ends a request and frees its state: at once, or when the running pass ends. A finished one is left alone."""
        if not isinstance(request, Request):
            raise Error(f"`cancel` takes a request, not {type(request).__name__}", "give what `submit` returned")
        if task := self._tasks.get(request):
            self._cancelled.append(task)
            self._reap_if_idle()

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished."""
        with self._entering:
            return bool(self._tasks)

    def updates(self, request: Request | Prompt, *args: Any, **options: Any) -> Generator[Update, None, None]:
        """Follows a request, or submits one, while a background thread steps. Leaving the loop cancels it."""
        request = self._follow(request, args, options)
        try:
            yield from follow(request)
        finally:
            self.cancel(request)

    async def stream(self, request: Request | Prompt, *args: Any, **options: Any) -> AsyncGenerator[Update, None]:
        """`updates`, for asyncio."""
        request = self._follow(request, args, options)
        updates = follow_async(request)
        try:
            async for update in updates:
                yield update
        finally:
            self.cancel(request)
            await updates.aclose()

    def wait(self, request: Request | Prompt, *args: Any, **options: Any) -> Request:
        """`updates`, to the end. It raises the request's error, if it has one."""
        *_, last = self.updates(request, *args, **options)
        if last.error:
            raise last.error
        return last.request

    def stats(self) -> dict[str, int]:
        """What the engine holds now, and totals since it was made. Pages and bytes are the whole lane's."""
        scheduler, usage = self._scheduler, self.lane.backend.usage()
        held = {"running": len(scheduler.running), "waiting": len(scheduler.waiting)}
        held |= {"prefixes": len(scheduler.prefixes), "pages": usage.pages, "state_bytes": usage.bytes}
        return held | self._counts

    def clear_prefixes(self) -> None:
        """Frees the state that was kept for reuse."""
        with self._stepping:
            self._scheduler.prefixes.clear()
        self._reap_if_idle()

    def close(self) -> None:
        """Cancels every request, and frees all state."""
        with self._entering:
            self._closed = True
            self._cancelled += self._tasks.values()
        with self._stepping:
            self._reap()
            self._scheduler.prefixes.clear()
        self._stepper.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _guessers(self, speculate: object) -> Callable[[], Guesser] | None:
        if isinstance(speculate, Lane):
            _check_lane("speculate", speculate)
            return partial(Draft, self._counts, speculate, self.lane.vocab_size)
        if speculate not in (None, "lookup"):
            raise Error(f"`speculate` cannot be {speculate!r}", 'give "lookup", a draft lane, or None')
        return partial(Lookup, self._counts) if speculate else None

    def _check_room(self) -> None:
        if self._closed:
            raise Error("this engine is closed", "make another with `lanec.Engine(lane)`")
        if len(self._scheduler.waiting) >= self.max_queue:
            raise QueueFull(f"{self.max_queue:,} requests are already waiting", "try again later, or raise `max_queue`")

    def _follow(self, request: Request | Prompt, args: tuple[Any, ...], options: dict[str, Any]) -> Request:
        if not isinstance(request, Request):
            request = self.submit(request, *args, **options)
        elif args or options:
            raise Error("a request that was already submitted takes no options", "give them to `submit`")
        elif request not in self._tasks and not request.finish:
            raise Error("this request belongs to another engine")
        self._stepper.start(self._step_or_fail, lambda: self.busy)
        return request

    def _step_or_fail(self) -> None:
        """Nobody would see the background thread die, so a fault in the engine itself goes to the requests."""
        try:
            self.step()
        except Exception as fault:
            with self._stepping:
                for task in [*self._scheduler.running] or [*self._tasks.values()]:
                    self._fail(task, fault)

    def _run(self, shares: list[Share]) -> None:
        began = time.perf_counter()
        try:
            sequences, tokens = [s.task.sequence for s in shares], [s.known + s.guess for s in shares]
            logits = feed(sequences, tokens, [share.wanted for share in shares])
        except Error as error:
            self._run_apart(shares, error)
            return
        self._scheduler.pass_seconds = min(1.05 * self._scheduler.pass_seconds, time.perf_counter() - began)
        self._counts["passes"] += 1
        for share, end in zip(shares, itertools.accumulate(share.wanted for share in shares), strict=True):
            if share.wanted:
                self._take(share, logits[end - share.wanted : end])

    def _run_apart(self, shares: list[Share], error: Error) -> None:
        """A failed pass changed nothing. Halves of it find the request at fault, and a guess is never its fault."""
        if len(shares) > 1:
            self._run(shares[: len(shares) // 2])
            self._run(shares[len(shares) // 2 :])
        elif shares[0].guess:
            self._run([Share(shares[0].task, shares[0].known, [], 1)])
        elif not isinstance(error, OutOfMemory):  # the next plan finds it memory, or ends it
            self._fail(shares[0].task, error)

    def _take(self, share: Share, logits: Any) -> None:
        task, answer = share.task, share.task.answer
        before = len(answer.tokens)
        try:
            piece = task.take(share, logits)
        except BaseException as error:  # it may have stopped anywhere, so the request cannot go on
            self._fail(task, error)
            if not isinstance(error, Exception):
                raise
            return
        self._counts["generated_tokens"] += len(answer.tokens) - before
        if answer.finish:
            self._updates.append(self._end(task, piece, answer.finish))
        elif len(answer.tokens) > before:
            self._updates.append(task.request.publish(piece, None))

    def _fail(self, task: Task, error: BaseException) -> None:
        if not isinstance(error, Error):
            error = Error(f"the request failed with {error!r}")
        error.__traceback__ = error.__context__ = None  # their frames would keep state alive
        task.request.error = error
        self._updates.append(self._end(task, "", "error"))

    def _end(self, task: Task, piece: str, finish: Finish) -> Update:
        self._scheduler.remove(task, keep=finish != "error")
        with self._entering:  # whoever sees it finished must also see it gone
            update = task.request.publish(piece, finish)
            del self._tasks[task.request]
        return update

    def _reap(self) -> None:
        while self._cancelled:
            if (task := self._cancelled.pop()).request in self._tasks:
                self._end(task, "", "cancelled")

    def _reap_if_idle(self) -> None:
        while self._cancelled and self._stepping.acquire(blocking=False):
            try:
                self._reap()
            finally:
                self._stepping.release()


def _check_lane(name: str, lane: object) -> None:
    if not isinstance(lane, Lane):
        raise Error(f"`{name}` cannot be {type(lane).__name__}", "give what `lanec.compile` returned")
    if lane.model.options.device_results:
        raise Error(f"the engine samples on the host, so `{name}` cannot have `device_results`", "compile it without")
    lane.vocab_size  # noqa: B018  it refuses a program that gives no logits
