"""Continuous batching: many requests share each forward pass, and come and go between passes."""

from __future__ import annotations

import threading
import time
from collections.abc import AsyncGenerator, Generator
from functools import partial
from typing import Any, Self

from lanec.base.checks import whole
from lanec.base.errors import Error

from ..backends.budget import POLL_SECONDS
from ..state.sequence import Sequence
from .loop import Loop
from .masks import LateMasks
from .options import Options, Speculate, drafters_for, new_task, with_parameters_of
from .outbox import Outbox
from .request import QueueFull, Request, Update
from .streams import Stepper, async_stream, blocking_stream
from .task import Task
from .text_lane import Prompt, TextLane

COMPILED = ("json_schema", "grammar", "tools")  # options that may take seconds to check
LONGEST_IDLE = 0.05  # seconds that a step waits when every request is waiting for its grammar


class Engine:
    """Any thread may call any method. One request's failure never harms the others."""

    def __init__(
        self,
        lane: TextLane,
        *,
        max_batch: int = 32,
        max_queue: int = 1024,
        prefix_cache: bool = True,
        speculate: Speculate = "auto",
    ) -> None:
        if not isinstance(lane, TextLane):
            raise Error(f"`lane` cannot be {type(lane).__name__}", "give what `lanec.compile` returned")
        lane.check_open()
        self.lane, self._vocab_size = lane, lane.vocab_size
        self.max_batch = whole("max_batch", max_batch, 1, 1 << 16)
        self.max_queue = whole("max_queue", max_queue, 1, 1 << 24)
        self._new_drafters = drafters_for(speculate, lane)
        self._loop = Loop(lane, self.max_batch, prefix_cache)
        if lane.budget.others:
            lane.budget.evict = self._loop.evict
        self._tasks: dict[Request, Task] = {}  # the unfinished
        self._borrowed: set[Sequence | None] = set()  # the sequences that they continue
        self._cancelled: list[Task] = []
        self._outbox, self._stepper = Outbox(self.max_queue + self._loop.scheduler.max_batch), Stepper()
        self._wake = threading.Event()  # something has happened that may give a step work
        self._late = LateMasks(self._wake)
        self._closed = False
        self._entering = threading.RLock()  # guards `_tasks` and `_closed`; never held for long
        self._stepping = threading.Lock()  # guards the loop

    @with_parameters_of(Options)
    def submit(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> Request:
        """Checks a request, and queues it. The options are those of `Lane.generate`."""
        return self._add(self._task(prompt, max_tokens, **options))

    def step(self) -> list[Update]:
        """Runs one forward pass, and gives an update for each request that has news, from any thread's passes."""
        self._advance()
        return self._outbox.take()

    def cancel(self, request: Request) -> None:
        """Ends a request and frees its state: at once, or after the running forward pass. A finished one stays."""
        if not isinstance(request, Request):
            raise Error(f"`cancel` takes a request, not {type(request).__name__}", "give what `submit` returned")
        if task := self._tasks.get(request):
            self._cancelled.append(task)
            self._reap_if_idle()
        self._outbox.discard(request)

    @property
    def busy(self) -> bool:
        """Whether any request is unfinished, or `step` has updates left to give."""
        with self._entering:
            return bool(self._tasks or self._outbox)

    def updates(self, request: Request | Prompt, *args: Any, **options: Any) -> Generator[Update, None, None]:
        """The output stream of a request or a prompt, while a background thread steps. Leaving it cancels."""
        return blocking_stream(request, partial(self._start_stream, request, args, options), self._leave)

    def stream(self, request: Request | Prompt, *args: Any, **options: Any) -> AsyncGenerator[Update, None]:
        """`updates`, for asyncio."""
        prepare = None
        if not isinstance(request, Request) and any(options.get(name) is not None for name in COMPILED):
            prepare = partial(self._task, request, *args, **options)
        return async_stream(request, prepare, partial(self._start_stream, request, args, options), self._leave)

    def wait(self, request: Request | Prompt, *args: Any, **options: Any) -> Request:
        """`updates`, to the end. Raises the request's error, if it has one."""
        *_, last = self.updates(request, *args, **options)
        if last.error:
            raise last.error
        return last.request

    def stats(self) -> dict[str, int]:
        """What the engine holds now, and totals since it was made. Pages and bytes are the whole lane's."""
        loop, usage = self._loop, self.lane.usage()
        held = {"running": len(loop.scheduler.running), "waiting": len(loop.scheduler.waiting)}
        return held | {"prefixes": len(loop.prefixes), "pages": usage.pages, "state_bytes": usage.bytes} | loop.counts

    def clear_prefixes(self) -> None:
        """Frees the state that was kept for reuse."""
        with self._stepping:
            self._loop.prefixes.clear()
        self._reap_if_idle()

    def close(self) -> None:
        """Cancels every request, and frees all state."""
        with self._entering:
            self._closed = True
            self._cancelled += self._tasks.values()
        with self._stepping:
            self._reap()
            self._loop.prefixes.clear()
            self._outbox.clear()
        self._stepper.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _task(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> Task:
        self._check_room()
        task = new_task(self.lane, "submit", prompt, max_tokens, options)
        if (largest := max(task.answer.prompt)) >= self._vocab_size:  # its whole batch would have to run again
            raise Error(f"the prompt holds {largest}, which is not a token id", f"ids run up to {self._vocab_size - 1}")
        if "speculate" not in options:
            task.new_drafters = self._new_drafters
        task.start.key  # noqa: B018  images take long to digest, and other requests should not wait for that
        return task

    def _check_room(self) -> None:
        if self._closed:
            raise Error("this engine is closed", "make another with `lanec.Engine(lane)`")
        scheduler = self._loop.scheduler
        if max(len(scheduler.waiting), len(self._tasks) - scheduler.max_batch) >= self.max_queue:
            raise QueueFull(f"{self.max_queue:,} requests are already waiting", "try again later, or raise `max_queue`")

    def _add(self, task: Task) -> Request:
        with self._entering:
            self._check_room()
            if task.start.borrowed and task.start.borrowed in self._borrowed:
                raise Error("another request is continuing this sequence", "wait for it to end, or fork the sequence")
            self._borrowed.add(task.start.borrowed)
            self._tasks[task.request] = task
            self._loop.add(task)
        if self._late:
            self._wake.set()
        return task.request

    def _start_stream(
        self, request: Request | Prompt, args: tuple[Any, ...], options: dict[str, Any], task: Task | None = None
    ) -> Request:
        """Starts an output stream. `task` is the prompt's, if that has been checked already."""
        if not isinstance(request, Request):
            request = self._add(task) if task else self.submit(request, *args, **options)
        elif args or options:
            raise Error("a request that was already submitted takes no options", "give them to `submit`")
        elif request not in self._tasks and not request.finish:
            raise Error("this request belongs to another engine")
        self._outbox.mark_streamed(request)
        self._stepper.start(self._advance_or_fail, lambda: bool(self._tasks))
        return request

    def _leave(self, request: object) -> None:
        """A prompt is submitted only when its stream starts, so until then it has nothing to cancel."""
        if isinstance(request, Request) and request.finish:
            self._outbox.mark_streamed(request)
        elif isinstance(request, Request):
            self.cancel(request)

    def _advance(self) -> None:
        with self._stepping, self.lane.lock:
            try:
                self._reap()
                if self._late:
                    self._wake.clear()
                    self._resume(0)
                ran = self._loop.step()
            finally:
                self._publish()
            if ran and self._late:
                self._resume(self._loop.pass_seconds)
            idle = self._late and not ran
        self._reap_if_idle()
        if idle:
            self._wake.wait(LONGEST_IDLE)
        elif not ran and self._tasks and self.lane.budget.others:  # they hold the memory
            time.sleep(POLL_SECONDS)

    def _advance_or_fail(self) -> None:
        """Nobody would see the background thread die, so a fault in the engine itself goes to the requests."""
        try:
            self._advance()
        except Exception as fault:
            with self._stepping:
                tasks = [*self._tasks.values()]
                for task in [task for task in tasks if task.request.id in self._loop.scheduler.running] or tasks:
                    self._loop.fail(task, fault)
                self._publish()
        except BaseException:  # such as a constraint's `SystemExit`, which has ended its own request
            pass

    def _resume(self, patience: float) -> None:
        for task, error in self._late.take_done(patience):
            if error:
                self._loop.fail(task, error)
            else:
                self._loop.resume(task)
        self._publish()

    def _publish(self) -> None:
        changed, self._loop.changed = self._loop.changed, {}
        for task in changed:
            request = task.request
            if task.finish:
                self._end(task)
                continue
            if len(request.tokens) > request.progress.tokens:
                self._outbox.publish(request, None)
            if task.late:
                self._late.add(task, task.late)

    def _end(self, task: Task) -> None:
        self._late.discard(task)
        with self._entering:  # whoever sees it finished must also see it gone
            self._borrowed.discard(task.start.borrowed)
            self._outbox.publish(task.request, task.finish)
            del self._tasks[task.request]

    def _reap(self) -> None:
        while self._cancelled:
            self._loop.end(self._cancelled.pop(), "cancelled")
        self._publish()

    def _reap_if_idle(self) -> None:
        while self._cancelled and self._stepping.acquire(blocking=False):
            try:
                self._reap()
            finally:
                self._stepping.release()
