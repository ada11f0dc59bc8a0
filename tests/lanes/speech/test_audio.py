"""Reading audio, and cutting it into windows."""

import io
import os
import threading

import numpy as np
import pytest
import soundfile
from tiny_whisper import RATE, chirps

import lanec
from lanec.lanes.tasks.audio import open_recording
from lanec.lanes.tasks.framing import Framing, Tape


def read(audio, rate=None):
    with open_recording(audio, rate) as recording:
        return np.concatenate([np.zeros(0), *recording.blocks(RATE)])


def encoded(samples, rate, format, subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("format", "rate", "channels", "error"),
    [("WAV", 16000, 1, 1e-4), ("WAV", 44100, 2, 1e-4), ("FLAC", 96000, 6, 1e-4), ("MP3", 48000, 2, 0.02)],
)
def test_a_file_is_mixed_and_resampled(format, rate, channels, error):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    samples = read(encoded(chirps(3, 0, rate)[:, None] * gains, rate, format))
    assert len(samples) == 3 * RATE
    np.testing.assert_allclose(samples[1200:-1200], chirps(3, 0)[1200:-1200], rtol=0, atol=error)


def test_an_mp3_has_no_seams_between_blocks():
    data = encoded(chirps(12, 0), RATE, "MP3")
    np.testing.assert_allclose(read(data), soundfile.read(io.BytesIO(data), dtype="float32")[0], rtol=0, atol=1e-6)


def test_arrays_paths_and_pipes(tmp_path):
    levels = np.int16(20000 * chirps(0.5, 0, 22050))
    data = encoded(levels, 22050, "WAV")
    (tmp_path / "é.raw").write_bytes(data)
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[data], daemon=True).start()
    for samples in (read(tmp_path / "pipe"), read(str(tmp_path / "é.raw")), read(np.stack([levels] * 2, 1), 22050)):
        np.testing.assert_array_equal(samples, read(levels / 32768, 22050))
    assert not len(read(encoded(np.zeros(0), 44100, "WAV")))


@pytest.mark.parametrize(
    ("audio", "words"),
    [
        ("absent.wav", "cannot read `absent.wav`: No such file"),
        (".", "Is a directory"),
        (b"", "is empty"),
        (b"some text" * 99, "as audio: Format not recognised"),
        (encoded(chirps(1, 0), RATE, "FLAC")[:5000], "as audio"),
        (encoded(np.zeros(9), 1, "WAV"), "has 1 samples a second"),
        (encoded(np.full(9, np.nan), RATE, "WAV", "FLOAT"), "NaN"),
        (np.zeros((2, 5000)), r"shape \[2, 5000\]"),
        ([1, 2], "int64"),
        (None, "object"),
        (io.StringIO(), "open as text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_audio_is_refused(audio, words):
    with pytest.raises(lanec.Error, match=words):
        read(audio)


@pytest.mark.parametrize("length", [0, 7, 40, 41, 43, 44, 50, 203])
def test_windows_are_those_of_the_mirrored_signal(length):
    random, signal = np.random.default_rng(length), np.arange(1, length + 1, dtype=np.float32)
    tape = Tape(np.split(signal, np.sort(random.integers(length + 1, size=20))), Framing(40, 4, 10, 10))
    whole = np.pad(np.pad(signal, (0, max(0, 40 - length))), 5, "reflect")
    first, total = 0, max(length, 40) // 4
    while first < total:
        hops, frames = tape.window(first)
        assert frames == min(10, total - first)
        np.testing.assert_array_equal(hops.ravel(), np.pad(whole, (0, 48))[4 * first :][:48])
        first += random.integers(1, frames + 1)
    assert tape.window(first).frames == 0 and tape.samples == length
