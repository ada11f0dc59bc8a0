"""`lanec doctor`."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from lanec.base.units import size_text

from .flags import Flags
from .layout import table
from .output import show


def doctor(
    flags: Flags,
    limits: Annotated[bool, Option("--limits", help="Measure bandwidth and multiply-adds a second.")] = False,
) -> bool:
    """List the compilers, targets and caches, and what is missing."""
    from lanec.tools.doctor import examine

    result = examine(flags.target, flags.threads, limits)
    show(result, flags.json, _lines)
    return result["ok"]


def limits_text(limits: dict[str, float]) -> str:
    bandwidth, floats, integers = (limits[name] / 1e9 for name in ("bandwidth", "f32", "int8"))
    return f"reads {bandwidth:,.1f} GB/s; {floats:,.1f} GMAC/s in f32, {integers:,.1f} in int8"


def _lines(result: dict[str, Any]) -> Iterator[str]:
    def status(part: dict[str, Any]) -> str:
        return f"{'ok' if part['works'] else 'unavailable'}: {part['detail'].splitlines()[0]}"

    cache = result["cache"]
    rows = [
        ["lanec", result["version"]],
        ["Python", f"{result['python']} on {result['system']}"],
        ["C compiler", status(result["compiler"])],
        ["compilers found", ", ".join(result["compilers"]) or "none"],
        ["instruction sets", ", ".join(result["instruction_sets"])],
        ["threads", result["threads"]],
        *([f"target {name}", status(target)] for name, target in result["targets"].items()),
        ["build cache", f"{cache['folder']}: {size_text(cache['bytes'])} in {cache['entries']:,} files"],
    ]
    if "limits" in result:
        rows.append(["limits", limits_text(result["limits"])])
    yield from table(["", ""], rows)
    for missing in result["missing"]:
        yield f"\nmissing: {missing['what']}\n  = {missing['cure']}"
