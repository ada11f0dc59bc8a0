"""`lanec explain`."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lanec.base.errors import Error
from lanec.base.units import counted, size_text

from .flags import Flags, count_option, text_option
from .layout import table, times
from .output import show

SHOWN_MATCHES = 4
DEFAULT_DEPTH = 512


def explain(
    flags: Flags,
    emit: Annotated[Path | None, text_option("DIR", "Write the generated source and the binaries.")] = None,
    arch: Annotated[str | None, text_option("NAME", "The GPU to build for, such as sm_90.")] = None,
    everything: Annotated[bool, Option("--all", help="List every match of each pass, not only the first few.")] = False,
    after: Annotated[str | None, text_option("PASS", "Print each step as this pass leaves it.")] = None,
    depth: Annotated[
        int | None, count_option(f"The position at which `--threads` counts tasks: {DEFAULT_DEPTH} by default.", 1)
    ] = None,
) -> None:
    """Show what each pass did, and the kernels, waves and memory."""
    from lanec.tools.explain import explain, explain_after

    if after is not None:
        if emit or arch or everything or depth:
            raise Error("`--after` prints only the steps", "leave out `--emit`, `--arch`, `--all` and `--depth`")
        show(explain_after(flags.outline(), after), flags.json, lambda result: ["\n\n".join(result["steps"].values())])
        return
    if flags.threads is not None:
        depth = depth or DEFAULT_DEPTH
    result = explain(flags.outline(), emit and Path(os.path.expanduser(emit)), arch, depth)
    show(result, flags.json, partial(_lines, most=None if everything else SHOWN_MATCHES))


def _lines(result: dict[str, Any], most: int | None) -> Iterator[str]:
    yield f"{result['program']} on {result['target']}, with a context of {result['context']:,}"
    if result["interpreted"]:
        yield "It is interpreted op by op, as it was lifted: there are no passes, kernels or waves."
        yield from (f"  {name}: {counted(step['ops'], 'op')}" for name, step in result["steps"].items())
        return
    for each in result["passes"]:
        yield from _pass(each, most)
    yield "\nSlow paths" + ("" if result["slow"] or result["notices"] else ": none")
    yield from _notes(result["slow"])
    yield from (f"  {notice}" for notice in result["notices"])
    yield "\nState" + ("" if result["state"] else ": none")
    yield from table(
        ["name", "", "type", "stored", "line", "runs as"],
        ([x["name"], times(x["count"]), x["type"], x["stored"], x["line"], x["runs"]] for x in result["state"]),
    )
    if result["training"]:
        yield "\nTraining"
        yield from table(
            ["name", "", "runs as"], ([x["name"], times(x["count"]), x["text"]] for x in result["training"])
        )
    for name, step in result["steps"].items():
        yield from _step(name, step)
    if "parallelism" in result:
        yield from _parallelism(**result["parallelism"])
    yield from _memory(result)
    if "code" in result:
        yield from _code(result["code"], result["kernels"])


def _pass(each: dict[str, Any], most: int | None) -> Iterator[str]:
    """What nearly matched is always listed."""
    totals = Counter[str]()
    for note in each["notes"]:
        totals[note["outcome"]] += note["count"]
    summary = [*["off"] * (not each["on"]), *(f"{count:,} {outcome}" for outcome, count in totals.items())]
    yield f"\nPass {each['name']}: {', '.join(summary) or 'nothing matched'}"
    matched = [note for note in each["notes"] if note["outcome"] == "matched"]
    yield from _notes([*(note for note in each["notes"] if note["outcome"] != "matched"), *matched[:most]])
    if left := sum(note["count"] for note in matched[len(matched[:most]) :]):
        yield f"  and {left:,} more, which `--all` lists"


def _notes(notes: list[dict[str, Any]]) -> list[str]:
    return table([""] * 5, ([x["outcome"], times(x["count"]), x["text"], x["place"], x["path"]] for x in notes))


def _step(name: str, step: dict[str, Any]) -> Iterator[str]:
    yield f"\nStep {name}: {counted(step['launches'], 'kernel run')} in {counted(step['waves'], 'wave')}"
    rows = []
    for wave in step["schedule"]:
        start = [f"{wave['waves'][0]}{' (looped)' * wave['looped']}", times(len(wave["waves"]))]
        for x in wave["kernels"]:
            weights = size_text(x["weight_bytes"]) if x["weight_bytes"] else ""
            rows.append([*start, f"#{x['kernel']}", x["label"], x["rows"], weights, x["place"], x["path"]])
            start = ["", ""]
    yield from table([">wave", "", ">id", "kernel", "rows", ">weights", "line", "layer"], rows)


def _parallelism(threads: int, depth: int, phases: dict[str, Any]) -> Iterator[str]:
    def counts(x: dict[str, Any]) -> list[str]:
        return [f"{x['steals']:,}", f"{x['repeated']:.0%}", f"{x['bound']:.1f}×", f"{x['share']:.1%}"]

    yield f"\nThreads: {threads}, at position {depth:,}. These counts leave out barriers and memory's bandwidth."
    for name, phase in phases.items():
        rows = [
            [x["wave"], times(x["runs"]), ", ".join(x["labels"]), x["rounds"], f"{x['tasks']:,}", *counts(x)]
            for x in phase["waves"]
        ]
        if rows:
            yield f"\nSharing {name}: at most {phase['bound']:.1f} times as fast as one thread"
        header = [">wave", "", "kernels", ">rounds", ">tasks", ">steals", ">repeated", ">bound", ">of the time"]
        yield from table(header, rows)


def _memory(result: dict[str, Any]) -> Iterator[str]:
    memory = result["memory"]
    weights = ", ".join(f"{size_text(count)} in {name}" for name, count in memory["weights"].items()) or "none"
    pages = f"{size_text(memory['page_bytes'])} for each {memory['page_positions']} positions"
    pages += f"; {size_text(memory['page_bytes'] * memory['pages'])} for a full context"
    rows = [
        ["weights", weights + " (going by the config alone)" * memory["formats_assumed"]],
        ["other constants", size_text(memory["constant_bytes"])],
        ["state, not paged", f"{size_text(memory['state_bytes'])} a sequence"],
        ["pages", pages if memory["pages"] else "none"],
    ]
    for name, step in result["steps"].items():
        sizes = ", ".join(f"{size_text(count)} a row ({rows})" for rows, count in step["activation_bytes"].items())
        rows.append([f"activations of {name}", sizes or "none"])
    yield "\nMemory"
    yield from table(["", ""], rows)


def _code(code: dict[str, Any], kernels: int) -> Iterator[str]:
    yield f"\nCode: {counted(kernels, 'distinct kernel')}, in {size_text(code['source_bytes'])} of generated source"
    columns = ("name", "registers", "shared", "spills", "stack")
    headings = ["name", *(f">{c}" for c in columns[1:])]
    yield from table(headings, ([x[c] for c in columns] for x in code.get("kernels", ())))
    for step, count in code.get("launches", {}).items():
        yield f"  {step}: {count:,} {'launch' if count == 1 else 'launches'} on {code['arch']}, for one row"
    if code["files"]:
        yield f"  wrote {', '.join(code['files'])}"
