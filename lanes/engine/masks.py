"""A caller's own masks are checked, and a grammar's costly ones are computed off the stepping thread."""

from __future__ import annotations

import threading
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Protocol

import numpy as np

from lanec.base.errors import Error

from ..text import constraints
from .worker import Worker

if TYPE_CHECKING:
    from .task import Task

SLOW_MASK = 0.01  # seconds; masks that take longer have a thread of their own
MASK_FORM = "return the logits, with -inf for each forbidden token: `np.where(allowed, logits, -np.inf)`"


class Constraint(Protocol):
    @property
    def finished(self) -> bool: ...

    def mask(self, logits: np.ndarray, /) -> np.ndarray: ...

    def accept(self, token: int, /) -> None: ...


def masked(constraint: Constraint, logits: np.ndarray, size: int | None) -> np.ndarray:
    """Ids from `size` on pad the vocabulary, and are never chosen."""
    if type(constraint) is constraints.Constraint:
        return constraint.mask(logits)
    given = constraint.mask(logits.copy())  # the row is read again, and is a view of the whole batch's logits
    try:
        result = np.asarray(given)
    except (TypeError, ValueError):
        result = np.asarray(None)
    if not result.ndim or isinstance(given, np.ma.MaskedArray):
        fault = "None" if given is None else f"{type(given).__name__}, not an array of logits"
    elif result.dtype.kind != "f":
        fault = f"{result.dtype} values"
    elif result.shape not in (logits.shape, logits[:size].shape):
        fault = f"the shape {list(result.shape)} for {len(logits)} logits"
    elif np.isfinite(peak := result[:size].max()) or not logits[:size].max() < np.inf:  # the sampler blames the model
        return result.astype(np.promote_types(result.dtype, np.float32), copy=False)
    elif peak == -np.inf:
        raise constraints.DeadEnd("the constraint's `mask` forbids every token", "allow one, or set `finished` sooner")
    else:
        fault = f"{peak} for token {result[:size].argmax()}"
    raise Error(f"the constraint's `mask` gave {fault}", MASK_FORM)


class Parked:
    """The tasks that sit out passes while their grammars catch up. `wake` is set whenever one has."""

    def __init__(self, wake: threading.Event) -> None:
        self._wake = wake
        self._jobs: dict[Task, Future[None]] = {}
        self._fresh: list[tuple[float, Future[None]]] = []  # of this pass, with their expected seconds
        self._quick, self._slow = Worker("lanec-masks"), Worker("lanec-slow-masks")

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, task: Task, constraint: constraints.Constraint) -> None:
        seconds, wake = constraint.seconds, self._wake
        job = (self._slow if seconds > SLOW_MASK else self._quick).submit(seconds, constraint.catch_up_within_budget)
        job.add_done_callback(lambda _: wake.set())
        self._jobs[task] = job
        self._fresh.append((seconds, job))

    def discard(self, task: Task) -> None:
        if job := self._jobs.pop(task, None):
            job.cancel()

    def take_done(self, patience: float) -> list[tuple[Task, BaseException | None]]:
        """It waits up to `patience` seconds for the masks of this pass that should take no longer."""
        fresh, self._fresh = self._fresh, []
        if awaited := [job for seconds, job in fresh if seconds <= patience]:
            wait(awaited, patience)
        done = [task for task, job in self._jobs.items() if job.done()]
        return [(task, self._jobs.pop(task).exception()) for task in done]
