"""Races lanec against llama.cpp on the same GGUF files. Run it on an idle machine."""

import os
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby, pairwise
from statistics import mean, median

from . import peer
from .common import PHASES, Record, chosen, options, ratios, save_result, say
from .contenders import Ours, best_settings, peer_trials
from .rows import RACED, Row, each_runnable
from .tables import Results, method, spread, table

LIMITS = {"bandwidth": "GB read", "f32": "G multiply-adds in f32", "int8": "G in int8"}


def race_phase(phase: str, engine: Ours, peer_speeds: Iterator[float], trials: int) -> tuple[Record, list[Record]]:
    """Each of lanec's trials lies between two probes of the machine's limits, and follows a trial of the peer."""
    ours, theirs, probes = [], [], []
    for trial in range(trials):
        theirs.append(next(peer_speeds))
        probes.append(engine.limits())
        ours.append(engine.speed(phase))
        probes.append(engine.limits())
        say(f"  {phase}, trial {trial + 1}: {ours[-1]:.1f} against {theirs[-1]:.1f}")
    limits = [mean(pair) for pair in pairwise(probe[engine.limit[phase]] for probe in probes)][::2]
    used = median(speed * engine.work[phase] / limit for speed, limit in zip(ours, limits, strict=True))
    speeds = {"lanec": median(ours), "peer": median(theirs), **ratios(ours, theirs)}
    return {**speeds, "rate": median(ours) * engine.work[phase], "used": used}, probes


def race(row: Row, trials: int, threads: int) -> Record:
    say(f"{row.title}: finding llama.cpp's best settings")
    settings, probes = best_settings(row, threads), list[Record]()
    record: Record = {"trials": trials, "peer_version": peer.VERSION}
    with closing(Ours(row, threads)) as engine:
        for setting, group in groupby(PHASES, settings.__getitem__):
            with peer_trials(setting, phases := list(group), trials, threads, row.depth) as peer_speeds:
                for phase in phases:
                    result, more = race_phase(phase, engine, peer_speeds, trials)
                    record[phase] = {**result, "peer_setting": setting._asdict()}
                    probes += more
    for phase in PHASES:
        summary = (
            "{ratio:.2f}x ({lowest:.2f} to {highest:.2f}), {lanec:.1f} against {peer:.1f}, {used:.0%} of the limit"
        )
        print(f"{row.title}, {phase}: {summary.format(**record[phase])}", flush=True)
    return {**record, "limits": {name: median(probe[name] for probe in probes) for name in LIMITS}}


def races(results: Results) -> list[Record]:
    return [{"row": name, **results["race"][name]} for name in RACED if name in results.get("race", {})]


def race_cells(record: Record, phase: str) -> list[str]:
    row, result = RACED[record["row"]], record[phase]
    file, flash_attention, repack = result["peer_setting"].values()
    setting = f"{file.partition('-')[2]}, flash attention {flash_attention}" + ", no repacking" * (not repack)
    used = "" if row.depth and phase == "prefill" else f"{result['used']:.0%}"  # there, attention is most of the work
    return [row.title, phase, f"{result['lanec']:.1f}", f"{result['peer']:.1f}", spread(result), used, setting]


def race_table(results: Results) -> str:
    if not (records := races(results)):
        return table([], [], "")
    header = ["Model", "Phase", "lanec", "llama.cpp", "Ratio (range)", "Of the limit", "llama.cpp's best setting"]
    rows = [race_cells(record, phase) for phase in PHASES for record in records]
    measured = {name: [r["limits"][name] / 1e9 for r in records] for name in LIMITS}
    limits = ", ".join(f"{min(x):.0f} to {max(x):.0f} {LIMITS[name]}" for name, x in measured.items())
    return table(header, rows, f"Tokens a second. {method(records)} Its limits in these runs, a second: {limits}.")


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(RACED)}")
    arguments = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("OMP_", "GOMP_", "KMP_"))]:
        del os.environ[name]  # they reach only llama.cpp, whose decoding OMP_WAIT_POLICY=passive slows by a third
    for name in each_runnable(chosen(parser, arguments.rows, list(RACED))):
        save_result("race", name, race(RACED[name], arguments.trials, arguments.threads), arguments.threads)


if __name__ == "__main__":
    main()
