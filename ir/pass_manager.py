"""A list of passes, in which mypy checks that each takes the form that the one before it gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, cast

from .batching.state import StateUses
from .job import Job
from .passes.caches import CacheStorage

Step = TypeVar("Step")
NewStep = TypeVar("NewStep")
Form = TypeVar("Form")
NewForm = TypeVar("NewForm")


@dataclass(frozen=True)
class Program(Generic[Step]):
    """A program's steps, all in one form, and what holds for all of them."""

    steps: Mapping[str, Step]
    cache_format: str = "f32"
    captured: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # the intermediates that end a step's outputs
    caches: CacheStorage = field(default_factory=lambda: CacheStorage(frozenset(), {}))
    state: StateUses = field(default_factory=dict)

    def map(self, run: Callable[[Step], NewStep]) -> Program[NewStep]:
        return Program(**{**vars(self), "steps": {name: run(step) for name, step in self.steps.items()}})


class Pass(NamedTuple):
    name: str
    run: Callable[..., object]  # takes what the pass before it gave, and the job
    switchable: bool  # whether users may name it in `without`


@dataclass(frozen=True)
class Pipeline(Generic[Form]):
    """The passes that lead from the lifted program to `Form`. Each method gives a pipeline that is one pass longer."""

    passes: tuple[Pass, ...] = ()

    def whole(self, name: str, run: Callable[[Form, Job], NewForm]) -> Pipeline[NewForm]:
        """A pass over all the steps at once."""
        return Pipeline((*self.passes, Pass(name, run, switchable=False)))

    def each(
        self: Pipeline[Program[Step]], name: str, run: Callable[[Step, Job], NewStep], switchable: bool = False
    ) -> Pipeline[Program[NewStep]]:
        """A pass over each step that always runs. A `switchable` one reads `job.without`, and then does the least."""

        def run_on_each(program: Program[Step], job: Job) -> Program[NewStep]:
            return program.map(lambda step: run(step, job))

        return Pipeline((*self.passes, Pass(name, run_on_each, switchable)))

    def optional(self: Pipeline[Program[Step]], name: str, run: Callable[[Step, Job], Step]) -> Pipeline[Program[Step]]:
        """A pass over each step that is skipped if the user or the target switches it off."""
        return self.each(name, lambda step, job: run(step, job) if job.is_on(name) else step, switchable=True)

    def run(self, program: Program, job: Job, watch: Callable[[str, object], None]) -> Form:
        """`watch` is given each pass's name and result."""
        result: object = program
        for job.running, run, _ in self.passes:
            result = run(result, job)
            watch(job.running, result)
        return cast(Form, result)
