"""Holds real Whisper checkpoints against transformers, in f32, on synthetic speech: languages, tokens and times."""

import importlib
from typing import Any

import numpy as np

import lanec

from .agreement import find_torch
from .common import Record, chosen, options, save_result
from .spoken import MODELS, RATE, SENTENCES, spoken
from .tables import Results, distinct, table
from .witnesses import witness

GERMAN = "Guten Morgen. Heute ist das Wetter sehr schön, und wir gehen mit den Kindern in den Park."
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "short, without timestamps": (" ".join(SENTENCES[:2]), "en-us", {"timestamps": False}),
    "German": (GERMAN, "de", {}),
    "German, translated, with a prompt": (GERMAN, "de", {"task": "translate", "prompt": "A walk."}),
    "over 30 s": (" ".join(SENTENCES), "en-us", {}),
}
Timed = tuple[float, float, list[int]]


def reference(model: Any, processor: Any, samples: np.ndarray, asked: dict[str, Any]) -> tuple[str, list[Timed]]:
    duration, prompt = len(samples) / RATE, asked.get("prompt")
    whole = {"truncation": False, "padding": "longest"} if duration > 30 else {}
    features = processor(samples, sampling_rate=RATE, return_tensors="pt", **whole).input_features
    language = processor.tokenizer.decode(model.detect_language(features))
    segments = model.generate(
        features,
        language=language,
        task=asked.get("task", "transcribe"),
        prompt_ids=processor.get_prompt_ids(prompt, return_tensors="pt") if prompt else None,
        return_timestamps=asked.get("timestamps", True),
        return_segments=True,
    )["segments"][0]
    end = model.generation_config.eos_token_id
    timed = [
        (round(float(x["start"]), 2), round(min(float(x["end"]), duration), 2), x["tokens"][x["tokens"] < end].tolist())
        for x in segments
    ]
    return language.strip("<|>"), [x for x in timed if x[2] and x[0] < duration]


def agreement(weights: str, threads: int) -> Record:
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()
    lane = lanec.compile(weights=weights, target="cpu", threads=threads)
    folder = lane.model.checkpoint.folder
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    record = {"cases": len(CASES), "same": 0, "tokens": 0, "transformers": transformers.__version__}
    for name, (text, voice, asked) in CASES.items():
        samples = spoken(text, voice)
        heard = lane.transcribe(samples, **asked, temperature=0).result()
        ours = (heard.language, [(round(x.start, 2), round(x.end, 2), x.tokens) for x in heard.segments])
        theirs = reference(model, processor, samples, asked)
        tokens = sum(len(x.tokens) for x in heard.segments)
        verdict = "the same" if ours == theirs else f"DIFFERENT\n    {ours}\n    {theirs}"
        print(f"  {name} ({heard.duration:.0f} s, {heard.language}, {tokens} tokens): {verdict}", flush=True)
        record["same"] += ours == theirs
        record["tokens"] += tokens
    return record | witness(lane, weights, record["same"] == len(CASES))


def speech_agreement_table(results: Results) -> str:
    records = results.get("speech_agreement", {})
    rows = [[MODELS[name], f"{r['same']} of {r['cases']}", str(r["tokens"])] for name, r in records.items()]
    note = f"Against transformers {distinct(r['transformers'] for r in records.values())}, in f32, without retries."
    return table(["Checkpoint", "Recordings with the same language, tokens and times", "Tokens"], rows, note)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(MODELS)}")
    arguments = parser.parse_args()
    names = chosen(parser, arguments.names, list(MODELS))
    find_torch()
    importlib.import_module("torch").set_num_threads(arguments.threads)
    for name in names:
        print(MODELS[name], flush=True)
        save_result("speech_agreement", name, agreement(MODELS[name], arguments.threads), arguments.threads)


if __name__ == "__main__":
    main()
