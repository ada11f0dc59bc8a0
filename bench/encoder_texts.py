"""The models and texts of the encoder benchmarks. The texts are paragraphs of Python's language reference."""

import random
from pydoc_data.topics import topics

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TRANSLATOR = "google-t5/t5-small"


def paragraphs(count: int, fewest_words: int = 3, most_words: int = 120) -> list[str]:
    """Prose of mixed length, in no order."""
    blocks = (block.split() for text in topics.values() for block in text.split("\n\n") if block[:1].isalpha())
    fitting = sorted({" ".join(words) for words in blocks if fewest_words <= len(words) <= most_words})
    return random.Random(0).sample(fitting, count)


def translations(count: int) -> list[str]:
    return [f"translate English to German: {text}" for text in paragraphs(count, 15, 40)]
