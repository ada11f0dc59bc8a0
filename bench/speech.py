"""Races Whisper against CTranslate2, from samples to tokens, in f32 and in 8 bits. Run it on an idle machine."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import lanec
from lanec.lanes.tasks.framing import WindowReader
from lanec.lanes.tasks.whisper.settings import framing_of

from .common import Record, chosen, options, ratios, save_result, say
from .peer import HOME, python_with
from .spoken import MODELS, RATE, SENTENCES, spoken
from .tables import Results, distinct, method, spread, table

PRECISIONS = {"f32": (None, "float32"), "q8_0": ("q8_0", "int8")}  # lanec's name, and CTranslate2's
ROWS = [f"{model}-{precision}" for model in MODELS for precision in PRECISIONS]
PROMPT_TOKENS, TOKENS = 4, 64  # the speech has more, so both sides stop at this number
REST = 0.3  # seconds, until the other side's threads have stopped spinning


def our_trial(lane: lanec.Lane, samples: np.ndarray) -> Record:
    time.sleep(REST)
    began = time.perf_counter()
    segments = list(lane.transcribe(samples, language="en", timestamps=False, temperature=0))
    middle = time.perf_counter()
    with lane.sequence() as sequence:
        sequence.call("encode", *WindowReader([samples], framing_of(lane.config)).window(0), 0.0)
    tokens = [token for segment in segments for token in segment.tokens]
    return {"seconds": middle - began, "encode": time.perf_counter() - middle, "tokens": tokens}


def their_trial(peer: subprocess.Popen[str]) -> Record:
    assert peer.stdin and peer.stdout
    time.sleep(REST)
    print(file=peer.stdin, flush=True)
    return json.loads(peer.stdout.readline() or sys.exit("error: CTranslate2 failed"))


def race(row: str, samples: np.ndarray, trials: int, threads: int) -> Record:
    model, precision = row.split("-")
    quant, compute_type = PRECISIONS[precision]
    context, python = PROMPT_TOKENS + TOKENS, python_with("ctranslate2")
    lane = lanec.compile(weights=MODELS[model], target="cpu", threads=threads, quant=quant, context=context)
    converted = HOME / f"ctranslate2-whisper-{model}"
    with tempfile.NamedTemporaryFile(suffix=".npy") as audio:
        np.save(audio.name, samples)
        script = [python, "-P", Path(__file__).with_name("speech_peer.py"), lane.model.checkpoint.folder, converted]
        command = list(map(str, [*script, compute_type, threads, TOKENS, audio.name]))
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            pairs = [(their_trial(peer), our_trial(lane, samples)) for _ in range(1 + trials)]
    theirs, ours = zip(*pairs[1:], strict=True)  # the first turn warms both up
    if (counts := {len(trial["tokens"]) for trial in (*ours, *theirs)}) != {TOKENS}:
        sys.exit(f"error: the two sides wrote {distinct(counts)} tokens, not {TOKENS}")
    record: Record = {"trials": trials, "peer_version": theirs[0]["version"], "audio_seconds": len(samples) / RATE}
    record["same_tokens"] = sum(a == b for a, b in zip(ours[0]["tokens"], theirs[0]["tokens"], strict=True))
    for name, side in (("lanec", ours), ("peer", theirs)):
        record[name] = {part: median(trial[part] for trial in side) for part in ("seconds", "encode")}
    return record | ratios([trial["seconds"] for trial in theirs], [trial["seconds"] for trial in ours])


def cells(row: str, record: Record) -> list[str]:
    times = ["{seconds:.2f} s ({encode:.2f})".format(**record[side]) for side in ("lanec", "peer")]
    return [*row.split("-"), *times, spread(record), f"{record['same_tokens']} of {TOKENS}"]


def speech_table(results: Results) -> str:
    records = results.get("speech", {})
    header = ["Whisper", "Weights", "lanec (encoder)", "CTranslate2 (encoder)", "Speed ratio (range)", "Same tokens"]
    version = distinct(record["peer_version"] for record in records.values())
    note = f"One window, from samples to {TOKENS} tokens, against CTranslate2 {version}. {method([*records.values()])}"
    return table(header, [cells(row, record) for row, record in records.items()], note)


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--no-save", action="store_true", help="only print the results")
    arguments = parser.parse_args()
    rows, samples = chosen(parser, arguments.rows, ROWS), spoken(" ".join(SENTENCES[:5]))[: 30 * RATE]
    for row in rows:
        say(f"{row}: lanec, CTranslate2, ratio, same tokens")
        record = race(row, samples, arguments.trials, arguments.threads)
        print(*cells(row, record), sep="  ", flush=True)
        if not arguments.no_save:
            save_result("speech", row, record, arguments.threads)


if __name__ == "__main__":
    main()
