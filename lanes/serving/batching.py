"""Batches the encoder calls of concurrent requests."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lanec.base.errors import Error

from ..lane import Lane
from ..tasks.embedding import run_task
from .errors import HttpError

Arguments = tuple[Any, ...]  # tokens first


class Job(NamedTuple):
    calls: deque[Arguments]  # those still to run
    results: list[Any]
    done: asyncio.Future[None]


class Batcher:
    """A batch takes calls from the requests round-robin, so a short request never waits for all of a long one."""

    def __init__(self, lane: Lane, task: str) -> None:
        self._lane, self._task = lane, task
        self._jobs: deque[Job] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._closed = False

    async def run(self, calls: Sequence[Arguments]) -> list[Any]:
        """Each call's result. If it is cancelled, the rest of its calls never run."""
        job = Job(deque(calls), [], asyncio.get_running_loop().create_future())
        if calls:
            self._jobs.append(job)
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())
            await job.done
        return job.results

    def close(self) -> None:
        self._closed = True

    def _check_open(self) -> None:
        if self._closed:
            raise HttpError("the server is shutting down", "send the request again", status=503)

    async def _work(self) -> None:
        while batch := self._next_batch():
            await self._run_batch(batch)
            for job, _ in batch:
                if not job.calls and not job.done.done():
                    job.done.set_result(None)

    def _next_batch(self) -> list[tuple[Job, Arguments]]:
        batch: list[tuple[Job, Arguments]] = []
        rows = 0
        while self._jobs:
            job = self._jobs[0]
            if job.done.done() or not job.calls:
                self._jobs.popleft()
                continue
            rows += len(job.calls[0][0])
            if batch and rows > self._lane.chunk:
                break
            batch.append((job, job.calls.popleft()))
            self._jobs.rotate(-1)
        return batch

    async def _run_batch(self, batch: list[tuple[Job, Arguments]]) -> None:
        try:
            self._check_open()
            work = partial(run_task, self._lane, self._task, [call for _, call in batch])
            results = await asyncio.to_thread(self._lane.budget.patiently, work, self._check_open)
        except Exception as error:
            if isinstance(error, Error) and batch[1:]:  # only the request that caused it fails
                for one in batch:
                    await self._run_batch([one])
                return
            for job, _ in batch:
                if not job.done.done():
                    job.done.set_exception(error)
        else:
            for (job, _), result in zip(batch, results, strict=True):
                job.results.append(result)
