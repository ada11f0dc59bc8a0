"""Decodes an audio file with FFmpeg's libraries, to its real end, and tells where they would overlook damage."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from typing import IO, Any

import numpy as np

from lanec.base.errors import Error
from lanec.base.extras import imported

from .audio_parts import TAGS, Part, damaged_page, parts_of

BLOCK = 1 << 16  # samples, over all channels
MOST_PARTS = 10_000
FORMATS_HINT = "give a WAV, FLAC, MP3, Ogg, M4A or WebM file; `ffmpeg -i FILE out.flac` converts others"
DAMAGE_HINT = "get the file again; `ffmpeg -i FILE out.flac` saves what is left of it"
OPTIONS = {
    # Only formats that hold their own audio, and no protocol: a playlist or a script would have other files opened.
    "format_whitelist": "aac,ac3,aiff,amr,au,avi,avr,caf,eac3,epaf,flac,flv,iff,ircam,matroska,mov,mp3,"
    "mpeg,mpegts,nistsphere,ogg,pvf,voc,w64,wav",
    "protocol_whitelist": "none",
    "max_pixels": "1",  # opening a file decodes a picture of each video stream
}
BARE_FRAMES = ("mp3", "aac", "ac3", "eac3")  # with no container, a recording can start and stop inside a frame
JOIN_MARKS = (*TAGS, b"Xing", b"Info")  # what stands between two such recordings
LOST_SECONDS, LOST_BYTES = 0.05, 512  # more than rounding and framing account for
TRAILER_BYTES = 8192  # and a tenth of the file: more after the samples means that their size is wrong


def limit_allocations(most_bytes: int) -> None:
    """For all of this process. FFmpeg sizes its tables by a header's counts, so 1 kB of MP4 can ask for gigabytes."""
    av = imported("av", "audio", "reading an audio file")
    ctypes.CDLL(av._core.__file__).av_max_alloc(ctypes.c_size_t(most_bytes))  # PyAV has no binding for it


def decoded(file: IO[bytes], name: str, most_streams: int) -> Iterator[tuple[int, np.ndarray]]:
    """Blocks of [samples, channels], each with its rate. Both can change on the way."""
    av = imported("av", "audio", "reading an audio file")
    for number, part in enumerate(parts_of(file)):
        if number == MOST_PARTS:
            raise Error(f"{name} is over {MOST_PARTS:,} files joined end to end", "give them in groups")
        with _opened(av, part, name, most_streams) as container:
            frames = _frames(av, container, part, name)
            for (rate, *_), alike in groupby(frames, lambda x: (x.sample_rate, x.format.name, x.layout.name)):
                first = next(alike)
                channels = first.layout.nb_channels
                packer = av.AudioResampler("flt", frame_size=max(1, BLOCK // channels))
                for frame in chain([first], alike, [None]):
                    for block in packer.resample(frame):
                        yield rate, block.to_ndarray().reshape(-1, channels)


@contextmanager
def _opened(av: Any, part: Part, name: str, most_streams: int) -> Iterator[Any]:
    options, container = OPTIONS | {"max_streams": str(most_streams)}, None
    # Before version 19, a tag that is not UTF-8 is an error by default.
    tags = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(part, "r", options=options, **tags) as container:
            yield container
    except (av.FFmpegError, OSError) as fault:
        cause = "Format not recognised, or its header is damaged" if container is None else fault.strerror or fault
        raise Error(f"cannot read {name} as audio: {cause}", FORMATS_HINT) from None


def _frames(av: Any, container: Any, part: Part, name: str) -> Iterator[Any]:
    stream = container.streams.best("audio")
    if stream is None or stream.codec_context is None:
        raise Error(f"{name} has no audio that can be decoded", FORMATS_HINT)
    if container.format.name == "ogg" and (place := damaged_page(part)) is not None:
        raise Error(f"cannot read {name} as audio: the page at byte {place:,} is damaged", DAMAGE_HINT)
    stream.codec_context.options = {"err_detect": "crccheck+explode"} if stream.name == "flac" else {}
    stream.codec_context.thread_count = 1
    ragged = container.format.name in BARE_FRAMES or stream.name.startswith("pcm")
    coverage, begun, failed = Coverage(container, name), False, None
    for packet in container.demux():
        coverage.add(packet)
        if packet.stream.index != stream.index:
            continue
        try:
            frames = packet.decode()
        except av.FFmpegError:
            if not ragged:
                raise coverage.damaged() from None
            if not any(map(bytes(packet).__contains__, JOIN_MARKS)):
                failed = failed or coverage.damaged()
            continue
        for frame in frames:
            if failed and begun:
                raise failed
            begun, failed, frame.pts = True, None, None
            yield frame
    if not begun and (failed or stream.frames):
        raise coverage.damaged()
    coverage.finish(part.size, math.inf if container.duration is None else container.duration / av.time_base)


class Coverage:
    """Watches for what a demuxer skips, or never reaches, without a word."""

    def __init__(self, container: Any, name: str) -> None:
        self._name, self._format = name, container.format.name.partition(",")[0]
        self._seconds, self._end = 0.0, 0  # how far the packets so far extend, in time and in bytes

    def add(self, packet: Any) -> None:
        if packet.pts is None or not packet.size:
            return
        unit, place = float(packet.time_base), packet.pos or 0  # the packets of one block all have its place
        if self._end and self._format == "flac" and packet.pts * unit - self._seconds > unit:
            raise self.damaged()  # its frames are numbered
        if self._end and self._format == "matroska":
            self._check_gap(place, packet.pts * unit)
        self._end = max(self._end, place) + packet.size
        self._seconds = max(self._seconds, (packet.pts + (packet.duration or 0)) * unit)

    def finish(self, size: int, seconds: float) -> None:
        if self._format == "matroska":
            self._check_gap(size, seconds)
        elif self._format in ("caf", "w64") and size - self._end > TRAILER_BYTES + size // 10:
            raise self.damaged()

    def _check_gap(self, place: int, seconds: float) -> None:
        """A pause moves the time on, and a tag the place. Damage moves both."""
        if place - self._end > LOST_BYTES and seconds - self._seconds > LOST_SECONDS:
            raise self.damaged()

    def damaged(self) -> Error:
        return Error(f"cannot read {self._name} as audio: it is damaged near {self._seconds:,.1f} s", DAMAGE_HINT)
