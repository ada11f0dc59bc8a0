"""Speech to text, a window at a time, with a program that has the steps `level`, `encode` and `decode`."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Any, Protocol

import numpy as np

from lanec.base.errors import Error

from ..engine.text_lane import TextLane
from ..state.sequence import Sequence
from .audio import Audio, Recording, open_recording
from .framing import Framing, WindowReader
from .schemes import chosen_scheme
from .transcript import Segment, Transcript
from .whisper.decoder import WhisperDecoder

STEPS = ("level", "encode", "decode")
OPTIONS = ("rate", "language", "task", "prompt", "timestamps", "temperature")
SILENCE = 1e-4  # -80 dB of full scale. Models invent words for a window with no louder sample.


class SpeechScheme(Protocol):
    """Turns the encoded windows of one recording into text. It is made from the lane and all options but `rate`."""

    framing: Framing
    language: str | None
    task: str

    def decode(self, sequence: Sequence, first: int, frames: int) -> tuple[list[Segment], int]:
        """The segments of the window that starts at frame `first`, and how many of its `frames` they account for."""


SCHEMES: dict[str, Callable[..., SpeechScheme]] = {"whisper": WhisperDecoder}


class Transcription:
    """An iterator of segments, which keeps none of them. `language` is known from the first on."""

    def __init__(self, lane: TextLane, audio: Audio | Recording, *, rate: int | None = None, **options: Any) -> None:
        if not transcribes(lane):
            hint = "use the weights of a speech model, or a program with the steps " + ", ".join(STEPS)
            raise Error(f"`{lane.model.program.name}` does not transcribe audio", hint)
        self._lane, self._scheme = lane, chosen_scheme(lane, "speech_scheme", SCHEMES)(lane, **options)
        self._framing = framing = self._scheme.framing
        with ExitStack() as opened:
            recording = opened.enter_context(open_recording(audio, rate))
            self._samples, self._peak = self._measure(recording)
            self._close_file = weakref.finalize(self, opened.pop_all().close)
        self.duration = self._samples / framing.rate
        self._reader, self._first = WindowReader(recording.blocks(framing.rate), framing), 0
        self._waiting: deque[Segment] = deque()

    @property
    def language(self) -> str | None:
        return self._scheme.language

    @property
    def task(self) -> str:
        return self._scheme.task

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

    def _measure(self, recording: Recording) -> tuple[int, float]:
        """A first reading gives the length and the highest level, and finds damage before any text is written."""
        reader, peak = WindowReader(recording.blocks(self._framing.rate), self._framing), -math.inf
        for first in count(0, self._framing.window):
            hops, frames = reader.window(first)
            if frames <= 0:
                break
            with self._lane.sequence() as sequence:
                level = sequence.call("level", hops[: self._framing.rows(frames)])
                peak = max(peak, float(np.asarray(level)))
        return reader.samples, peak

    def _advance(self) -> None:
        hops, frames = self._reader.window(self._first)
        if np.abs(hops).max() > SILENCE:
            with self._lane.sequence() as sequence:
                sequence.call("encode", hops, frames, self._peak)
                segments, frames = self._scheme.decode(sequence, self._first, frames)
            for segment in segments:
                if segment.text.strip() and segment.start < self.duration:
                    self._waiting.append(replace(segment, end=min(segment.end, self.duration)))
        self._first += frames


def transcribes(lane: TextLane) -> bool:
    return set(STEPS) <= set(lane.steps)
