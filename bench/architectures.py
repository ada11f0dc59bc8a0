"""Races recurrent and hybrid models against llama.cpp, with random weights in Q8_0, and times their scans."""

from pathlib import Path

from .common import PHASES, PREFILL, chosen, lanec, options, save_result
from .race import race
from .random_models import random_model_file
from .rows import Row
from .tables import Results, method, spread, table

TITLES = {"mamba2": "Mamba-2", "lfm2": "LFM2", "qwen3_next": "Qwen3-Next"}
RECURRENT = ("scan", "window")  # how the label of a kernel that carries state starts


def scan_share(model: Path, threads: int, tokens: int = PREFILL) -> float:
    """Of prefill's time."""
    sizes = ["--prefill", tokens, "--decode", 0]
    prefill = lanec("profile", "--weights", model, "--threads", threads, *sizes)["prefill"]
    scans = [kernel["seconds"] for kernel in prefill["kernels"] if kernel["label"].startswith(RECURRENT)]
    return sum(scans) / prefill["seconds"]


def architectures_table(results: Results) -> str:
    records = results.get("architectures", {})
    rows = []
    for name, record in records.items():
        speeds = [[f"{record[p]['lanec']:.1f} / {record[p]['peer']:.1f}", spread(record[p])] for p in PHASES]
        title = f"{TITLES[name]}, {record['weights'] / 1e9:.2f}B"
        rows.append([title, *speeds[0], *speeds[1], f"{record['scan_share']:.0%}"])
    header = ["Model", "Prefill", "Ratio (range)", "Decode", "Ratio (range)", "Scans' share of prefill"]
    return table(header, rows, f"Tokens a second, as lanec / llama.cpp. {method(list(records.values()))}")


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(TITLES)}")
    arguments = parser.parse_args()
    for name in chosen(parser, arguments.names, list(TITLES)):
        model = random_model_file(name)
        record = race(Row(TITLES[name], (model.stem,)), arguments.trials, arguments.threads)
        record["weights"] = lanec("check", "--weights", model)["weights"]["count"]
        record["scan_share"] = scan_share(model, arguments.threads)
        print(f"{TITLES[name]}: scans take {record['scan_share']:.0%} of prefill", flush=True)
        save_result("architectures", name, record, arguments.threads)


if __name__ == "__main__":
    main()
