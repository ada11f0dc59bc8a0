"""`lanec profile`."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from lanec.base.errors import Error
from lanec.base.units import counted, size_text
from lanec.lanes.lane import Lane

from .bench import Decode, Depth, Prefill
from .doctor import limits_text
from .flags import Flags, parse_tokens, text_option
from .layout import table, times
from .output import save, show
from .steps import Calls, Inputs, Rows, Step, step_calls


def profile(
    flags: Flags,
    prefill: Prefill = 512,
    decode: Decode = 64,
    depth: Depth = 0,
    capture: Annotated[
        list[str] | None, text_option("NAME", "Capture a step's intermediates; `*` matches anything. Repeatable.")
    ] = None,
    tokens: Annotated[str | None, text_option("1,2,3", "Capture the step of the last of these token ids.")] = None,
    out: Annotated[Path | None, text_option("FILE.npz", "Save what is captured.", "--out", "-o")] = None,
    step: Step = None,
    rows: Rows = None,
    inputs: Inputs = None,
    calls: Calls = None,
) -> None:
    """Show time and bytes by kernel and source line."""
    from lanec.tools import capture as capturing
    from lanec.tools.explain import is_interpreted
    from lanec.tools.profile import profile

    if not capture and (out is not None or tokens is not None):
        raise Error("`--out` and `--tokens` go with `--capture`", "add `--capture NAME`, or `--capture '*'` for all")
    asked, ids = step_calls(step, rows, inputs, calls), None if tokens is None else parse_tokens(tokens)
    model = flags.model()
    decodes = asked.decodes(model.graphs)
    result: dict[str, Any] = {}
    if capture:
        given = asked if ids is None else replace(asked, inputs={"tokens": ids, **asked.inputs})
        arrays = (
            capturing.capture(model, capture, ids, depth) if decodes else capturing.capture_step(model, capture, given)
        )
        result["captured"] = {name: capturing.summary(array) for name, array in arrays.items()}
        if out is not None:
            save(out, _archive(arrays))
    if not capture or (not is_interpreted(model) and (prefill or decode)):
        lane = Lane(model)  # its own: capturing changes what is fused
        result |= profile(lane, prefill, decode, depth, None if decodes else asked)
    show(result, flags.json, _lines)


def _archive(arrays: dict[str, np.ndarray]) -> bytes:
    """As `np.savez`, which cannot take an array that is named `file`."""
    from zipfile import ZipFile

    content = io.BytesIO()
    with ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    return content.getvalue()


def _lines(result: dict[str, Any]) -> Iterator[str]:
    if "f32" in (limits := result.get("limits", {})):
        yield f"This machine: {limits_text(limits)}"
    elif limits:
        yield f"This device: reads {limits['bandwidth'] / 1e9:,.1f} GB/s, by its data sheet"
    for phase in ("decode", "prefill", "step"):
        if phase in result:
            yield from _phase(result[phase].get("name", phase), result[phase], limits)
    if "captured" in result:
        yield "\nCaptured" if len(result) > 1 else "Captured"
        numbers = ("min", "max", "mean", "rms")
        yield from table(
            ["name", "type", *(f">{name}" for name in numbers), ">not finite"],
            (
                [name, x["type"], *(f"{x[number]:.4g}" for number in numbers), x["not_finite"]]
                for name, x in result["captured"].items()
            ),
        )


def _phase(name: str, phase: dict[str, Any], limits: dict[str, float]) -> Iterator[str]:
    def numbers(row: dict[str, Any]) -> list[str]:
        if row["seconds"] is None:
            return ["", "", size_text(row["bytes"]), "", "", ""]
        seconds = row["seconds"] or float("inf")
        of_limit = f"{row['bytes'] / seconds / limits['bandwidth']:.0%}" if limits else ""
        rates = [f"{row['bytes'] / seconds / 1e9:.1f}", of_limit, f"{row['macs'] / seconds / 1e9:.1f}"]
        return [
            f"{row['seconds'] * 1e3:.3f}",
            f"{row['seconds'] / phase['seconds']:.1%}",
            size_text(row["bytes"]),
            *rates,
        ]

    header = [">ms", ">time", ">bytes", ">GB/s", ">of limit", ">GMAC/s"]
    unit = "a token" if name == "decode" else "in all"
    title, noun = (f"`{name}`", "row") if "name" in phase else (name.title(), "token")
    yield f"\n{title}: {counted(phase['tokens'], noun)} at {phase['speed']:,.1f}/s. By kernel, {unit}:"
    rows = [
        [*numbers(row), row["label"], row["place"], f"{row['path']} {times(row['count'])}"] for row in phase["kernels"]
    ]
    for key, label in (("waiting_seconds", "waiting between waves"), ("python_seconds", "Python")):
        if key in phase:
            rows.append([*numbers({"seconds": phase[key], "bytes": 0, "macs": 0})[:2], "", "", "", "", label, "", ""])
    yield from table([*header, "kernel", "line", "layer"], [*rows, [*numbers(phase), "total", "", ""]])
    yield f"\n{title} by line:"
    yield from table(
        [*header, "line", ""], ([*numbers(row), row["line"], row["source"][:70]] for row in phase["lines"])
    )
