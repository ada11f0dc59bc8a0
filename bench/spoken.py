"""Speech for the benchmarks, from espeak-ng."""

import tempfile
from pathlib import Path

import numpy as np

from lanec.lanes.tasks.audio import open_recording

from .common import run

MODELS = {"tiny": "openai/whisper-tiny", "base": "openai/whisper-base"}
RATE = 16000
SENTENCES = (
    "The train left the station at nine in the morning, and the sky was still grey.",
    "We had three hours to talk about the work that was waiting for us in the city.",
    "My brother wanted to build a small house near the river, with a garden and a red door.",
    "I told him that the water would rise in the spring, but he did not believe me.",
    "After lunch we walked to the old market and bought some bread, cheese and apples.",
    "The woman who sold them said that it had not rained for almost two months.",
    "In the evening we found a quiet room above a book shop, and opened all the windows.",
    "Nobody called, so we played cards until midnight and then went to sleep.",
    "The next day began with a long meeting about money, which decided nothing at all.",
    "On the way home my brother changed his mind, and chose a place on top of the hill.",
)


def spoken(text: str, voice: str = "en-us") -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        run("espeak-ng", "-v", voice, "-s", 160, "-w", Path(folder, "speech.wav"), text)
        with open_recording(Path(folder, "speech.wav")) as recording:
            return np.concatenate(list(recording.blocks(RATE)))
