"""Decodes a recording's windows in order, with language detection and temperature fallback."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence as Listed
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error

from ...engine.chooser import LogitsProcessor
from ...engine.generation import generate_ids
from ...engine.text_lane import TextLane
from ...state.sequence import Sequence
from ...text.limits import TooLong
from ...text.sampling import Sampling
from ..transcript import Segment
from .processors import (
    LogprobRecorder,
    log_sum_exp,
    no_repeat_ngram,
    repetition_penalty,
    suppress_tokens,
    timestamp_rules,
)
from .settings import TEMPERATURES, Decoding, framing_of, generation_settings
from .tokens import WhisperTokens

HOT = 0.5  # text that was sampled at this temperature or above is not shown to the next window


class Attempt(NamedTuple):
    tokens: list[int]  # without the end token
    avg_logprob: float
    no_speech_prob: float
    temperature: float
    loops: bool


class WhisperDecoder:
    """The speech scheme `whisper`, for one recording."""

    def __init__(
        self,
        lane: TextLane,
        language: str | None = None,
        task: str | None = None,
        prompt: str = "",
        timestamps: bool = True,
        temperature: float | Listed[float] = TEMPERATURES,
    ) -> None:
        settings = generation_settings(lane.model.checkpoint, lane.config)
        self.framing = framing_of(lane.config)
        self._lane, self._tokens = lane, WhisperTokens(settings, lane.vocab_size)
        positions = whole("max_source_positions", settings.get("max_source_positions"), 1, self.framing.window)
        self._tick = self.framing.window // positions  # the frames from one timestamp to the next
        self._prefix, self._timestamps = self._tokens.prefix(language, task), bool(timestamps)
        self.language, self.task = self._prefix.language, self._prefix.task
        self._decoding = Decoding(settings, temperature, lane.vocab_size)
        self._user_prompt = self._previous = self._encoded(prompt)  # the second stands before the next window
        self._history = deque(self._previous, max(0, lane.context // 2 - 1))
        self._tokens.prompt(self._previous, self._prefix, self._timestamps)  # a missing id is refused at once

    def decode(self, sequence: Sequence, first: int, frames: int) -> tuple[list[Segment], int]:
        if not (best := self._best_attempt(sequence, first)):
            return [], frames
        spans, resume = self._tokens.split(best.tokens)
        segments, figures = [], (best.avg_logprob, best.no_speech_prob, best.temperature)
        for start, end, tokens in spans:
            ticks = start, frames // self._tick if end is None else end
            begins, ends = (self.framing.seconds(first + tick * self._tick) for tick in ticks)
            words = [token for token in tokens if token < self._tokens.end]
            segments.append(Segment(begins, ends, self._lane.tokenizer.decode(words), words, *figures))
            self._history.extend(tokens)
        shown = self._decoding.conditions_on_previous and best.temperature < HOT
        self._previous = list(self._history) if shown else self._user_prompt
        return segments, min(resume * self._tick, frames) if resume else frames

    def _encoded(self, prompt: str) -> list[int]:
        if not isinstance(prompt, str):
            raise Error(f"`prompt` cannot be {type(prompt).__name__}", "give text")
        tokenizer, most = self._lane.tokenizer, self._lane.context // 2 - 1
        try:
            tokens = tokenizer.encode(" " + prompt.strip(), special=False, limit=most) if prompt.strip() else []
        except TooLong as fault:
            raise Error(f"`prompt` has {fault.amount} tokens", f"the limit is {most:,}") from None
        if markers := [token for token in tokens if token >= self._tokens.end]:
            raise Error(f"`prompt` spells the special token {tokenizer.decode(markers[:1])}", "leave it out")
        return tokens

    def _best_attempt(self, sequence: Sequence, first: int) -> Attempt | None:
        """The first attempt that neither loops nor is in doubt, else the best. None if the window has no speech."""
        special, decoding, attempts = self._tokens, self._decoding, list[Attempt]()
        logits = np.asarray(sequence.prefill([special.start]))
        no_speech = math.exp(logits[special.no_speech] - log_sum_exp(logits))
        prefix = special.with_language(self._prefix, logits)
        prompt = special.prompt(self._previous, prefix, self._timestamps)
        if len(prompt) >= self._lane.context:
            raise Error(f"a window's prompt of {len(prompt)} tokens leaves no room for text", "raise `context`")
        if self._previous:  # it goes before the start token
            sequence.rollback(0)
        for number, sampling in enumerate(decoding.attempts):
            seeded = replace(sampling, seed=first * len(decoding.attempts) + number)
            tokens, logprob = self._generate(sequence, prompt, seeded)
            if decoding.is_silence(no_speech, logprob):
                return None
            loops = decoding.loops(tokens)
            written = [token for token in tokens if token != special.end]
            attempts.append(Attempt(written, logprob, no_speech, float(sampling.temperature), loops))
            if not loops and not decoding.doubts(logprob):
                break
        self._prefix, self.language = prefix, prefix.language
        return max(attempts, key=lambda attempt: (not attempt.loops, attempt.avg_logprob))

    def _generate(self, sequence: Sequence, prompt: list[int], sampling: Sampling) -> tuple[list[int], float]:
        """Tokens up to and with the end token, or to a limit, and their mean log-probability."""
        special, decoding, recorder = self._tokens, self._decoding, LogprobRecorder()
        processors: list[LogitsProcessor] = []
        if decoding.penalty != 1:
            processors.append(partial(repetition_penalty, decoding.penalty))
        if decoding.ngram:
            processors.append(partial(no_repeat_ngram, decoding.ngram))
        processors.append(partial(suppress_tokens, special, len(prompt)))
        if self._timestamps:
            processors.append(partial(timestamp_rules, special, len(prompt)))
        sequence.rollback(min(sequence.pos, len(prompt) - 1))  # the prompt's last token gives the first logits
        rest, end = prompt[sequence.pos :], [special.end]
        ids, ended = generate_ids(sequence, rest, decoding.most_tokens, sampling, end, [*processors, recorder])
        tokens = ids + end if ended else ids
        recorder.record(tokens[-1])
        return tokens, fmean(recorder.logprobs)
