"""`lanec rerank`."""

from typing import Annotated

from lanec.lanes.lane import Lane

from .embed import Prompt, PromptName
from .flags import Flags, count_option, text_option
from .inputs import Lines, Truncate, given_lines
from .output import json_text, write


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
        write(json_text({"results": results}) + "\n")
        return
    for index, score in ranked:
        write(f"{score:.6g}\t{index}\t{' '.join(documents[index].splitlines())}\n")
