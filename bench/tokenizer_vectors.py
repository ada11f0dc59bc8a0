"""Holds the tokenizers that lanec builds from GGUF files against llama.cpp's test vectors.

    python -m bench.tokenizer_vectors PATH/TO/llama.cpp

Its `models/ggml-vocab-NAME.gguf` has a vocabulary, `.inp` beside it has texts, and `.out` has each one's ids.
"""

import argparse
from pathlib import Path

from lanec.lanes.text.tokenizer import find_tokenizer, required
from lanec.weights.checkpoint import open_checkpoint

SEPARATOR = "\n__ggml_vocab_test__\n"


def mismatches(vocabulary: Path) -> tuple[int, list[str]]:
    """The number of texts, and those whose ids differ."""
    tokenizer = required(find_tokenizer(None, open_checkpoint(vocabulary).metadata, {}))
    texts = Path(f"{vocabulary}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    wanted = [list(map(int, line.split())) for line in Path(f"{vocabulary}.out").read_text().splitlines()]
    pairs = zip(texts, wanted, strict=True)
    return len(texts), [text for text, ids in pairs if tokenizer.encode(text, special=False) != ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_cpp", type=Path)
    inputs, failed = sorted(parser.parse_args().llama_cpp.glob("models/ggml-vocab-*.gguf.inp")), 0
    if not inputs:
        parser.error("that folder has no models/ggml-vocab-*.gguf.inp")
    for path in inputs:
        count, wrong = mismatches(path.with_suffix(""))
        print(
            f"{path.stem}: {count - len(wrong)} of {count}", *(f"\n  differs: {text!r}" for text in wrong), flush=True
        )
        failed += len(wrong)
    raise SystemExit(int(failed > 0))


if __name__ == "__main__":
    main()
