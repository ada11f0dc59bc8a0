"""Holds examples/wav2vec2.step against transformers, and races the two from samples to logits, on an idle machine."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

import lanec
from lanec.lanes.tasks.audio import open_recording

from .against_torch import race, torch_options
from .spoken import RATE, SENTENCES, spoken

PROGRAM = Path(__file__).parents[1] / "examples/wav2vec2.step"
TOLERANCE = 1e-3  # of the largest logit


def samples_of(path: Path) -> np.ndarray:
    with open_recording(path) as recording:
        return np.concatenate(list(recording.blocks(RATE)))


def main() -> None:
    parser = torch_options(__doc__)
    parser.add_argument("audio", nargs="*", type=Path, help="default: speech from espeak-ng, cut to each of --seconds")
    parser.add_argument("--seconds", nargs="+", type=float, default=[1, 5, 30], help="default: %(default)s")
    parser.add_argument("--weights", default="facebook/wav2vec2-base-960h", help="default: %(default)s")
    arguments = parser.parse_args()
    lane = lanec.compile(PROGRAM, weights=arguments.weights, target="cpu", threads=arguments.threads)
    model = Wav2Vec2ForCTC.from_pretrained(arguments.weights)
    processor: Any = Wav2Vec2Processor.from_pretrained(arguments.weights)

    def ours(samples: np.ndarray) -> np.ndarray:
        with lane.sequence() as sequence:
            return sequence.call("encode", samples)

    def theirs(samples: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return model(**processor(samples, sampling_rate=RATE, return_tensors="pt")).logits[0].numpy()

    recordings = list(map(samples_of, arguments.audio))
    if not recordings:
        speech = spoken(" ".join(SENTENCES))
        recordings = [np.resize(speech, round(seconds * RATE)) for seconds in arguments.seconds]
    print("audio, lanec, transformers, speed ratio (range), largest difference of a logit, transcript")
    for samples in recordings:
        logits, expected = ours(samples), theirs(samples)
        text, expected_text = (processor.decode(x.argmax(-1)) for x in (logits, expected))
        difference = np.abs(logits - expected).max()
        if text != expected_text or not difference <= TOLERANCE * np.abs(expected).max():
            sys.exit(f"error: logits differ by {difference:.1e}\nlanec: {text}\ntransformers: {expected_text}")
        cells = race(partial(ours, samples), partial(theirs, samples), arguments)
        print(f"{len(samples) / RATE:.1f} s", *cells, f"{difference:.1e}", text[:120], sep="  ", flush=True)


if __name__ == "__main__":
    main()
