"""`lanec perplexity`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from lanec.base.units import counted
from lanec.lanes.lane import Lane

from .flags import Flags, count_option, decoder, text_option
from .inputs import given_text
from .output import show


def perplexity(
    flags: Flags,
    file: Annotated[str | None, text_option("PATH", "The text. By default, a pipe is read.", "--file", "-f")] = None,
    window: Annotated[int, count_option("Tokens in a window. Its second half is scored.", 3)] = 512,
    windows: Annotated[int | None, count_option("The most windows. By default, all.", 1)] = None,
    reference: Annotated[
        str | None,
        text_option("W", "Weights to measure KL divergence from. With --quant, the same weights unquantised."),
    ] = None,
) -> None:
    """Score a text, and measure what quantising costs."""
    from lanec.tools.perplexity import perplexity

    text = given_text(file, "text", "give `--file PATH`, or pipe it in")
    lane, exact = decoder(flags.model()), None
    if reference is not None or flags.quant is not None:
        weights = flags.weights if reference is None else reference
        exact = Lane(replace(flags, weights=weights, quant=None, cache=None).model())
    show(perplexity(lane, text, window, windows, exact), flags.json, _lines)


def _lines(result: dict[str, Any]) -> Iterator[str]:
    scored = f"{counted(result['tokens'], 'token')} of {counted(result['windows'], 'window')} of {result['window']:,}"
    yield f"perplexity {result['perplexity']:.4f} ± {result['error']:.4f}, on {scored}"
    if "kl" in result:
        change = result["perplexity"] / result["reference_perplexity"] - 1
        yield f"reference  {result['reference_perplexity']:.4f} ({change:+.2%} from it)"
        yield f"KL divergence: mean {result['kl']:.6f}, 99th percentile {result['kl_p99']:.6f}"
        yield f"same likeliest token: {result['top1_agreement']:.2%}"
