"""Times the engine: a batch against llama.cpp, a second chat turn, and speculation. Run it on an idle machine."""

import json
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import lanec

from . import peer
from .common import Record, chosen, options, ratios, run, save_result
from .random_models import CONFIGS, random_model_file
from .rows import ROWS
from .tables import Results, method, spread, table

MODEL = "smollm2-q8_0"
SEQUENCES, PROMPT, NEW = 16, 64, 64
HISTORY, ANSWER, FOLLOW_UP = 2000, 32, 24  # tokens
DRAFTED, EDIT_EVERY = 100, 25  # tokens

PASSAGE = (
    "The harbour pilot boards each ship two miles out, where the channel bends north around a bar of gravel. "
    "She checks the draught against the tide table, asks how the vessel turns at low speed, and then takes the "
    "bridge. Two tugs meet them at the outer mole. In fog the passage takes three hours, and in winter the "
    "ladder is often glazed with ice. When the last line is made fast, she signs the log and walks back along the "
    "quay to wait for the next arrival, which is usually a ferry or a small tanker from the south."
)
TASKS = {
    "copying": f"Repeat this text exactly, word for word.\n\n{PASSAGE}",
    "not copying": "Write a story about a fox who finds a map.",
}


def random_ids(count: int, *seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(100, 30000, count).tolist()


def compared(ours: list[float], theirs: list[float], **more: Any) -> Record:
    return {"trials": len(ours), "ours": median(ours), "theirs": median(theirs), **ratios(ours, theirs), **more}


def batch_speed(lane: lanec.Lane, trial: int) -> float:
    """Tokens a second, sampling and text included, over passes in which every sequence decodes."""
    with lanec.Engine(lane, max_batch=SEQUENCES, speculate=None) as engine:
        requests = [engine.submit(random_ids(PROMPT, trial, n), ignore_end=True) for n in range(SEQUENCES)]
        while not all(request.tokens for request in requests):
            engine.step()
        began = time.perf_counter()
        made = sum(len(update.tokens) for _ in range(NEW) for update in engine.step())
        return made / (time.perf_counter() - began)


def peer_batch_speed(threads: int, flash_attention: str) -> float:
    sizes = ["-npp", PROMPT, "-ntg", NEW, "-npl", SEQUENCES, "-c", 256 * SEQUENCES]
    flags = ["-m", peer.model_file(MODEL), "-t", threads, "-tb", threads, "-fa", flash_attention]
    printed = run(peer.tool("llama-batched-bench"), *flags, *sizes, "--output-format", "jsonl").stdout
    return json.loads(next(line for line in printed.splitlines() if line.startswith("{")))["speed_tg"]


def batch(trials: int, threads: int) -> dict[str, Record]:
    lane = lanec.compile(weights=peer.model_file(MODEL), threads=threads, target="cpu")
    batch_speed(lane, trials)
    setting = max(("on", "off"), key=partial(peer_batch_speed, threads))
    pairs = [(batch_speed(lane, trial), peer_batch_speed(threads, setting)) for trial in range(trials)]
    title = f"SmolLM2-135M Q8_0, {SEQUENCES} sequences: tokens/s, lanec over llama.cpp"
    return {"batch": compared(*map(list, zip(*pairs, strict=True)), title=title, flash_attention=setting)}


def two_turns(lane: lanec.Lane, trial: int) -> tuple[float, float]:
    """Milliseconds to each turn's first token. As a template may, the second spells all of the answer anew."""
    first = random_ids(HISTORY, trial)
    waits = []
    with lanec.Engine(lane) as engine:
        for prompt in (first, first[:-1] + random_ids(1 + ANSWER + FOLLOW_UP, trial, 1)):
            began = time.perf_counter()
            request = engine.submit(prompt, ANSWER, ignore_end=True)
            while not request.tokens and engine.busy:
                engine.step()
            waits.append(1000 * (time.perf_counter() - began))
            engine.wait(request)
    return waits[0], waits[1]


def chat(trials: int, threads: int) -> dict[str, Record]:
    records = {}
    for name, file in {"SmolLM2-135M": peer.model_file(MODEL), "LFM2-350M, random": random_model_file("lfm2")}.items():
        lane = lanec.compile(weights=file, threads=threads, target="cpu", context=4096)
        lane.sequence().prefill(random_ids(FOLLOW_UP, 0))
        pairs = [two_turns(lane, trial) for trial in range(trials)]
        title = f"{name}, Q8_0, {HISTORY:,} tokens of history: ms to the first token, first turn over second"
        records[f"chat, {name}"] = compared(*map(list, zip(*pairs, strict=True)), title=title)
    return records


def decoding(lane: lanec.Lane, prompt: Any, speculate: Any, **options: Any) -> tuple[float, list[int], dict[str, int]]:
    with lanec.Engine(lane, speculate=speculate) as engine:
        request = engine.submit(prompt, DRAFTED, **options)
        while not request.tokens:
            engine.step()
        began = time.perf_counter()
        while engine.busy:
            engine.step()
        return (len(request.tokens) - 1) / (time.perf_counter() - began), request.tokens, engine.stats()


def with_and_without(lane: lanec.Lane, title: str, trials: int, prompt: Any, **options: Any) -> Record:
    """The lane keeps its timings from trial to trial, as a server's does. Each side goes first in turn."""
    runs: dict[str | None, list[tuple[float, list[int], dict[str, int]]]] = {"auto": [], None: []}
    for trial in range(trials):
        for speculate in [*runs][:: -1 if trial % 2 else 1]:
            runs[speculate].append(decoding(lane, prompt, speculate, **options))
    if any(tokens != runs[None][0][1] for _, tokens, _ in runs["auto"]):
        raise SystemExit("error: speculation changed the tokens")
    ours, plain = ([speed for speed, *_ in some] for some in runs.values())
    drafts = {name: sum(stats[name] for *_, stats in runs["auto"]) for name in ("guessed_tokens", "accepted_tokens")}
    title += ": tokens/s, with default speculation over without"
    return compared(ours, plain, title=title, tokens=len(runs[None][0][1]), **drafts)


def speculation(row: str, trials: int, threads: int) -> dict[str, Record]:
    lane = lanec.compile(weights=peer.model_file(row), threads=threads, target="cpu")
    decoding(lane, [1], None)
    return {
        f"speculation, {row}, {task}": with_and_without(lane, f"{ROWS[row].title}, {task}", trials, prompt)
        for task, prompt in TASKS.items()
    }


def hybrid(trials: int, threads: int) -> dict[str, Record]:
    """Random weights copy nothing, so a logits processor dictates the answer: the prompt, with a few tokens changed."""
    config = CONFIGS["qwen3_next"] | {"model_type": "qwen3_next", "dtype": "bfloat16"}
    lane = lanec.compile(weights="random", config=config, quant="q8_0", threads=threads, target="cpu", context=512)
    prompt = random_ids(128, 0)
    decoding(lane, [1], None, ignore_end=True)
    edited = [token + (at % EDIT_EVERY == 0) for at, token in enumerate(prompt)]

    def dictated(answer: list[int]) -> dict[str, Any]:
        def processor(ids: list[int], logits: np.ndarray) -> np.ndarray:
            logits[answer[len(ids) - len(prompt)]] = 1e4
            return logits

        return {"logits_processors": [processor], "ignore_end": True}

    answers = {f"copying, 1 token in {EDIT_EVERY} changed": edited, "not copying": random_ids(DRAFTED, 1)}
    return {
        f"speculation, hybrid, {task}": with_and_without(
            lane, f"Qwen3-Next, small and random, Q8_0, {task}", trials, prompt, **dictated(answer)
        )
        for task, answer in answers.items()
    }


PARTS: dict[str, Callable[[int, int], dict[str, Record]]] = {
    "batch": batch,
    "chat": chat,
    "dense": partial(speculation, MODEL),
    "experts": partial(speculation, "granite-q4_k_m"),
    "hybrid": hybrid,
}


def engine_table(results: Results) -> str:
    records = list(results.get("engine", {}).values())
    rows = [[r["title"], f"{r['ours']:,.1f} / {r['theirs']:,.1f}", spread(r)] for r in records]
    return table(["Measure", "Medians", "Ratio (range)"], rows, method(records))


def main() -> None:
    parser = options(__doc__, trials=4)
    parser.add_argument("parts", nargs="*", help=f"default: {' '.join(PARTS)}")
    arguments = parser.parse_args()
    for part in chosen(parser, arguments.parts, list(PARTS)):
        for key, record in PARTS[part](arguments.trials, arguments.threads).items():
            print("{title}: {ours:.1f} / {theirs:.1f} = {ratio:.2f}x".format(**record), flush=True)
            save_result("engine", key, record, arguments.threads)


if __name__ == "__main__":
    main()
