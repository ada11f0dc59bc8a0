"""Rewrites docs/speed.svg and the tables of docs/performance.md from bench/results.json."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from .common import PHASES, Record, load_results, say
from .rows import ROWS

DOCS = Path(__file__).parent.parent / "docs"
Results = dict[str, dict[str, Record]]


def table(header: list[str], rows: list[list[str]], note: str) -> str:
    if not rows:
        return "Not measured."
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + f"\n\n{note}"


def distinct(texts: Iterable[object]) -> str:
    return " and ".join(dict.fromkeys(map(str, texts)))


def machine(records: Iterable[Record]) -> str:
    return distinct(f"{record['cpu']}, {record['threads']} threads" for record in records)


def method(records: list[Record]) -> str:
    return f"Medians of {distinct(record['turns'] for record in records)} turns on {machine(records)}."


def spread(phase: Record) -> str:
    return "**{ratio:.2f}×** ({lowest:.2f}–{highest:.2f})".format(**phase)


def races(results: Results, deep: bool) -> list[Record]:
    records = [record for record in results.get("race", {}).values() if bool(record["depth"]) == deep]
    return sorted(records, key=lambda record: (list(ROWS).index(record["row"]), record["depth"]))


def speed_cells(phase: Record) -> list[str]:
    setting = phase["peer_setting"]
    peer = f"{setting['file'].partition('-')[2]}, flash attention {setting['flash_attention']}"
    return [f"{phase['lanec']:.1f}", f"{phase['peer']:.1f}", spread(phase), f"{phase['share']:.0%}", peer]


def race_table(results: Results) -> str:
    records = races(results, deep=False)
    if not records:
        return table([], [], "")
    header = ["Model", "Phase", "lanec", "llama.cpp", "Ratio (range)", "Of the limit", "llama.cpp's best setting"]
    rows = [[ROWS[r["row"]].title, phase, *speed_cells(r[phase])] for phase in PHASES for r in records]
    limit = {name: median(r["limits"][name] for r in records) / 1e9 for name in ("bandwidth", "f32", "int8")}
    limits = "It reads {bandwidth:.1f} GB/s, and does {f32:.0f} G f32 or {int8:.0f} G int8 multiply-adds a second."
    return table(header, rows, f"Tokens a second. {method(records)} {limits.format(**limit)}")


def depth_table(results: Results) -> str:
    records = races(results, deep=True)
    rows = []
    for record in records:
        empty = results["race"].get(f"{record['row']}@0")
        cells = [*speed_cells(record["decode"])[:3], f"{empty['decode']['ratio']:.2f}×" if empty else ""]
        rows.append([ROWS[record["row"]].title, f"{record['depth']:,}", *cells])
    header = ["Model", "Context", "lanec", "llama.cpp", "Ratio (range)", "Ratio from an empty context"]
    return table(header, rows, f"Decoded tokens a second. {method(records)}")


def perplexity_table(results: Results) -> str:
    records = results.get("perplexity", {})
    rows = [
        [row.title, f"{r['lanec']:.3f}", f"{r['peer']:.3f}", f"{r['lanec'] / r['peer'] - 1:+.2%}", f"{r['tokens']:,}"]
        for name, row in ROWS.items()
        if (r := records.get(name))
    ]
    note = f"The text is the language reference of Python {distinct(r['python'] for r in records.values())}."
    return table(["Model", "lanec", "llama.cpp", "Difference", "Tokens"], rows, note)


def passes_table(results: Results) -> str:
    records = results.get("passes", {})
    rows = [[f"`{name}`", *(spread(record[phase]) for phase in PHASES)] for name, record in records.items()]
    note = f"Speed with every pass, over speed without this one. {method(list(records.values()))}"
    return table(["Pass", "Prefill (range)", "Decode (range)"], rows, note)


def startup_table(results: Results) -> str:
    records = results.get("startup", {})
    rows = []
    for kind, record in records.items():
        seconds = [f"{record['seconds']:.2f} s", f"{record['target_seconds']:g} s"]
        rows.append([kind, *seconds, *(f"{record[key] / 1e6:.0f} MB" for key in ("bytes", "target_bytes"))])
    note = f"{method(list(records.values()))} Memory is the highest of the turns."
    return table(["Build cache", "To the first token", "Target", "Peak memory", "Target"], rows, note)


TABLES = {
    "race": race_table,
    "depth": depth_table,
    "perplexity": perplexity_table,
    "passes": passes_table,
    "startup": startup_table,
}


def fill(page: str, results: Results) -> str:
    for name, make in TABLES.items():
        found = re.search(f"<!-- {name} -->(.*?)<!-- /{name} -->", page, re.DOTALL)
        if found:
            page = f"{page[: found.start(1)]}\n{make(results)}\n{page[found.end(1) :]}"
        else:
            say(f"warning: the page has no <!-- {name} --> ... <!-- /{name} -->, so that table is left out")
    return page


def main() -> None:
    results, page = load_results(), DOCS / "performance.md"
    if not results:
        sys.exit("error: there are no results yet; run `python -m bench.race` first")
    if records := races(results, deep=False):
        from .chart import draw  # only the chart needs the `bench` group

        draw(records, method(records), DOCS / "speed.svg")
    page.write_text(fill(page.read_text(encoding="utf-8"), results), encoding="utf-8")


if __name__ == "__main__":
    main()
