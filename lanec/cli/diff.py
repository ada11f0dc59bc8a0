"""`lanec diff`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument

from lanec.base.errors import Error

from .flags import Flags, kind_of, text_option
from .layout import as_written, table, times
from .output import show

TITLES = {
    "options": "Options",
    "config": "Config",
    "parameters": "Parameters",
    "ops": "Ops",
    "first_op": "The first op that differs",
    "tensors": "Tensors",
    "state": "State",
    "plan": "Kernels and waves",
}
SIGNS = {"added": "+", "removed": "-", "changed": "~"}


def diff(
    flags: Flags,
    other: Annotated[str | None, Argument(metavar="OTHER", help="The second program, checkpoint or config.")] = None,
    other_weights: Annotated[str | None, text_option("W", "In place of --weights, for the second.")] = None,
    other_config: Annotated[str | None, text_option("FILE|JSON", "In place of --config, for the second.")] = None,
    other_set: Annotated[list[str] | None, text_option("KEY=VALUE", "After --set, for the second. Repeatable.")] = None,
    other_target: Annotated[str | None, text_option("NAME", "In place of --target, for the second.")] = None,
) -> None:
    """Compare two programs, configs, checkpoints or targets. The second is the first, but for what is given."""
    from lanec.tools.diff import diff

    settings = other_set and [*(flags.settings or ()), *other_set]
    named = {"weights": other_weights, "config": other_config, "settings": settings or None, "target": other_target}
    changes = _with_argument({name: value for name, value in named.items() if value is not None}, other)
    if not changes:
        hint = "name a second program or checkpoint, or give `--other-weights`, `--other-set` or `--other-target`"
        raise Error("there is nothing to compare with", hint)
    given = {name: value for name in ("weights", "config") if (value := getattr(flags, name)) is not None}
    first = replace(replace(flags, program=None), **_with_argument(given, flags.program))
    show(diff(first.outline(), replace(first, **changes).outline()), flags.json, _lines)


def _with_argument(flags: dict[str, Any], argument: str | None) -> dict[str, Any]:
    if argument is None:
        return flags
    if (kind := kind_of(argument)) in flags:
        raise Error(f"`{argument}` and a flag both give one side its {kind}", "drop one of them")
    return {**flags, kind: argument}


def _lines(result: dict[str, Any]) -> Iterator[str]:
    if result["same"]:
        yield "They are the same: config, parameters, ops, tensors, state and waves. Weights' values are not compared."
        return
    for section, title in TITLES.items():
        if result[section]:
            yield title
            rows = (
                [SIGNS[x["change"]], f"{x['name']} {times(x.get('count', 1))}", _values(section, x)]
                for x in result[section]
            )
            yield from table(["", "", ""], rows)
    if same := [title.lower() for section, title in TITLES.items() if not result[section] and section != "first_op"]:
        yield f"The same: {', '.join(same)}"


def _values(section: str, change: dict[str, Any]) -> str:
    sides = {"added": ["second"], "removed": ["first"], "changed": ["first", "second"]}[change["change"]]
    text = as_written if section == "config" else lambda x: f"{x:,}" if isinstance(x, int) else str(x)
    return " → ".join(text(change[side]) for side in sides)
