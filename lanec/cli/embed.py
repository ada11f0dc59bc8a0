"""`lanec embed`."""

import io
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from lanec.ir.errors import Error
from lanec.lanes.lane import Lane
from lanec.lanes.tools.plain_text import read_text, read_text_file

from .flags import Flags, text_option
from .output import counted, json_text, save, say, write

Lines = Annotated[str | None, text_option("PATH", "A file with one on each line. By default, a pipe is read.")]
Truncate = Annotated[bool, Option("--truncate", help="Cut a text that is too long, in place of refusing it.")]


def embed(
    flags: Flags,
    text: Annotated[list[str] | None, text_option("TEXT", "A text to embed. Repeatable.", "--text", "-t")] = None,
    file: Lines = None,
    truncate: Truncate = False,
    output: Annotated[Path | None, text_option("PATH", "Save the vectors as a .npy file.", "--output", "-o")] = None,
) -> None:
    """Turn texts into vectors, one on each line."""
    model = flags.model()
    texts = given_texts(text, file, "--text")
    vectors = Lane(model).embed(texts, truncate=truncate)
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


def given_texts(texts: list[str] | None, file: str | None, flag: str) -> list[str]:
    if texts and file is not None:
        raise Error(f"both `{flag}` and `--file` are given", "give one of them")
    if texts:
        return texts
    if file is not None:
        lines = read_text_file(file)
    else:
        lines = "" if sys.stdin is None or sys.stdin.isatty() else read_text(sys.stdin.buffer, "the piped text")
    if not lines:
        raise Error("there is no text", f"give `{flag} TEXT` or `--file PATH`, or pipe lines in")
    return lines.split("\n")
