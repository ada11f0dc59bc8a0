"""Audio of any rate and channel count, as a stream of mono blocks at one rate."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from operator import itemgetter
from typing import IO, Any

import numpy as np

from lanec.base.checks import whole
from lanec.base.errors import Error
from lanec.base.extras import imported

from .audio_file import BLOCK, FORMATS_HINT, decoded

Audio = str | os.PathLike[str] | bytes | IO[bytes] | np.ndarray
LOWEST_RATE, HIGHEST_RATE = 1000, 1_000_000  # Hz; a header that claims 1 Hz would turn a small file into days
MOST_CHANNELS = 1024


class Recording:
    """Audio that can be read again, but not twice at once. Only an array has a `rate`, by default the reader's."""

    most_streams = 1000  # in a file, with its pictures and subtitles

    def __init__(self, source: IO[bytes] | np.ndarray, name: str, rate: int | None = None) -> None:
        self._source, self._name, self._rate = source, name, rate
        if not isinstance(source, np.ndarray):
            next(self._decoded(source), None)  # what is not audio is refused at once

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        if isinstance(self._source, np.ndarray):
            blocks = (self._source[at : at + BLOCK] for at in range(0, len(self._source), BLOCK))
            yield from _resampled(map(self._mono, blocks), self._rate or rate, rate)
        else:
            for given, alike in groupby(self._decoded(self._source), itemgetter(0)):
                yield from _resampled((self._mono(block) for _, block in alike), given, rate)

    def _decoded(self, source: IO[bytes]) -> Iterator[tuple[int, np.ndarray]]:
        for rate, block in decoded(source, self._name, self.most_streams):
            if not LOWEST_RATE <= rate <= HIGHEST_RATE:
                hint = f"the limits are {LOWEST_RATE:,} and {HIGHEST_RATE:,}"
                raise Error(f"{self._name} has {rate:,} samples a second", hint)
            yield rate, block

    def _mono(self, block: np.ndarray) -> np.ndarray:
        if not (np.abs(block) <= np.float32(2**31)).all():
            raise Error(f"{self._name} has samples that are NaN, infinite or huge", "samples lie between -1 and 1")
        full_scale = 1 if block.dtype.kind == "f" else -np.iinfo(block.dtype).min
        channels = block.reshape(len(block), -1).astype(np.float32, copy=False)
        return sum(channels.T[1:], channels[:, 0]) / np.float32(full_scale * channels.shape[1])


def _resampled(blocks: Iterable[np.ndarray], given: int, target: int) -> Iterator[np.ndarray]:
    if given == target:
        yield from blocks
        return
    stream = imported("soxr", "audio", "resampling audio").ResampleStream(given, target, 1)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


@contextmanager
def open_recording(audio: Audio | Recording, rate: int | None = None) -> Iterator[Recording]:
    if not isinstance(audio, str | os.PathLike | bytes | Recording) and not hasattr(audio, "read"):
        given = None if rate is None else whole("rate", rate, LOWEST_RATE, HIGHEST_RATE)
        yield Recording(_samples(audio), "the array", given)
        return
    if rate is not None:
        raise Error("`rate` is for an array of samples", "leave it out: a file states its own")
    if isinstance(audio, Recording):
        yield audio
        return
    name = f"`{audio}`" if isinstance(audio, str | os.PathLike) else "the file"
    with ExitStack() as files:
        try:
            file = _seekable(audio, files)
        except (OSError, ValueError) as fault:
            raise Error(f"cannot read {name}: {getattr(fault, 'strerror', fault)}", "name an audio file") from None
        if not file.seek(0, os.SEEK_END):
            raise Error(f"{name} is empty", FORMATS_HINT)
        yield Recording(file, name)


def _seekable(audio: Any, files: ExitStack) -> IO[bytes]:
    """What comes through a pipe is kept in a temporary file."""
    if isinstance(audio, bytes):
        return io.BytesIO(audio)
    if isinstance(audio, io.TextIOBase):
        raise Error("the file is open as text", 'open it with the mode "rb"')
    file = audio if hasattr(audio, "read") else files.enter_context(open(os.path.expanduser(audio), "rb"))  # noqa: SIM115
    if file.seekable():
        return file
    copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    return copy


def _samples(audio: object) -> np.ndarray:
    hint = "give a path, a file, or floats or 16- or 32-bit integers, as [samples] or [samples, channels]"
    try:
        samples = np.asarray(audio)
    except ValueError:
        raise Error("`audio` has rows of different lengths", hint) from None
    if samples.dtype.kind != "f" and samples.dtype not in (np.int16, np.int32):
        raise Error(f"`audio` cannot hold {samples.dtype} values", hint)
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and not 1 <= samples.shape[1] <= MOST_CHANNELS):
        raise Error(f"`audio` cannot have the shape {list(samples.shape)}", hint)
    return samples
