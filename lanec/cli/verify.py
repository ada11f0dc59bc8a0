"""`lanec verify`."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from lanec.base.errors import Error
from lanec.base.units import counted

from .flags import Flags, count_option, parse_tokens, text_option
from .layout import table
from .output import show
from .steps import Inputs, Rows, Step, step_calls

SHOWN_SUSPECTS = 8
CAUSES = {
    "program": "The program says something else there.",
    "target": "The compiled lane differs from the interpreter there: try `--without PASS`, or another `--target`.",
    "fusion": "With every intermediate kept, nothing differs: try `--without PASS` to find the fusion at fault.",
    "rounding": "The program agrees in f32, so the error is the cost of `--quant`, `--cache` or `--precision`.",
}


def verify(
    flags: Flags,
    against: Annotated[
        str, text_option("NAME", "`interpreter`, `transformers`, or your torch module: `model.py:Net`, `pkg.mod:make`.")
    ] = "interpreter",
    rename: Annotated[
        list[str] | None, text_option("OLD=NEW", "A part of your module's names, and the program's. Repeatable.")
    ] = None,
    reference: Annotated[
        str | None, text_option("W", "The checkpoint for transformers, where it cannot load --weights.")
    ] = None,
    tokens: Annotated[str | None, text_option("1,2,3", "The token ids to run.")] = None,
    length: Annotated[int, count_option("Without --tokens, run this many random ones.", 1, "-n", "--length")] = 36,
    seed: Annotated[int, count_option("The seed of those random tokens.")] = 0,
    tolerance: Annotated[
        float | None, Option(metavar="X", help="Relative to a tensor's largest value. The default goes by the formats.")
    ] = None,
    step: Step = None,
    rows: Rows = None,
    inputs: Inputs = None,
) -> bool:
    """Compare results with the interpreter, transformers or a torch module of your own.

    On a mismatch, it names the first line that differs.
    """
    from lanec.tools.verify_against import is_module, verify_against

    renames = {}
    for given in rename or ():
        old, equals, renames[old] = given.partition("=")
        if not equals:
            raise Error(f"`--rename {given}` is not OLD=NEW", "for example, `--rename blocks=model.layers`")
    if flags.weights is not None or not is_module(against):
        flags.model()  # for its messages about the flags
    ids, calls = None if tokens is None else parse_tokens(tokens), step_calls(step, rows, inputs, None)
    result = verify_against(flags.arguments(), against, reference, renames, ids, length, seed, tolerance, calls)
    show(result, flags.json, _lines)
    return result["ok"]


def _lines(result: dict[str, Any]) -> Iterator[str]:
    against = "the interpreter" if result["against"] == "interpreter" else result["against"]
    setting = f"{counted(result['tokens'], result.get('unit', 'token'))}, with a tolerance of {result['tolerance']:g}"
    yield f"{result['target']} against {against}, on {setting}"
    rows = ([x["name"], f"{x['error']:.2e}", "ok" if x["ok"] else "MISMATCH"] for x in result["checks"])
    yield from table(["", ">error", ""], rows)
    if result["mismatch"]:
        yield from _mismatch(result["mismatch"])


def _mismatch(first: dict[str, Any]) -> Iterator[str]:
    layer = f" in layer `{first['path']}`" if first.get("path") else ""
    position = "" if first["position"] is None else f", at position {first['position']}"
    yield f"\nThey diverge{layer}{position} ({first['check']})"
    if "place" in first:
        yield from (f"  {first['place']}", f"    {first['source']}")
    if suspects := first.get("suspects"):
        yield "  or else at"
        yield from (f"  {line}" for line in table(["", ""], (x.values() for x in suspects[:SHOWN_SUSPECTS])))
        if len(suspects) > SHOWN_SUSPECTS:
            yield f"    and {len(suspects) - SHOWN_SUSPECTS} more, which `--json` lists"
    what = f"`{first['name']}`" if first["name"] else "The first value that could be compared"
    yield f"{what} is off by {first['largest']:.3g}, which is {first['error']:.3g} of its largest element."
    yield CAUSES[first["cause"]]
    if "key" in first:
        yield f"They agree on shorter texts: see what the program does with `{first['key']}`."
