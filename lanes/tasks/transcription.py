"""Speech to text, a window at a time, with a program that has the steps `level`, `encode` and `decode`."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterator
from collections.abc import Sequence as Listed
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error

from ..state.sequence import Sequence
from ..text.limits import TooLong
from ..text.sampling import Sampler, Sampling
from .audio import Audio, Recording, open_recording
from .framing import Framing, Tape, Window
from .speech_settings import TEMPERATURES, Decoding, generation_settings
from .timed_tokens import TimedTokens, log_sum_exp
from .transcript import Segment, Transcript

if TYPE_CHECKING:
    from ..lane import Lane

STEPS = ("level", "encode", "decode")
OPTIONS = ("rate", "language", "task", "prompt", "timestamps", "temperature")
SILENCE = 1e-4  # -80 dB of full scale. Models invent words for a window with no louder sample.
HOT = 0.5  # text that was sampled at this temperature or above is not shown to the next window


class Heard(NamedTuple):
    """In one window."""

    tokens: list[int]
    avg_logprob: float
    no_speech_prob: float
    temperature: float
    loops: bool


class Transcription:
    """An iterator of segments, which keeps none of them. `language` is known from the first on."""

    def __init__(
        self,
        lane: Lane,
        audio: Audio | Recording,
        *,
        rate: int | None = None,
        language: str | None = None,
        task: str | None = None,
        prompt: str = "",
        timestamps: bool = True,
        temperature: float | Listed[float] = TEMPERATURES,
    ) -> None:
        if not transcribes(lane):
            hint = "use the weights of a speech model, or a program with the steps " + ", ".join(STEPS)
            raise Error(f"`{lane.model.program.name}` does not transcribe audio", hint)
        settings = generation_settings(lane)
        self._lane, self._framing, self._rules = lane, Framing.of(lane.config), TimedTokens(settings, lane.vocab_size)
        positions = whole("max_source_positions", settings.get("max_source_positions"), 1, self._framing.window)
        self._tick = self._framing.window // positions  # the frames from one timestamp to the next
        self._orders, self._timestamps = self._rules.orders(language, task), bool(timestamps)
        self._decoding = Decoding(settings, temperature, lane.vocab_size)
        self._prompt = self._before = self._prompt_tokens(prompt)  # the second stands before the next window
        self._written = deque(self._prompt, max(0, lane.context // 2 - 1))
        self._rules.opening(self._prompt, self._orders, self._timestamps)  # a missing id is refused at once
        with ExitStack() as opened:
            recording = opened.enter_context(open_recording(audio, rate))
            self._samples, self._peak = self._survey(recording)
            self._close_file = weakref.finalize(self, opened.pop_all().close)
        self.duration = self._samples / self._framing.rate
        self._tape, self._first = Tape(recording.blocks(self._framing.rate), self._framing), 0
        self._waiting: deque[Segment] = deque()

    @property
    def language(self) -> str | None:
        return self._orders.language

    @property
    def task(self) -> str:
        return self._orders.task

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
        try:
            tokens = tokenizer.encode(" " + prompt.strip(), special=False, limit=most) if prompt.strip() else []
        except TooLong as fault:
            raise Error(f"`prompt` has {fault.amount} tokens", f"the limit is {most:,}") from None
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
                    figures = heard.avg_logprob, heard.no_speech_prob, heard.temperature
                    self._waiting.append(Segment(*times, text, words, *figures))
                self._written.extend(tokens)
            shown = self._decoding.reads_earlier_text and heard.temperature < HOT
            self._before = list(self._written) if shown else self._prompt
        self._first += min(resume * self._tick, window.frames) if resume else window.frames

    def _time(self, ticks: int) -> float:
        return min(self._framing.seconds(self._first + ticks * self._tick), self.duration)

    def _hear(self, window: Window) -> Heard | None:
        """The first attempt that neither loops nor is in doubt, else the best. None if the window has no speech."""
        rules, decoding, attempts = self._rules, self._decoding, list[Heard]()
        with self._lane.sequence() as sequence:
            sequence.call("encode", *window, self._peak)
            logits = self._host(sequence.prefill([rules.start]))
            no_speech = math.exp(logits[rules.no_speech] - log_sum_exp(logits))
            orders = rules.detected(self._orders, logits)
            opening = rules.opening(self._before, orders, self._timestamps)
            if self._before:
                sequence.rollback(0)
            if rest := opening[sequence.pos :]:
                logits = self._host(sequence.prefill(rest))
            for number, sampling in enumerate(decoding.attempts):
                sequence.rollback(len(opening))
                seeded = replace(sampling, seed=self._first * len(decoding.attempts) + number)
                tokens, logprob = self._write(sequence, logits.copy(), opening, seeded)
                if decoding.is_silence(no_speech, logprob):
                    return None
                loops = decoding.loops(tokens)
                written = [token for token in tokens if token != rules.end]
                attempts.append(Heard(written, logprob, no_speech, float(sampling.temperature), loops))
                if not loops and not decoding.doubts(logprob):
                    break
        self._orders = orders
        return max(attempts, key=lambda heard: (not heard.loops, heard.avg_logprob))

    def _write(
        self, sequence: Sequence, logits: np.ndarray, opening: list[int], sampling: Sampling
    ) -> tuple[list[int], float]:
        """Tokens up to and with the end token, or to a limit, and their mean log-probability."""
        sampler, tokens, logprobs = Sampler(sampling), list[int](), []
        most = min(self._decoding.most_tokens, self._lane.context - len(opening))
        while True:
            self._decoding.penalise(logits, opening, tokens)
            self._rules.restrict(logits, tokens, self._timestamps)
            tokens.append(token := sampler.sample(logits))
            logprobs.append(float(logits[token]) - log_sum_exp(logits))
            if token == self._rules.end or len(tokens) >= most:
                return tokens, fmean(logprobs)
            logits = self._host(sequence.decode(token))

    def _host(self, result: np.ndarray) -> np.ndarray:
        return np.asarray(result)


def transcribes(lane: Lane) -> bool:
    return set(STEPS) <= set(lane.steps)
