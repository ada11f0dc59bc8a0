"""Measures `lanec serve`, and rewrites the tables of docs/serving.md. Run `throughput` on an idle machine."""

import asyncio
import json
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import lanec

from . import peer, soak
from .common import Record, chosen, options, positive, ratios, save_result, say
from .tables import Results, method, spread, table
from .tiny_chat import serving

CLIENTS, PROMPT = 16, 16  # and tokens
SOAK_CLIENTS, SOAK_ROUNDS = 64, 8
SAMPLINGS: dict[str, Record] = {"greedy": {"temperature": 0}, "top-p": {"temperature": 1, "top_p": 0.9, "seed": 0}}
PROMPTS = [list(range(10 + client, 10 + client + PROMPT)) for client in range(CLIENTS)]


def engine_speed(engine: lanec.Engine, tokens: int, sampling: Record) -> float:
    began = time.perf_counter()
    requests = [engine.submit(prompt, tokens, ignore_end=True, **sampling) for prompt in PROMPTS]
    while engine.busy:
        engine.step()
    return sum(len(request.tokens) for request in requests) / (time.perf_counter() - began)


async def streamed_tokens(url: str, body: Record) -> int:
    """The clients share the server's cores, so they do no more than read."""
    address, text = urlsplit(url), json.dumps(body)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: {address.netloc}\r\nconnection: close\r\n"
    writer.write(f"{head}content-length: {len(text)}\r\n\r\n{text}".encode())
    answer = await reader.read()
    writer.close()
    if not (found := re.search(rb'"completion_tokens":(\d+)', answer)):
        raise RuntimeError(f"the stream has no usage: {answer[-500:]!r}")
    return int(found[1])


async def http_speed(url: str, tokens: int, sampling: Record) -> float:
    body = {"max_tokens": tokens, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    counts = await asyncio.gather(*(streamed_tokens(url, body | sampling | {"prompt": prompt}) for prompt in PROMPTS))
    return sum(counts) / (time.perf_counter() - began)


def throughput(weights: Path, threads: int, trials: int, tokens: int) -> dict[str, Record]:
    engine = lanec.Engine(lanec.compile(weights=weights, threads=threads), prefix_cache=False)
    records = {}
    with engine, serving("--weights", weights, "--threads", threads, "--no-prefix-cache") as server:
        for name, sampling in SAMPLINGS.items():
            own, http = [], []
            for trial, count in enumerate([4, *[tokens] * trials]):  # the first warms both up
                own.append(engine_speed(engine, count, sampling))
                http.append(asyncio.run(http_speed(server.url, count, sampling)))
                say(f"  {name}, trial {trial}: {http[-1]:.0f} over HTTP, against {own[-1]:.0f}")
            speeds = {"engine": median(own[1:]), "http": median(http[1:]), **ratios(http[1:], own[1:])}
            records[name] = {"trials": trials, "tokens": tokens, **speeds}
    return records


def soaked(requests: int) -> dict[str, Record]:
    """Without the prefix cache, an idle server must hold no state at all."""
    records = {}
    with tempfile.TemporaryDirectory() as folder:
        models = soak.model_flags(Path(folder))
        for name, flags in {"off": ["--no-prefix-cache"], "on": ["--memory", "256KB"]}.items():
            with serving(*models, *soak.FLAGS, "--max-queue", 80, *flags) as server:
                records[name] = soak.soak(server, requests, SOAK_CLIENTS, SOAK_ROUNDS)
    if any(records["off"]["state_bytes"]):
        sys.exit(f"error: state leaked: {records['off']['state_bytes']} bytes")
    return records


def throughput_table(results: Results) -> str:
    records = results.get("serving-throughput", {})
    rows = [[name, f"{r['engine']:.0f}", f"{r['http']:.0f}", spread(r)] for name, r in records.items()]
    header = ["Sampling", "The engine alone", "Streamed over HTTP", "Ratio (range)"]
    return table(header, rows, f"Tokens a second. {method(list(records.values()))}")


def soak_table(results: Results) -> str:
    records = results.get("serving-soak", {})
    rows = [
        [
            name,
            ", ".join(f"{count:,} {outcome.replace(':', ' with')}" for outcome, count in r["outcomes"].items()),
            " ".join(map(str, r["pages"])),
            " ".join(f"{size / 1e6:.0f}" for size in r["memory"]),
        ]
        for name, r in records.items()
    ]
    header = ["Prefix cache", "Requests", "Pages held", "Resident MB"]
    return table(
        header, rows, f"Pages and memory are read when the server falls idle, after each of {SOAK_ROUNDS} rounds."
    )


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("parts", nargs="*", help="default: throughput soak")
    parser.add_argument("--tokens", type=positive, default=128, help="for each client; default: %(default)s")
    parser.add_argument("--requests", type=positive, default=2000, help="of the soak; default: %(default)s")
    parser.add_argument("--weights", type=Path, help="instead of SmolLM2 Q8_0; nothing is saved")
    arguments = parser.parse_args()
    for part in chosen(parser, arguments.parts, ["throughput", "soak"]):
        if part == "soak":
            records, threads = soaked(arguments.requests), 1
        else:
            weights, threads = arguments.weights or peer.model_file("smollm2-q8_0"), arguments.threads
            records = throughput(weights, threads, arguments.trials, arguments.tokens)
        for key, record in records.items():
            print(f"{part}, {key}: {json.dumps(record)}", flush=True)
            if arguments.weights is None:
                save_result(f"serving-{part}", key, record, threads)


if __name__ == "__main__":
    main()
