"""`lanec graph`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from lanec.lang.sources import source_of

from .flags import Flags, text_option
from .layout import table
from .output import save, say, show


def graph(
    flags: Flags,
    step: Annotated[str | None, text_option("NAME", "By default `decode`, or else the first.")] = None,
    svg: Annotated[Path | None, text_option("FILE", "Draw it, with repeated layers shown once.", "--svg", "-o")] = None,
) -> None:
    """Print or draw a step's ops, roles and caches."""
    from lanec.tools.drawing import draw
    from lanec.tools.listing import chosen_step, listing

    model = flags.outline()
    chosen = chosen_step(model, step)
    if svg is not None:
        save(svg, draw(chosen, source_of(model.program).shown).encode())
        say(f"Wrote {svg}")
    if svg is None or flags.json:
        show({**listing(chosen), "steps": list(model.graphs)}, flags.json, _lines)


def _lines(result: dict[str, Any]) -> Iterator[str]:
    caches = set(result["caches"])
    yield f"step {result['signature']}\n\nTensors"
    yield from table(
        ["", "", ""],
        ([x["role"] + " (cache)" * (x["name"] in caches), x["name"], x["type"]] for x in result["tensors"]),
    )
    yield "\nOps"
    for op in result["ops"]:
        named = ".".join(filter(None, (op["path"], op["name"])))
        yield f"  {op['role']:<10}  {op['text']:<64}  # {op['line']} {named}".rstrip()
    yield f"  return {', '.join(result['outputs'])}"
    if others := [name for name in result["steps"] if name != result["step"]]:
        yield f"\nOther steps, for `--step`: {', '.join(others)}"
