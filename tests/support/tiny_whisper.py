"""The tiny Whisper, which hears two seconds at a time, and the signals that transformers has transcribed with it."""

from pathlib import Path

import numpy as np

WHISPER = Path(__file__).parents[1] / "lanes" / "speech" / "golden"
RATE = 16000
CASES = {  # seconds, a seed, and options
    "one window": (2, 1, {}),
    "no timestamps": (1.3, 2, {"timestamps": False}),
    "long": (21.337, 3, {}),
    "long, with options": (15.5, 4, {"language": "fr", "task": "translate", "prompt": "ab"}),
}


def chirps(seconds, seed, rate=RATE):
    """Gliding tones that swell and fade. They are the same sound at any rate."""
    times = np.arange(round(seconds * rate)) / rate
    signal = np.zeros_like(times)
    for pitch, glide, swell in np.random.default_rng(seed).uniform([200, 0.2, 0.1], [5000, 2, 1.5], (8, 3)):
        turns = pitch * (times + 0.2 * np.sin(glide * times) / glide)
        signal += np.sin(2 * np.pi * turns) * np.sin(np.pi * swell * times + pitch) ** 8 / 8
    return signal.astype(np.float32)


def check_logits(lane, tolerance=2e-4):
    from lanec.lanes.tasks.framing import WindowReader  # the script that makes the golden runs without lanec
    from lanec.lanes.tasks.whisper.settings import framing_of

    hops, frames = WindowReader([chirps(1.5, 0)], framing_of(lane.config)).window(0)
    with np.load(WHISPER / "expected.npz") as expected, lane.sequence() as sequence:
        sequence.call("encode", hops, frames, sequence.call("level", hops))
        logits = sequence.prefill(expected["tokens"], all_logits=True)
        np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=tolerance)
    return logits
