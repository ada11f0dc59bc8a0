"""Speech to text, a window at a time, with a program that has the steps `level`, `encode` and `decode`."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import count
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lanec.ir.errors import Error

from ..options import one_of, whole
from ..sequence import Sequence
from ..weights.text_files import optional_json
from .audio import Audio, Recording, open_recording
from .framing import Framing, Tape, Window
from .timed_tokens import TimedTokens, log_sum_exp
from .transcript import Segment, Transcript

if TYPE_CHECKING:
    from ..lane import Lane

STEPS = ("level", "encode", "decode")
OPTIONS = ("rate", "language", "task", "prompt", "timestamps")
SILENCE = 1e-4  # -80 dB of full scale. Models invent words for a window with no louder sample.
# A window is dropped if the model expects no speech in it, and also doubts its own words.
THRESHOLDS = {"no_speech_threshold": 0.6, "logprob_threshold": -1.0}


class Heard(NamedTuple):
    """In one window."""

    tokens: list[int]
    avg_logprob: float
    no_speech_prob: float


class Transcription:
    """An iterator of segments, which keeps none of them. `language` is known from the first on."""

    def __init__(
        self,
        lane: Lane,
        audio: Audio | Recording,
        *,
        rate: int | None = None,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str = "",
        timestamps: bool = True,
    ) -> None:
        if not transcribes(lane):
            hint = "use the weights of a speech model, or a program with the steps " + ", ".join(STEPS)
            raise Error(f"`{lane.model.program.name}` does not transcribe audio", hint)
        settings = _generation_settings(lane)
        self._lane, self._framing, self._rules = lane, Framing.of(lane.config), TimedTokens(settings, lane.vocab_size)
        positions = whole("max_source_positions", settings.get("max_source_positions"), 1, self._framing.window)
        self._tick = self._framing.window // positions  # the frames from one timestamp to the next
        self.language = self._rules.check_language(language)
        self._task, self._timestamps = one_of("task", task, self._rules.tasks or ["transcribe"]), bool(timestamps)
        self._opening = [*self._rules.earlier_text(self._prompt_tokens(prompt)), self._rules.start]
        self._most_no_speech, self._least_logprob = (_threshold(settings, key) for key in THRESHOLDS)
        with ExitStack() as opened:
            recording = opened.enter_context(open_recording(audio, rate))
            self._samples, self._peak = self._survey(recording)
            self._close_file = weakref.finalize(self, opened.pop_all().close)
        self.duration = self._samples / self._framing.rate
        self._tape, self._first = Tape(recording.blocks(self._framing.rate), self._framing), 0
        self._waiting: deque[Segment] = deque()

    def __iter__(self) -> Iterator[Segment]:
        return self

    def __next__(self) -> Segment:
        while not self._waiting:
            if not self._close_file.alive or self._first >= self._samples // self._framing.hop:
                self.close()
                raise StopIteration
            self._advance()
        return self._waiting.popleft()

    def result(self) -> Transcript:
        """All the segments that have not been taken yet."""
        segments = list(self)
        return Transcript(self.language, self.duration, segments)

    def close(self) -> None:
        self._waiting.clear()
        self._close_file()

    def _prompt_tokens(self, prompt: str) -> list[int]:
        if not isinstance(prompt, str):
            raise Error(f"`prompt` cannot be {type(prompt).__name__}", "give text")
        tokenizer, most = self._lane.tokenizer, self._lane.context // 2 - 1
        tokens = tokenizer.encode(" " + prompt.strip(), special=False) if prompt.strip() else []
        if len(tokens) > most:
            raise Error(f"`prompt` has {len(tokens):,} tokens", f"the limit is {most:,}")
        if markers := [token for token in tokens if token >= self._rules.end]:
            raise Error(f"`prompt` spells the special token {tokenizer.decode(markers[:1])}", "leave it out")
        return tokens

    def _survey(self, recording: Recording) -> tuple[int, float]:
        """A first reading gives the length and the highest level, and finds damage before any text is written."""
        tape, peak = Tape(recording.blocks(self._framing.rate), self._framing), -math.inf
        for first in count(0, self._framing.window):
            hops, frames = tape.window(first)
            if frames <= 0:
                break
            with self._lane.sequence() as sequence:
                peak = max(peak, float(self._host(sequence.call("level", hops[: self._framing.rows(frames)]))))
        return tape.samples, peak

    def _advance(self) -> None:
        window, resume = self._tape.window(self._first), None
        if np.abs(window.hops).max() > SILENCE and (heard := self._hear(window)):
            cuts, resume = self._rules.cut(heard.tokens)
            for start, end, tokens in cuts:
                times = self._time(start), self._time(window.frames // self._tick if end is None else end)
                words = [token for token in tokens if token < self._rules.end]
                if (text := self._lane.tokenizer.decode(words)).strip() and times[0] < self.duration:
                    self._waiting.append(Segment(*times, text, words, heard.avg_logprob, heard.no_speech_prob))
        self._first += min(resume * self._tick, window.frames) if resume else window.frames

    def _time(self, ticks: int) -> float:
        return min(self._framing.seconds(self._first + ticks * self._tick), self.duration)

    def _hear(self, window: Window) -> Heard | None:
        rules = self._rules
        with self._lane.sequence() as sequence:
            sequence.call("encode", *window, self._peak)
            logits = self._host(sequence.prefill([rules.start]))
            no_speech = math.exp(logits[rules.no_speech] - log_sum_exp(logits))
            language = self.language or rules.likeliest_language(logits)
            orders = rules.orders(language, self._task, self._timestamps)
            if len(self._opening) > 1:
                sequence.rollback(0)
                orders = [*self._opening, *orders]
            tokens, logprob = self._write(sequence, self._host(sequence.prefill(orders)) if orders else logits)
        if no_speech > self._most_no_speech and logprob < self._least_logprob:
            return None
        self.language = language
        return Heard(tokens, logprob, no_speech)

    def _write(self, sequence: Sequence, logits: np.ndarray) -> tuple[list[int], float]:
        """The likeliest tokens up to the end token or the context, and their mean log-probability."""
        tokens: list[int] = []
        logprobs = []
        while True:
            self._rules.restrict(logits, tokens, self._timestamps)
            token = int(logits.argmax())
            logprobs.append(float(logits[token]) - log_sum_exp(logits))
            if token != self._rules.end:
                tokens.append(token)
            if token == self._rules.end or sequence.pos + 1 >= self._lane.context:
                return tokens, fmean(logprobs)
            logits = self._host(sequence.decode(token))

    def _host(self, result: np.ndarray) -> np.ndarray:
        return self._lane.backend.to_host(result)


def _generation_settings(lane: Lane) -> dict[str, Any]:
    """The generation config outranks the checkpoint's config, but not what the user has laid over that."""
    checkpoint = lane.model.checkpoint
    generation = optional_json(checkpoint.folder / "generation_config.json") if checkpoint.folder else {}
    changes = {key: value for key, value in lane.config.items() if value != checkpoint.config.get(key)}
    return {**lane.config, **generation, **changes}


def _threshold(settings: Mapping[str, Any], key: str) -> float:
    value = THRESHOLDS[key] if settings.get(key) is None else settings[key]
    if not isinstance(value, int | float):
        raise Error(f"`{key}` cannot be {value!r}", "give a number")
    return value


def transcribes(lane: Lane) -> bool:
    return set(STEPS) <= set(lane.steps)
