"""`lanec embed` and `lanec rerank`."""

import io
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from lanec.base.units import counted
from lanec.lanes.lane import Lane

from .flags import Flags, count_option, text_option
from .inputs import given_lines
from .output import save, say, write, write_json

Lines = Annotated[str | None, text_option("PATH", "A text on each line. By default, a pipe is read.", "--file", "-f")]
Truncate = Annotated[bool, Option("--truncate", help="Cut a text that is too long, in place of refusing it.")]
PromptName = Annotated[str | None, text_option("NAME", "One of the checkpoint's prompts, such as query.")]
Prompt = Annotated[str | None, text_option("TEXT", "Text to put first, in place of the checkpoint's default prompt.")]


def embed(
    flags: Flags,
    text: Annotated[list[str] | None, text_option("TEXT", "A text to embed. Repeatable.", "--text", "-t")] = None,
    file: Lines = None,
    truncate: Truncate = False,
    prompt_name: PromptName = None,
    prompt: Prompt = None,
    dimensions: Annotated[int | None, count_option("Keep each vector's first N numbers.", 1)] = None,
    output: Annotated[Path | None, text_option("PATH", "Save the vectors as a .npy file.", "--output", "-o")] = None,
) -> None:
    """Turn texts into vectors, one on each line."""
    flags.refuse_text_as_program("--text")
    model = flags.model()
    texts = given_lines(text, file, "--text")
    vectors = Lane(model).embed(texts, truncate=truncate, prompt_name=prompt_name, prompt=prompt, dimensions=dimensions)
    if output is not None:
        content = io.BytesIO()
        np.save(content, vectors)
        save(output, content.getvalue())
    if flags.json:
        write_json({"embeddings": vectors.tolist()})
    elif output is None:
        for vector in vectors:
            write(" ".join(map(str, vector)) + "\n")
    say(f"[{counted(len(texts), 'text')}, {counted(vectors.shape[1], 'dimension')}]")


def rerank(
    flags: Flags,
    query: Annotated[str, text_option("TEXT", "What the documents should answer.", "--query", "-q")],
    document: Annotated[list[str] | None, text_option("TEXT", "A document. Repeatable.", "--document", "-d")] = None,
    file: Lines = None,
    top: Annotated[int | None, count_option("Print only the best N.", 1)] = None,
    truncate: Truncate = False,
    prompt_name: PromptName = None,
    prompt: Prompt = None,
) -> None:
    """Order documents by how well they answer a query."""
    flags.refuse_text_as_program("--document")
    model = flags.model()
    documents = given_lines(document, file, "--document")
    ranked = Lane(model).rerank(query, documents, truncate=truncate, prompt_name=prompt_name, prompt=prompt)[:top]
    if flags.json:
        results = [{"index": index, "score": score, "document": documents[index]} for index, score in ranked]
        write_json({"results": results})
        return
    for index, score in ranked:
        write(f"{score:.6g}\t{index}\t{' '.join(documents[index].splitlines())}\n")
