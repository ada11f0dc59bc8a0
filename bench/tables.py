"""Results as Markdown tables."""

from collections.abc import Iterable

from .common import Record

Results = dict[str, dict[str, Record]]


def table(header: list[str], rows: list[list[str]], note: str) -> str:
    if not rows:
        return "Not measured."
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + f"\n\n{note}"


def distinct(texts: Iterable[object]) -> str:
    return " and ".join(dict.fromkeys(map(str, texts)))


def machine(records: Iterable[Record]) -> str:
    return distinct(f"{record['cpu']}, {record['threads']} thread{'s' * (record['threads'] > 1)}" for record in records)


def method(records: list[Record]) -> str:
    return f"Medians of {distinct(record['trials'] for record in records)} trials on {machine(records)}."


def spread(phase: Record) -> str:
    return "**{ratio:.2f}×** ({lowest:.2f}–{highest:.2f})".format(**phase)
