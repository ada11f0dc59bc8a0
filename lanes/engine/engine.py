"""Continuous batching: many requests share each forward pass, and come and go between passes."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Generator
from functools import partial
from typing import Any, Self

from lanec.base.checks import whole
from lanec.base.errors import Error

from .loop import Loop
from .options import Speculate, drafter_for, new_task
from .request import Request, Update
from .runner import Runner
from .streams import AsyncUpdates, Stepper, Updates, follow, follow_async
from .task import Task
from .text_lane import Prompt, TextLane

COMPILED = ("json_schema", "grammar", "tools")  # options that may take seconds to check


class Engine:
    """Any thread may call any method. One request's failure never harms the others."""

    def __init__(
        self,
        lane: TextLane,
        *,
        max_batch: int = 32,
        max_queue: int = 1024,
        prefix_cache: bool = True,
        speculate: Speculate = None,
    ) -> None:
        if not isinstance(lane, TextLane):
            raise Error(f"`lane` cannot be {type(lane).__name__}", "give what `lanec.compile` returned")
        lane.check_open()
        self.lane, self._vocab_size = lane, lane.vocab_size
        self.max_batch = whole("max_batch", max_batch, 1, 1 << 16)
        self.max_queue = whole("max_queue", max_queue, 1, 1 << 24)
        self._new_drafter = drafter_for(speculate, lane)
        self._runner = Runner(lane, Loop(lane, self.max_batch, prefix_cache), self.max_queue)
        self._stepper = Stepper()

    def submit(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> Request:
        """Checks a request, and queues it. The options are those of `Lane.generate`."""
        return self._runner.add(self._task(prompt, max_tokens, **options))

    def step(self) -> list[Update]:
        """Runs one forward pass, and gives an update for each request that has news, from any thread's passes."""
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

    def _task(self, prompt: Prompt, max_tokens: int | None = None, **options: Any) -> Task:
        self._runner.check_room()
        task = new_task(self.lane, "submit", prompt, max_tokens, options)
        if (largest := max(task.answer.prompt)) >= self._vocab_size:  # it would cost its whole batch a second pass
            raise Error(f"the prompt holds {largest}, which is not a token id", f"ids run up to {self._vocab_size - 1}")
        if "speculate" not in options:
            task.new_drafter = self._new_drafter
        task.start.key  # noqa: B018  images take long to digest, and other requests should not wait for that
        return task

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

        if not isinstance(request, Request) and any(options.get(name) is not None for name in COMPILED):
            request = self._runner.add(await asyncio.to_thread(self._task, request, *args, **options))
            args, options = (), {}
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
