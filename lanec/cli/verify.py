"""`lanec verify`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from lanec.base.checks import one_of
from lanec.base.errors import Error
from lanec.base.progress import progress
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
    against: Annotated[str, text_option("NAME", "`interpreter` (also `numpy`) or `transformers`.")] = "interpreter",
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
    """Compare results with the interpreter or transformers.

    On a mismatch, it names the first line that differs.
    """
    from lanec.tools.reference import Transformers, what_to_compare
    from lanec.tools.thresholds import Outside, verify_thresholds

    outside = one_of("against", against, ("interpreter", "numpy", "transformers")) == "transformers"
    if reference is not None and not outside:
        raise Error("`--reference` goes with `--against transformers`", "add that, or leave it out")
    ids = None if tokens is None else parse_tokens(tokens)
    # A narrow cache needs a tolerance that would hide a small fault in the program.
    model = replace(flags, cache=flags.cache or "f32").model() if outside else flags.model()
    if outside and model.target.tensor_cores and flags.precision == "auto":  # and so do rounded inputs
        model = replace(model, options=replace(model.options, precision="full"))
    calls, other = step_calls(step, rows, inputs, None), None
    decodes = calls.decodes(model.graphs)
    if ids is not None and not decodes:
        calls = replace(calls, inputs={"tokens": ids, **calls.inputs})
    if outside:
        theirs = model if reference is None else replace(flags, weights=reference).model()

        def load(config: Mapping[str, Any]) -> Transformers:
            with progress("Loading transformers"):
                return Transformers(theirs.checkpoint, config, what_to_compare(model, config))

        other = Outside(theirs.config, load)
    result = verify_thresholds(
        model, ids, tolerance, length, seed, other, flags.context is None, None if decodes else calls
    )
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
