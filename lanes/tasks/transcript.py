"""Segments of speech, and the formats that they are written in."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from html import escape
from typing import Any


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    end: float
    text: str  # with the space that joins it to the one before
    tokens: list[int]  # of the text
    avg_logprob: float  # these three are its window's
    no_speech_prob: float
    temperature: float = 0.0


@dataclass(frozen=True)
class Transcript:
    language: str | None  # none if it was neither given nor heard
    duration: float  # seconds
    segments: list[Segment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def as_dict(self) -> dict[str, Any]:
        segments = [{"id": number, **asdict(segment)} for number, segment in enumerate(self.segments)]
        return {"text": self.text, "language": self.language, "duration": self.duration, "segments": segments}

    def srt(self) -> str:
        return "".join(as_srt(self.segments))

    def vtt(self) -> str:
        return "".join(as_vtt(self.segments))


def as_text(segments: Iterable[Segment]) -> Iterator[str]:
    return (_one_line(segment) + "\n" for segment in segments)


def as_srt(segments: Iterable[Segment]) -> Iterator[str]:
    for number, segment in enumerate(segments, 1):
        yield f"{number}\n{_times(segment, ',')}\n{re.sub('--+>', '->', _one_line(segment))}\n\n"


def as_vtt(segments: Iterable[Segment]) -> Iterator[str]:
    yield "WEBVTT\n\n"
    for segment in segments:
        yield f"{_times(segment, '.')}\n{escape(_one_line(segment), quote=False)}\n\n"


WRITERS: dict[str, Callable[[Iterable[Segment]], Iterator[str]]] = {"text": as_text, "srt": as_srt, "vtt": as_vtt}


def _one_line(segment: Segment) -> str:
    """A blank line would end a subtitle."""
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
