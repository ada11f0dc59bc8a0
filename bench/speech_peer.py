"""CTranslate2's side of `bench.speech`, in the converter's environment. Each line of input asks for one trial.

speech_peer.py CHECKPOINT CONVERTED COMPUTE_TYPE THREADS TOKENS SAMPLES.npy
"""

import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np

PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def main(checkpoint: str, converted: str, compute_type: str, threads: str, tokens: str, audio: str) -> None:
    ctranslate2, torch, transformers = map(importlib.import_module, ("ctranslate2", "torch", "transformers"))
    if not Path(converted, "model.bin").exists():
        ctranslate2.converters.TransformersConverter(checkpoint).convert(converted, force=True)
    torch.set_num_threads(int(threads))
    front_end = transformers.WhisperFeatureExtractor.from_pretrained(checkpoint)
    model = ctranslate2.models.Whisper(converted, compute_type=compute_type, intra_threads=int(threads))
    samples = np.load(audio)
    for _ in sys.stdin:
        began = time.perf_counter()
        features = front_end(samples, sampling_rate=front_end.sampling_rate, return_tensors="np").input_features
        encoded = model.encode(ctranslate2.StorageView.from_array(np.ascontiguousarray(features)))
        middle = time.perf_counter()
        (result,) = model.generate(encoded, [PROMPT], beam_size=1, max_length=2 * int(tokens))  # it writes half as many
        times = {"seconds": time.perf_counter() - began, "encode": middle - began}
        print(json.dumps({**times, "tokens": result.sequences_ids[0], "version": ctranslate2.__version__}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
