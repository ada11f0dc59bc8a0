"""Audio of any rate and channel count, as a stream of mono blocks at one rate."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

import numpy as np

from lanec.ir.errors import Error

from ..extras import imported
from ..options import whole

Audio = str | os.PathLike[str] | bytes | IO[bytes] | np.ndarray
BLOCK = 1 << 16  # samples, over all channels
LOWEST_RATE, HIGHEST_RATE = 1000, 1_000_000  # Hz; a header that claims 1 Hz would turn a small file into days
MOST_CHANNELS = 1024
FORMATS_HINT = "give a WAV, FLAC, MP3 or Ogg file; `ffmpeg -i FILE out.flac` converts others"


class Recording:
    """It can be read several times, but not twice at once. Only an array has a `rate`; none means the wanted one."""

    def __init__(self, source: IO[bytes] | np.ndarray, name: str, rate: int | None = None) -> None:
        self._source, self._name, self._rate = source, name, rate
        if not isinstance(source, np.ndarray):
            with self._opened(source) as file:
                if not LOWEST_RATE <= file.samplerate <= HIGHEST_RATE:
                    hint = f"the limits are {LOWEST_RATE:,} and {HIGHEST_RATE:,}"
                    raise Error(f"{name} has {file.samplerate:,} samples a second", hint)

    def blocks(self, rate: int) -> Iterator[np.ndarray]:
        if isinstance(self._source, np.ndarray):
            blocks = (self._source[at : at + BLOCK] for at in range(0, len(self._source), BLOCK))
            yield from _resampled(map(self._mono, blocks), self._rate or rate, rate)
        else:
            with self._opened(self._source) as file:
                yield from _resampled(map(self._mono, _blocks(file)), file.samplerate, rate)

    @contextmanager
    def _opened(self, source: IO[bytes]) -> Iterator[Any]:
        soundfile = imported("soundfile", "audio", "reading an audio file")
        source.seek(0)
        try:
            with soundfile.SoundFile(_Nameless(source)) as file:
                yield file
        except soundfile.LibsndfileError as fault:
            raise Error(f"cannot read {self._name} as audio: {fault.error_string.rstrip('.')}", FORMATS_HINT) from None

    def _mono(self, block: np.ndarray) -> np.ndarray:
        if not (np.abs(block) <= np.float32(2**31)).all():
            raise Error(f"{self._name} has samples that are NaN, infinite or huge", "samples lie between -1 and 1")
        full_scale = 1 if block.dtype.kind == "f" else -np.iinfo(block.dtype).min
        channels = block.reshape(len(block), -1).astype(np.float32, copy=False)
        return sum(channels.T[1:], channels[:, 0]) / np.float32(full_scale * channels.shape[1])


class _Nameless:
    """soundfile would take a name that ends in `.raw` at its word."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):  # a damaged header can point before the start
            return self._file.tell()


def _blocks(file: Any) -> Iterator[np.ndarray]:
    file.seekable = lambda: False  # else soundfile seeks after each read, and an MP3 decoder loses its state
    while len(block := file.read(max(1, BLOCK // file.channels), "float32")):
        yield block


def _resampled(blocks: Iterable[np.ndarray], given: int, wanted: int) -> Iterator[np.ndarray]:
    if given == wanted:
        yield from blocks
        return
    stream = imported("soxr", "audio", "resampling audio").ResampleStream(given, wanted, 1)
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
