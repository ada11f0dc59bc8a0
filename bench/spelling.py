"""Races each program in bench/respelt against the bundled one, which says the same in other words."""

from pathlib import Path
from statistics import median

from . import peer
from .common import DECODE, PHASES, PREFILL, Record, chosen, lanec, options, ratios, save_result
from .random_models import random_model_file
from .tables import Results, method, spread, table

RESPELT = Path(__file__).with_name("respelt")
MODELS = {"llama": lambda: peer.model_file("smollm2-q8_0"), "mamba2": lambda: random_model_file("mamba2")}


def compare(name: str, model: Path, trials: int, threads: int, prefill: int = PREFILL, decode: int = DECODE) -> Record:
    flags = ["--weights", model, "--threads", threads, "--prefill", prefill, "--decode", decode, "--repeat", 1]
    programs = (name, RESPELT / f"{name}.step")
    pairs = [[lanec("bench", program, *flags) for program in programs] for _ in range(trials)]
    record: Record = {"trials": trials}
    for phase in PHASES:
        bundled, respelt = ([pair[side][phase] for pair in pairs] for side in (0, 1))
        record[phase] = {"bundled": median(bundled), "respelt": median(respelt), **ratios(respelt, bundled)}
    return record


def spelling_table(results: Results) -> str:
    records = results.get("spelling", {})
    rows = [[f"`{name}.step`", *(spread(record[phase]) for phase in PHASES)] for name, record in records.items()]
    note = f"The respelt program's speed over the bundled one's, in Q8_0. {method(list(records.values()))}"
    return table(["Program", "Prefill (range)", "Decode (range)"], rows, note)


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(MODELS)}")
    arguments = parser.parse_args()
    for name in chosen(parser, arguments.names, list(MODELS)):
        record = compare(name, MODELS[name](), arguments.trials, arguments.threads)
        for phase in PHASES:
            print(f"{name}, {phase}: respelt, it runs at {record[phase]['ratio']:.2f}x", flush=True)
        save_result("spelling", name, record, arguments.threads)


if __name__ == "__main__":
    main()
