"""`lanec embed`."""

import io
from pathlib import Path
from typing import Annotated

import numpy as np

from lanec.base.units import counted
from lanec.lanes.lane import Lane

from .flags import Flags, text_option
from .inputs import Lines, Truncate, given_lines
from .output import json_text, save, say, write

PromptName = Annotated[str | None, text_option("NAME", "One of the checkpoint's prompts, such as query.")]
Prompt = Annotated[str | None, text_option("TEXT", "Text to put first, in place of the checkpoint's default prompt.")]


def embed(
    flags: Flags,
    text: Annotated[list[str] | None, text_option("TEXT", "A text to embed. Repeatable.", "--text", "-t")] = None,
    file: Lines = None,
    truncate: Truncate = False,
    prompt_name: PromptName = None,
    prompt: Prompt = None,
    output: Annotated[Path | None, text_option("PATH", "Save the vectors as a .npy file.", "--output", "-o")] = None,
) -> None:
    """Turn texts into vectors, one on each line."""
    flags.refuse_text_as_program("--text")
    model = flags.model()
    texts = given_lines(text, file, "--text")
    vectors = Lane(model).embed(texts, truncate=truncate, prompt_name=prompt_name, prompt=prompt)
    if output is not None:
        content = io.BytesIO()
        np.save(content, vectors)
        save(output, content.getvalue())
    if flags.json:
        write(json_text({"embeddings": vectors.tolist()}) + "\n")
    elif output is None:
        for vector in vectors:
            write(" ".join(map(str, vector)) + "\n")
    say(f"[{counted(len(texts), 'text')}, {counted(vectors.shape[1], 'dimension')}]")
