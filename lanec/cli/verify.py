"""`lanec verify`."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from lanec.lanes.options import one_of

from .flags import Flags, Tokens, count_option, parse_tokens, text_option
from .output import counted, show, table


def verify(
    flags: Flags,
    against: Annotated[str, text_option("NAME", "`interpreter`, or its other name, `numpy`.")] = "interpreter",
    tokens: Tokens = None,
    length: Annotated[int, count_option("Seeded tokens to run, without --tokens.", 1, "-n", "--length")] = 36,
    seed: Annotated[int, count_option("Of those tokens.")] = 0,
    tolerance: Annotated[
        float | None, Option(metavar="X", help="Relative to a tensor's largest value. The default goes by the formats.")
    ] = None,
) -> bool:
    """Hold a lane against the interpreter, and name the first line that differs."""
    from lanec.lanes.tools.verify import verify, with_small_context

    one_of("against", against, ("interpreter", "numpy"))
    ids = None if tokens is None else parse_tokens(tokens)
    model = flags.model()
    if flags.context is None:
        model = with_small_context(model, len(ids) if ids else length)
    result = verify(model, ids, tolerance, length, seed)
    show(result, flags.json, _lines)
    return result["ok"]


def _lines(result: dict[str, Any]) -> Iterator[str]:
    setting = f"{counted(result['tokens'], 'token')}, with a tolerance of {result['tolerance']:g}"
    yield f"{result['target']} against the interpreter, on {setting}"
    rows = ([x["name"], f"{x['error']:.2e}", "ok" if x["ok"] else "MISMATCH"] for x in result["checks"])
    yield from table(["", ">error", ""], rows)
    if first := result["mismatch"]:
        yield f"\nThe first to differ is `{first['name']}`, at position {first['position']} ({first['check']})"
        if "place" in first:
            yield f"  {first['place']}" + f", in layer `{first['path']}`" * bool(first["path"])
            yield f"    {first['source']}"
        yield f"  It is off by {first['largest']:.3g}, which is {first['error']:.3g} of its largest value."
        if first["only_when_fused"]:
            yield "  With every intermediate kept, nothing differs: try `--without PASS` to find the fusion at fault."
