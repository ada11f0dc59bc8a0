"""A released Whisper's sizes, where the tiny one has others."""

import io
import json

import numpy as np
import pytest
import soundfile
from tiny_whisper import RATE, WHISPER

import lanec
from lanec.lanes.tasks.audio import open_recording
from lanec.lanes.tasks.framing import WindowReader
from lanec.lanes.tasks.whisper.settings import framing_of

PREPROCESSOR = {"sampling_rate": RATE, "hop_length": 160, "n_fft": 400, "chunk_length": 30}


def tone(seconds):
    return np.sin(2 * np.pi * 100.3 * seconds) / 2


def test_stereo_at_44_khz_is_cut_into_windows_of_30_seconds():
    sound, framing = tone(np.arange(32 * 44100) / 44100), framing_of({"preprocessor": PREPROCESSOR})
    soundfile.write(file := io.BytesIO(), sound[:, None] * [0.5, 1.5], 44100, format="WAV")
    with open_recording(file.getvalue()) as recording:
        tape = WindowReader(recording.blocks(RATE), framing)
        for first, frames in [(0, 3000), (3000, 200)]:
            window = tape.window(first)
            heard = np.arange(1600, frames * 160 - 1600)  # a frame is centred, so the hops begin 200 samples early
            expected = tone((first * 160 + heard - 200) / RATE)
            assert window.frames == frames
            np.testing.assert_allclose(window.hops.ravel()[heard], expected, rtol=0, atol=1e-3)


def test_the_mel_bands_are_the_configs():
    """The tiny model has 128, and is held against transformers."""
    config = json.loads((WHISPER / "config.json").read_text()) | {"num_mel_bins": 80, "preprocessor": PREPROCESSOR}
    sizes = {size for x in lanec.lift("whisper", config)["level"].tensors.values() for size in x.shape}
    assert 80 in sizes and 128 not in sizes


def test_a_window_that_no_memory_would_hold_is_refused():
    with pytest.raises(lanec.Error, match="more than the limit"):
        framing_of({"preprocessor": PREPROCESSOR | {"chunk_length": 1 << 20}})
