"""Reading audio, and cutting it into windows."""

import io
import os
import subprocess
import sys
import threading

import av
import numpy as np
import pytest
import soundfile
from tiny_whisper import RATE, chirps

import lanec
from lanec.lanes.tasks.audio import open_recording
from lanec.lanes.tasks.framing import Framing, WindowReader

pytestmark = pytest.mark.slow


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
    with av.open(io.BytesIO(data)) as container:
        np.testing.assert_array_equal(read(data), np.hstack([x.to_ndarray()[0] for x in container.decode(audio=0)]))


def written(format, codec, rate=48000, options=None):
    """Three seconds, by FFmpeg."""
    with av.open(file := io.BytesIO(), "w", format, options=options) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(chirps(3, 0, rate)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


FILES = {
    "wav": lambda rate: encoded(chirps(3, 0, rate), rate, "WAV"),
    "aiff": lambda rate: encoded(chirps(3, 0, rate), rate, "AIFF"),
    "flac": lambda rate: encoded(chirps(3, 0, rate), rate, "FLAC"),
    "vorbis": lambda rate: encoded(chirps(3, 0, rate), rate, "OGG"),
    "opus": lambda rate: written("ogg", "libopus", rate),
    "mp3": lambda rate: written("mp3", "libmp3lame", rate),
    "m4a": lambda rate: written("ipod", "aac", rate),
    "webm": lambda rate: written("webm", "libopus", rate),
}


@pytest.mark.parametrize("format", FILES)
def test_files_joined_end_to_end_are_read_whole(format):
    first, second = FILES[format](48000), FILES[format](16000)
    assert np.corrcoef(read(first)[:RATE], chirps(1, 0))[0, 1] > 0.95
    samples, last = read(first + second + second), read(second)
    assert len(samples) / RATE == pytest.approx(9, abs=0.25)
    if format != "mp3":  # whose padding is trimmed only from the first file
        np.testing.assert_allclose(samples[-RATE:], last[-RATE:], rtol=0, atol=1e-6)


@pytest.mark.parametrize("size", [0, 1000, 0x7FFFF000, 0xFFFFFFFF])
@pytest.mark.parametrize(
    ("format", "mark", "skip", "order"),
    [("WAV", b"data", 4, "little"), ("AIFF", b"SSND", 4, "big"), ("RF64", b"ds64", 16, "little")],
)
def test_a_wrong_size_does_not_move_the_end(format, mark, skip, order, size):
    data = encoded(chirps(1, 0), RATE, format)
    at = data.index(mark) + skip
    np.testing.assert_array_equal(read(data[:at] + size.to_bytes(4, order) + data[at + 4 :]), read(data))


@pytest.mark.parametrize("trailer", [b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0", b"TAG" + bytes(125)])
def test_what_follows_the_samples_is_not_heard(trailer):
    """The title is in Latin-1."""
    data = encoded(chirps(1, 0), RATE, "WAV")
    np.testing.assert_array_equal(read(data + trailer), read(data))


def test_files_that_state_no_length():
    flac = FILES["flac"](RATE)
    np.testing.assert_array_equal(read(flac[:22] + bytes(4) + flac[26:]), read(flac))
    varying = encoded(np.pad(chirps(1, 0), (0, 5 * RATE)), RATE, "MP3")
    assert len(read(varying.replace(b"Xing", b"none", 1))) >= 6 * RATE
    assert len(read(written("webm", "libopus", options={"live": "1"}))) >= 3 * RATE
    assert len(read(written("mp4", "aac", options={"movflags": "frag_keyframe+empty_moov"}))) >= 3 * RATE


@pytest.mark.parametrize("format", ["flac", "vorbis", "opus", "mp3", "m4a", "webm"])
def test_a_hole_is_reported(format):
    data = FILES[format](48000)
    at = len(data) // 2
    with pytest.raises(lanec.Error, match=r"damaged near|byte [\d,]+ is damaged"):
        read(data[:at] + bytes(1500) + data[at + 1500 :])


@pytest.mark.parametrize(
    "script",
    [
        "ffconcat version 1.0\nfile other.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:3,\nother.mp3\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_file_cannot_have_another_opened(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(FILES["mp3"](RATE))
    (tmp_path / "list.m3u8").write_text(script)
    with pytest.raises(lanec.Error, match="Format not recognised"):
        read("list.m3u8")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_header_that_claims_endless_samples_takes_little_memory():
    data, count = bytearray(FILES["m4a"](RATE)), (20_000_000).to_bytes(4, "big")
    for box, skip, value in [(b"stsz", 8, b"\0\0\0\1" + count), (b"stts", 12, count), (b"stsc", 16, count)]:
        at = data.rindex(box) + skip
        data[at : at + len(value)] = value
    script = """if True:
        import io, sys, lanec
        from lanec.lanes.tasks.audio_file import decoded, limit_allocations
        limit_allocations(32 << 20)
        try:
            next(decoded(io.BytesIO(sys.stdin.buffer.read()), "it", 8))
        except lanec.Error:
            print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert int(subprocess.check_output([sys.executable, "-c", script], input=data)) < 200 << 10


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
    reader = WindowReader(np.split(signal, np.sort(random.integers(length + 1, size=20))), Framing(40, 4, 10, 10))
    whole = np.pad(np.pad(signal, (0, max(0, 40 - length))), 5, "reflect")
    first, total = 0, max(length, 40) // 4
    while first < total:
        hops, frames = reader.window(first)
        assert frames == min(10, total - first)
        np.testing.assert_array_equal(hops.ravel(), np.pad(whole, (0, 48))[4 * first :][:48])
        first += random.integers(1, frames + 1)
    assert reader.window(first).frames == 0 and reader.samples == length
