"""The decode loop with one request, in the caller's thread."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Self

from lanec.base.json_values import Json

from ..state.executor import Executor
from ..state.sequence import Sequence
from ..text.answer import Answer, Finish
from ..text.sampling import Sampling
from .chooser import Chooser, LogitsProcessor, new_sampler
from .loop import Loop
from .prompts import Start
from .task import Task

if TYPE_CHECKING:
    from ..text.tool_calls.reader import ToolCall


class Generation:
    """An iterator of text pieces. The model runs only while it is iterated.

    `tokens` holds the new ids, without the end token. `finish` says why it ended, and is None before that,
    or if it was closed or failed.
    """

    def __init__(self, lane: Executor, task: Task) -> None:
        request = self._request = task.request
        self.tokens, self.prompt_tokens = request.tokens, request.prompt_tokens
        self.logprobs, self.prompt_logprobs = request.logprobs, request.prompt_logprobs
        self.prefill_seconds = self.decode_seconds = 0.0
        self._task, self._loop = task, Loop(lane, exclusive=True)
        self._loop.add(task)
        self._given = self._thought = 0  # of the request's pieces, and of its thoughts
        self._lock = threading.RLock()  # another thread may close it

    @property
    def finish(self) -> Finish | None:
        return self._task.answer.finish if self._task.finish == self._task.answer.finish else None

    @property
    def decode_steps(self) -> int:
        """The new tokens that the model has consumed, in `decode_seconds`."""
        return max(0, self._task.pos - self._task.prompt_end)

    @property
    def text(self) -> str:
        """The pieces so far, joined."""
        return self._request.text

    @property
    def reasoning(self) -> str:
        return self._request.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self._request.tool_calls

    @property
    def message(self) -> Json:
        return self._request.message

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        with self._lock:
            self._run_until(lambda: self._given < len(self._request.pieces))
            if text := self._new_text():
                return text
            raise StopIteration

    def with_reasoning(self) -> Iterator[tuple[str, str]]:
        """Iterates as the generation does, but gives pairs: more of the reasoning, and more of the text."""
        request = self._request
        while True:
            with self._lock:
                self._run_until(lambda: self._thought < len(request.thoughts) or self._given < len(request.pieces))
                given, self._thought = self._thought, len(request.thoughts)
                pair = "".join(request.thoughts[given:]), self._new_text()
            if not any(pair):
                return
            yield pair

    def _run_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if self._request.error:
                with self:  # which forgets the error, so that its traceback is in no cycle
                    raise self._request.error
            if self._task.finish:
                return
            self._step()

    def _new_text(self) -> str:
        given, self._given = self._given, len(self._request.pieces)
        return "".join(self._request.pieces[given:])

    def close(self) -> None:
        """Ends the generation where it stands."""
        with self._lock:
            self._loop.end(self._task, "cancelled")
            self._request.error, self._given = None, len(self._request.pieces)
            self._thought = len(self._request.thoughts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self) -> None:
        task, answer = self._task, self._task.answer
        decoding, began = bool(answer.tokens), time.perf_counter()
        if not (decoding or answer.left or task.start.borrowed or task.unscored):  # the prompt would run for nothing
            answer.end()
            self._loop.end(task, answer.finish or "length")
            return
        try:
            self._loop.step()
            if task.late and not task.finish:
                task.late.catch_up_within_budget()
                self._loop.resume(task)
        except BaseException:
            self.close()
            raise
        if decoding:
            self.decode_seconds += time.perf_counter() - began
        else:
            self.prefill_seconds += time.perf_counter() - began


def generate_ids(
    sequence: Sequence,
    prompt: list[int],
    max_tokens: int,
    sampling: Sampling,
    end_tokens: Iterable[int],
    logits_processors: Iterable[LogitsProcessor],
) -> tuple[list[int], bool]:
    """Continues a sequence with no tokenizer. Gives the new ids, and whether an end token followed them."""
    answer = Answer(prompt, sequence.pos, sequence.lane.context, None, max_tokens, end_tokens=end_tokens)
    chooser = Chooser(new_sampler(sequence.lane, sampling, [*sequence.tokens, *prompt]), tuple(logits_processors))
    generation = Generation(sequence.lane, Task(answer, chooser, Start(borrowed=sequence)))
    list(generation)
    return generation.tokens, generation.finish == "stop"
