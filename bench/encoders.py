"""Races embeddings against ONNX Runtime, and T5 against CTranslate2. Run it on an idle machine."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

import lanec

from .common import Record, chosen, options, positive, ratios, run, save_result, say
from .encoder_texts import EMBEDDER, TRANSLATOR, paragraphs, translations
from .peer import HOME, python_with
from .tables import Results, distinct, method, spread, table

TOKENS = 24  # of each translation: neither side stops at the end token, so both do the same work
TRIALS = 3  # of each of the peer's settings; with one, noise would choose
PRECISIONS = {"f32": (None, "float32"), "q8_0": ("q8_0", "int8")}  # lanec's name, and CTranslate2's
MODES = {"single": (4, 1, 1), "batch": (16, 16, 1), "beams": (3, 1, 4)}  # texts, of which at once, and beams
ROWS = ["embed-f32", *(f"{mode}-{precision}" for precision in PRECISIONS for mode in MODES)]
TITLES = {
    "embed": "MiniLM, mixed lengths",
    "single": "T5, one by one",
    "batch": "T5, 16 at once",
    "beams": "T5, 4 beams",
}
PEERS = {"onnxruntime": "ONNX Runtime", "ctranslate2": "CTranslate2"}
# CTranslate2 chooses its library for matmuls by the CPU's maker, and its choice is not always the fastest.
LIBRARIES = {"oneDNN": ["CT2_USE_MKL=0"], "MKL, packed": ["CT2_USE_MKL=1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM=1"]}


class Race(NamedTuple):
    lane: lanec.Lane
    ours: Callable[[], Any]
    job: Record
    settings: dict[str, Record]  # the peer's, of which it gets its best


def peer_trial(job: Record) -> Record:
    script = [python_with("onnxruntime", "onnx", "ctranslate2"), "-P", Path(__file__).with_name("encoder_peers.py")]
    return json.loads(run("env", *job.get("environment", ()), *script, json.dumps(job)).stdout.splitlines()[-1])


def converted(peer: str, source: object, name: str) -> str:
    if not (HOME / name).exists():
        say(f"Making {HOME / name}")
        peer_trial({"peer": peer, "convert": str(source), "model": str(HOME / name)})
    return str(HOME / name)


def embedding_race(threads: int, most: int) -> Race:
    lane, texts = lanec.compile(weights=EMBEDDER, target="cpu", threads=threads), paragraphs(min(most, 192))
    plain = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    models = {"as exported": plain, "fused": converted("onnxruntime", plain, "minilm-fused.onnx")}
    settings = {
        f"{name}, sorted batches of {batch}": {"model": model, "batch": batch}
        for name, model in models.items()
        for batch in (1, 8, 32)
    }
    return Race(lane, lambda: lane.embed(texts), {"peer": "onnxruntime", "texts": texts}, settings)


def translation_race(mode: str, precision: str, threads: int, most: int) -> Race:
    (count, batch, beams), (quant, compute_type) = MODES[mode], PRECISIONS[precision]
    lane = lanec.compile(weights=TRANSLATOR, target="cpu", threads=threads, quant=quant)
    texts = translations(min(most, count))

    def one_by_one() -> list[list[int]]:
        generations = [lane.generate(text, TOKENS, ignore_end=True, beams=beams, speculate=None) for text in texts]
        for generation in generations:
            list(generation)
        return [generation.tokens for generation in generations]

    def together() -> list[list[int]]:
        with lanec.Engine(lane, prefix_cache=False) as engine:
            requests = [engine.submit(text, TOKENS, ignore_end=True) for text in texts]
            while not all(request.finish for request in requests):
                engine.step()
        return [request.tokens for request in requests]

    model = converted("ctranslate2", lane.model.checkpoint.folder, "ctranslate2-t5-small")
    job: Record = {"peer": "ctranslate2", "model": model, "compute_type": compute_type, "texts": texts}
    job |= {"batch": batch, "beams": beams, "tokens": TOKENS}
    settings = {name: {"environment": environment} for name, environment in LIBRARIES.items()}
    return Race(lane, together if batch > 1 else one_by_one, job, settings)


def likeness(ours: np.ndarray, theirs: np.ndarray) -> str:
    """Shows that both sides did the same work."""
    if ours.shape != theirs.shape:
        raise SystemExit(f"error: lanec's results have the shape {ours.shape}, and the peer's {theirs.shape}")
    if ours.dtype.kind == "f":
        return f"cosine {(ours * theirs).sum(axis=1).min():.6f}"
    return f"{(ours == theirs).mean():.0%} of tokens"


def measure(race: Race, trials: int, threads: int) -> Record:
    job: Record = race.job | {"threads": threads, "tokenizer": f"{race.lane.model.checkpoint.folder}/tokenizer.json"}
    tried = [{name: peer_trial(job | x)["seconds"] for name, x in race.settings.items()} for _ in range(TRIALS)]
    best = min(race.settings, key=lambda name: median(trial[name] for trial in tried))
    count, results, ours, theirs = len(job["texts"]), race.ours(), [], []
    for _ in range(trials):
        reply = peer_trial(job | race.settings[best])
        theirs.append(count / reply["seconds"])
        began = time.perf_counter()
        race.ours()
        ours.append(count / (time.perf_counter() - began))
    record = {"lanec": median(ours), "peer": median(theirs), **ratios(ours, theirs), "trials": trials}
    record |= {"peer_name": f"{PEERS[job['peer']]} {reply['version']}", "peer_setting": best}
    return record | {"likeness": likeness(np.array(results), np.array(reply["results"]))}


def cells(row: str, record: Record) -> list[str]:
    mode, precision = row.split("-")
    speeds = [f"{record['lanec']:.1f}", f"{record['peer']:.1f}", spread(record)]
    return [TITLES[mode], precision, *speeds, record["peer_setting"], record["likeness"]]


def encoders_table(results: Results) -> str:
    records = {row: record for row in ROWS if (record := results.get("encoders", {}).get(row))}
    header = ["Task", "Weights", "lanec", "Peer", "Ratio (range)", "The peer's best setting", "Agreement"]
    peers = distinct(record["peer_name"] for record in records.values())
    note = f"Texts a second, against {peers}. Each translation has {TOKENS} tokens. {method([*records.values()])}"
    return table(header, [cells(row, record) for row, record in records.items()], note)


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--texts", type=positive, help="at most this many, for a trial that is not saved")
    arguments = parser.parse_args()
    threads, most = arguments.threads, arguments.texts or 1 << 20
    for row in chosen(parser, arguments.rows, ROWS):
        mode, precision = row.split("-")
        race = embedding_race(threads, most) if mode == "embed" else translation_race(mode, precision, threads, most)
        record = measure(race, arguments.trials, threads)
        print(*cells(row, record), sep="  ", flush=True)
        if not arguments.texts:
            save_result("encoders", row, record, threads)


if __name__ == "__main__":
    main()
