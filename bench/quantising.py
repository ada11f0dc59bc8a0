"""Races `--quant` against llama-quantize, from one 16-bit GGUF file and with the same threads.

lanec's time is a whole start, from the file to a lane. Only its C libraries are in the build cache beforehand.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from . import peer
from .common import options, ratios, run

START = (
    "import lanec, sys; lanec.compile(weights=sys.argv[1], quant=sys.argv[2], threads=int(sys.argv[3]), target='cpu')"
)


def seconds(*command: object) -> float:
    began = time.perf_counter()
    run(*command)
    return time.perf_counter() - began


def main() -> None:
    parser = options(__doc__, trials=3)
    parser.add_argument("--weights", type=Path, help="default: Granite 1B-A400M in bf16")
    parser.add_argument("--quant", default="q4_k", help="default: %(default)s")
    arguments = parser.parse_args()
    model, quant, threads = arguments.weights or peer.model_file("granite-bf16"), arguments.quant, arguments.threads
    ours, theirs = [], []
    with tempfile.TemporaryDirectory(dir=peer.HOME) as folder:
        os.environ["LANEC_CACHE"] = folder
        for _ in range(1 + arguments.trials):
            for path in Path(folder).glob("lanec-*"):
                if ".so" not in path.suffixes:
                    path.unlink()
            ours.append(seconds(sys.executable, "-c", START, model, quant, threads))
            if len(ours) > 1:
                made = Path(folder, "made.gguf")
                theirs.append(seconds(peer.tool("llama-quantize"), "--pure", model, made, quant.upper(), threads))
    ratio = "{ratio:.2f}x as fast ({lowest:.2f} to {highest:.2f})".format(**ratios(theirs, ours[1:]))
    print(f"{quant}: lanec {median(ours[1:]):.1f} s, llama-quantize {median(theirs):.1f} s: {ratio}")
    print(f"lanec's first start, which also built its C libraries: {ours[0]:.1f} s")


if __name__ == "__main__":
    main()
