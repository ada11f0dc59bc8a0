"""What each compiler pass is worth on SmolLM2 in 16 bits: the speed without it, against the whole pipeline."""

from statistics import median

import lanec

from . import peer
from .common import PHASES, Record, chosen, lanec_speed, options, ratios, save_result
from .rows import ROWS
from .tables import Results, method, spread, table


def passes_table(results: Results) -> str:
    records = results.get("passes", {})
    rows = [[f"`{name}`", *(spread(record[phase]) for phase in PHASES)] for name, record in records.items()]
    note = f"Speed with every pass, over speed without this one. {method(list(records.values()))}"
    return table(["Pass", "Prefill (range)", "Decode (range)"], rows, note)


def main() -> None:
    parser = options(__doc__, turns=3)
    parser.add_argument("passes", nargs="*", help=f"default: {' '.join(lanec.PASSES)}")
    arguments = parser.parse_args()
    names = chosen(parser, arguments.passes, list(lanec.PASSES))
    model = peer.model_file(ROWS["smollm2-16bit"].files[0])
    for name in names:
        whole, without = [], []
        for _ in range(arguments.turns):
            whole.append(lanec_speed(model, arguments.threads))
            without.append(lanec_speed(model, arguments.threads, without=name))
        record: Record = {"turns": arguments.turns}
        for phase in PHASES:
            on, off = [turn[phase] for turn in whole], [turn[phase] for turn in without]
            record[phase] = {"with": median(on), "without": median(off), **ratios(on, off)}
            print(f"{name}, {phase}: worth {record[phase]['ratio']:.2f}x", flush=True)
        save_result("passes", name, record, arguments.threads)


if __name__ == "__main__":
    main()
