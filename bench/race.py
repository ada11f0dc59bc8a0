"""Races lanec against llama.cpp on the same GGUF files. Run it on an idle machine."""

import json
from statistics import median
from typing import NamedTuple

from . import peer
from .common import DECODE, PHASES, PREFILL, Record, chosen, lanec, lanec_speed, options, ratios, run, save_result, say
from .rows import ROWS, Row, each_runnable
from .tables import Results, method, spread, table

LIMITS = {"bandwidth": "GB read", "f32": "G multiply-adds in f32", "int8": "G in int8"}


class Setting(NamedTuple):
    file: str
    flash_attention: str


def peer_speed(setting: Setting, phase: str, threads: int, depth: int, *flags: object) -> float:
    sizes = ["-p", PREFILL, "-n", 0] if phase == "prefill" else ["-p", 0, "-n", DECODE, "-d", depth]
    model = ["-m", peer.model_file(setting.file), "-fa", setting.flash_attention]
    printed = run(peer.tool("llama-bench"), *model, "-t", threads, *sizes, *flags, "-o", "json").stdout
    return median(json.loads(printed)[0]["samples_ts"])


def best_setting(row: Row, phase: str, threads: int, depth: int) -> Setting:
    # Warming up would double a prefill, and its absence costs each setting the same. Decoding is short, and noisier.
    flags = ["-r", 1, "--no-warmup"] if phase == "prefill" else ["-r", 3]
    settings = [Setting(file, flash_attention) for file in row.files for flash_attention in ("on", "off")]
    return max(settings, key=lambda setting: peer_speed(setting, phase, threads, depth, *flags))


def race(row: Row, trials: int, threads: int, depth: int) -> Record:
    phases = ("decode",) if depth else PHASES
    model = peer.model_file(row.files[0])
    settings = {phase: best_setting(row, phase, threads, depth) for phase in phases}
    ours, theirs, limits = [], [], []
    for trial in range(trials):
        limits.append(lanec("doctor", "--limits", "--threads", threads)["limits"])
        ours.append(lanec_speed(model, threads, depth))
        theirs.append({phase: peer_speed(settings[phase], phase, threads, depth, "-r", 1) for phase in phases})
        speeds = [f"{phase} {ours[-1][phase]:.1f} against {theirs[-1][phase]:.1f}" for phase in phases]
        say(f"  trial {trial + 1}: {', '.join(speeds)}")

    limit = {name: median(trial[name] for trial in limits) for name in LIMITS}
    work = {"prefill": ours[0]["macs_per_token"], "decode": ours[0]["bytes_per_token"]}
    record: Record = {"trials": trials, "limits": limit, "peer_version": peer.VERSION}
    for phase in phases:
        our_speeds, their_speeds = [trial[phase] for trial in ours], [trial[phase] for trial in theirs]
        record[phase] = {
            "lanec": median(our_speeds),
            "peer": median(their_speeds),
            **ratios(our_speeds, their_speeds),
            "rate": median(our_speeds) * work[phase],
            "peer_setting": settings[phase]._asdict(),
        }
        summary = "{ratio:.2f}x ({lowest:.2f} to {highest:.2f}), {lanec:.1f} against {peer:.1f}"
        print(f"{row.title}, {phase}: {summary.format(**record[phase])}", flush=True)
    return record


def races(results: Results, deep: bool) -> list[Record]:
    records = [record for record in results.get("race", {}).values() if bool(record["depth"]) == deep]
    return sorted(records, key=lambda record: (list(ROWS).index(record["row"]), record["depth"]))


def speed_cells(phase: Record) -> list[str]:
    setting = phase["peer_setting"]
    peer = f"{setting['file'].partition('-')[2]}, flash attention {setting['flash_attention']}"
    return [f"{phase['lanec']:.1f}", f"{phase['peer']:.1f}", spread(phase), f"{phase['rate'] / 1e9:.0f}", peer]


def race_table(results: Results) -> str:
    records = races(results, deep=False)
    if not records:
        return table([], [], "")
    header = ["Model", "Phase", "lanec", "llama.cpp", "Ratio (range)", "G a second", "llama.cpp's best setting"]
    rows = [[ROWS[r["row"]].title, phase, *speed_cells(r[phase])] for phase in PHASES for r in records]
    measured = {name: [r["limits"][name] / 1e9 for r in records] for name in LIMITS}
    limits = ", ".join(f"{min(x):.0f} to {max(x):.0f} {LIMITS[name]}" for name, x in measured.items())
    return table(header, rows, f"Tokens a second. {method(records)} Its peaks in these runs, a second: {limits}.")


def depth_table(results: Results) -> str:
    records = races(results, deep=True)
    rows = []
    for record in records:
        empty = results["race"].get(f"{record['row']}@0")
        cells = [*speed_cells(record["decode"])[:3], f"{empty['decode']['ratio']:.2f}×" if empty else ""]
        rows.append([ROWS[record["row"]].title, f"{record['depth']:,}", *cells])
    header = ["Model", "Context", "lanec", "llama.cpp", "Ratio (range)", "Ratio from an empty context"]
    return table(header, rows, f"Decoded tokens a second. {method(records)}")


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--depth", type=int, default=0, help="decode after this many tokens, and skip prefill")
    arguments = parser.parse_args()
    if arguments.depth < 0:
        parser.error("--depth cannot be negative")
    for name in each_runnable(chosen(parser, arguments.rows, list(ROWS))):
        say(f"{ROWS[name].title}: finding llama.cpp's best settings")
        record = race(ROWS[name], arguments.trials, arguments.threads, arguments.depth)
        record = {"row": name, "depth": arguments.depth, **record}
        save_result("race", f"{name}@{arguments.depth}", record, arguments.threads)


if __name__ == "__main__":
    main()
