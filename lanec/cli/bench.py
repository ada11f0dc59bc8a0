"""`lanec bench`."""

from collections.abc import Iterator
from typing import Annotated, Any

from lanec.base.units import counted, size_text

from .flags import Flags, count_option, decoder
from .layout import table
from .output import show

Prefill = Annotated[int, count_option("Tokens to prefill; 0 skips it.")]
Decode = Annotated[int, count_option("Tokens to decode; 0 skips it.")]
Depth = Annotated[int, count_option("Tokens in the sequence beforehand.")]


def bench(
    flags: Flags,
    prefill: Prefill = 512,
    decode: Decode = 64,
    depth: Depth = 0,
    repeat: Annotated[int, count_option("Runs to take the median of.", 1)] = 3,
) -> None:
    """Measure tokens a second, in prefill and decoding."""
    from lanec.tools.bench import bench

    show(bench(decoder(flags.model()), prefill, decode, depth, repeat), flags.json, _lines)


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
