"""What each compiler pass is worth on SmolLM2 in 16 bits: the speed without it, against the whole pipeline."""

import time

import lanec

from . import peer
from .common import PHASES, Record, chosen, options, ratios, save_result
from .rows import ROWS
from .tables import Results, method, spread, table

PROMPT, STEPS = 128, 16  # tokens; trials are short, so that both sides meet the same machine


def passes_table(results: Results) -> str:
    records = results.get("passes", {})
    rows = [[f"`{name}`", *(spread(r[phase]) for phase in PHASES)] for name, r in records.items() if "decode" in r]
    idle = ", ".join(f"`{name}`" for name, record in records.items() if "decode" not in record)
    note = f"Speed with every pass, over speed without this one. {method(list(records.values()))}"
    return table(["Pass", "Prefill (range)", "Decode (range)"], rows, f"{note} The plan is the same without {idle}.")


def speeds(lane: lanec.Lane) -> dict[str, float]:
    sequence, began = lane.sequence(), time.perf_counter()
    sequence.prefill(range(PROMPT))
    middle = time.perf_counter()
    for token in range(STEPS):
        sequence.decode(token)
    return {"prefill": PROMPT / (middle - began), "decode": STEPS / (time.perf_counter() - middle)}


def main() -> None:
    parser = options(__doc__, trials=7)
    parser.add_argument("passes", nargs="*", help=f"default: {' '.join(lanec.PASSES)} all")
    arguments = parser.parse_args()
    names = chosen(parser, arguments.passes, [*lanec.PASSES, "all"])
    model = peer.model_file(ROWS["smollm2-16bit"].files[0])
    whole = lanec.compile(weights=model, target="cpu", threads=arguments.threads)
    for name in names:
        off = lanec.PASSES if name == "all" else name
        lane = lanec.compile(weights=model, target="cpu", threads=arguments.threads, without=off)
        record: Record = {"trials": arguments.trials}
        builds = [(x.backend.build.generated, x.backend.plan) for x in (whole, lane)]  # type: ignore[attr-defined]
        if builds[0] != builds[1]:
            trials = [(speeds(whole), speeds(lane)) for _ in range(arguments.trials + 1)][1:]
            for phase in PHASES:
                record[phase] = ratios(*([trial[side][phase] for trial in trials] for side in (0, 1)))
        print(name, record, flush=True)
        save_result("passes", name, record, arguments.threads)


if __name__ == "__main__":
    main()
