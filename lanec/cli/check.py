"""`lanec check`."""

from collections.abc import Iterator
from typing import Any

from lanec.base.units import counted

from .flags import Flags
from .layout import as_written, table
from .output import show


def check(flags: Flags) -> None:
    """Lift a program and report its errors. With --weights, check their names and shapes too."""
    from lanec.tools.listing import check

    show(check(flags.outline()), flags.json, _lines)


def _lines(result: dict[str, Any]) -> Iterator[str]:
    yield f"{result['program']}: ok"
    for step in result["steps"].values():
        state = f"{counted(step['state'], 'state tensor')}, {counted(step['caches'], 'cache')}"
        yield f"  {step['signature']}: {counted(step['ops'], 'op')}, {state}"
    if weights := result.get("weights"):
        yield f"Bound {counted(weights['tensors'], 'tensor')}, with {counted(weights['count'], 'weight')}"
    if result["defaults"]:
        yield "Defaults taken:"
        yield from table(
            ["", "", ""], ([x["place"], x["key"], f"?? {as_written(x['value'])}"] for x in result["defaults"])
        )
    if result["unused"]:
        yield "Defined, but not used with this config:"
        yield from table(["", ""], ([x["place"], x["name"]] for x in result["unused"]))
