"""`lanec bench`."""

from collections.abc import Iterator
from typing import Annotated, Any

from lanec.base.units import counted, size_text
from lanec.lanes.lane import Lane

from .flags import Flags, count_option
from .layout import table
from .output import show
from .steps import Calls, Inputs, Rows, Step, step_calls

Prefill = Annotated[int, count_option("Tokens to prefill; 0 skips it.")]
Decode = Annotated[int, count_option("Tokens to decode; 0 skips it.")]
Depth = Annotated[int, count_option("Tokens in the sequence beforehand.")]


def bench(
    flags: Flags,
    prefill: Prefill = 512,
    decode: Decode = 64,
    depth: Depth = 0,
    repeat: Annotated[int, count_option("Runs to take the median of.", 1)] = 3,
    step: Step = None,
    rows: Rows = None,
    inputs: Inputs = None,
    calls: Calls = None,
) -> None:
    """Measure tokens a second, in prefill and decoding, or the speed of another step."""
    from lanec.tools.bench import bench, bench_step

    asked, lane = step_calls(step, rows, inputs, calls), Lane(flags.model())
    if asked.decodes(lane.steps):
        show(bench(lane, prefill, decode, depth, repeat), flags.json, _lines)
    else:
        show(bench_step(lane, asked, repeat), flags.json, _step_lines)


def _step_lines(result: dict[str, Any]) -> Iterator[str]:
    rows = "".join(f", {name} = {count:,}" for name, count in result["rows"].items())
    yield f"{result['target']}, {counted(result['threads'], 'thread')}{rows}"
    speed, runs = result["calls_per_second"], result["samples"]
    rate = f"{speed * result['macs_per_call'] / 1e9:,.1f} GMAC/s" if "macs_per_call" in result else ""
    numbers = [f"{speed:,.1f}", f"{min(runs):,.1f} to {max(runs):,.1f}", f"{result['rows_per_second']:,.1f}"]
    yield from table(
        ["", ">calls", ">calls/s", "range", ">rows/s", ""], [[result["step"], result["calls"], *numbers, rate]]
    )


def _lines(result: dict[str, Any]) -> Iterator[str]:
    rates = {}
    if "bytes_per_token" in result:
        rates["prefill"] = f"{(result['prefill'] or 0) * result['macs_per_token'] / 1e9:,.1f} GMAC/s"
        rates["decode"] = f"{size_text((result['decode'] or 0) * result['bytes_per_token'])}/s of weights"
    yield f"{result['target']}, {counted(result['threads'], 'thread')}, at a depth of {result['depth']:,}"
    yield from table(
        ["", ">tokens", ">tokens/s", "range", ""],
        (
            [
                phase,
                result["tokens"][phase],
                f"{result[phase]:,.1f}",
                f"{min(runs):,.1f} to {max(runs):,.1f}",
                rates.get(phase, ""),
            ]
            for phase, runs in result["samples"].items()
        ),
    )
