"""Perplexity of lanec and llama.cpp, on the same files and the same text."""

import platform
import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from . import peer
from .common import chosen, lanec, options, positive, run, save_result
from .rows import ROWS, each_runnable
from .tables import Results, distinct, table

WINDOW = 512


def prose() -> str:
    """The plain paragraphs of Python's language reference, which every Python carries."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    paragraphs = (" ".join(block.split()) for block in blocks if block[:1].isalpha() and len(block) > 200)
    return "\n\n".join(dict.fromkeys(paragraphs))  # topics share paragraphs, and a repeat is easy to predict


def peer_perplexity(model: Path, text: Path, windows: int, threads: int) -> float:
    sizes = ["-c", WINDOW, "-b", WINDOW, "--chunks", windows]
    done = run(peer.tool("llama-perplexity"), "-m", model, "-f", text, "-t", threads, *sizes)
    found = re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    if found is None:
        sys.exit(f"{done.stderr[-4000:]}\nerror: llama-perplexity gave no estimate")
    return float(found[1])


def perplexity_table(results: Results) -> str:
    records = results.get("perplexity", {})
    rows = [
        [row.title, f"{r['lanec']:.3f}", f"{r['peer']:.3f}", f"{r['lanec'] / r['peer'] - 1:+.2%}", f"{r['tokens']:,}"]
        for name, row in ROWS.items()
        if (r := records.get(name))
    ]
    note = f"The text is the language reference of Python {distinct(r['python'] for r in records.values())}."
    return table(["Model", "lanec", "llama.cpp", "Difference", "Tokens"], rows, note)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(ROWS)}")
    parser.add_argument("--windows", type=positive, default=8, help=f"of {WINDOW} tokens; default: %(default)s")
    arguments = parser.parse_args()
    windows, threads = arguments.windows, arguments.threads
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "prose.txt"
        text.write_text(prose(), encoding="utf-8")
        for name in each_runnable(chosen(parser, arguments.rows, list(ROWS))):
            model = peer.model_file(ROWS[name].files[0])
            sizes = ["--window", WINDOW, "--windows", windows]
            ours = lanec("perplexity", "--weights", model, "--file", text, "--threads", threads, *sizes)
            theirs = peer_perplexity(model, text, windows, threads)
            print(f"{ROWS[name].title}: {ours['perplexity']:.4f} against {theirs:.4f}", flush=True)
            record = {"lanec": ours["perplexity"], "peer": theirs, "tokens": ours["tokens"]}
            save_result("perplexity", name, {**record, "python": platform.python_version()}, threads)


if __name__ == "__main__":
    main()
