"""`lanec convert`."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lanec.base.units import counted, size_text
from lanec.lanes.model.accounting import some_of

from .flags import Flags, text_option
from .output import show


def convert(
    flags: Flags,
    output: Annotated[str, text_option("FILE", "The GGUF file to write.", "--output", "-o")],
    quant_embeddings: Annotated[
        bool, Option("--quant-embeddings", help="Give the embeddings the format of --quant too, for a smaller file.")
    ] = False,
) -> None:
    """Save a model as one GGUF file, with its tokenizer and any program of its own. --quant converts the matrices."""
    from lanec.tools.converting.convert import convert

    # A file serves every target and context, and has no branches for adapters.
    model = replace(flags, target="cpu", device=None, context=None, lora_rank=None, cache=None).model()
    show(convert(model, Path(os.path.expanduser(output)), quant_embeddings), flags.json, _lines)


def _lines(result: dict[str, Any]) -> Iterator[str]:
    formats = ", ".join(f"{size_text(size)} in {name}" for name, size in result["formats"].items())
    yield f"Wrote {result['file']}: {counted(result['tensors'], 'tensor')}, {formats}"
    if size := result["unconverted_embeddings"]:
        yield f"As in a lane, `--quant` leaves the embeddings ({size_text(size)}); `--quant-embeddings` converts them."
    if result["left_out"]:
        yield f"Left out, since the program does not read them: {some_of(result['left_out'])}"
    if result["only_lanec"]:
        yield f"lanec runs this file. llama.cpp cannot: {result['only_lanec']}."
    else:
        yield f"lanec and llama.cpp run this file, whose architecture is `{result['architecture']}`."
        if result["tokenizer"] == ["lanec"]:
            yield "llama.cpp has no such tokenizer, so it takes only token ids."
    if not result["tokenizer"]:
        yield "It has no tokenizer, so it takes only token ids."
