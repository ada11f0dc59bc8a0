"""Times a Llama whose blocks stand in a run-time `if`, as more or fewer tokens take them, against the same without it.

The weights are random, in Q8_0, at the width of Llama-3.2-1B. The vocabulary is small, so the blocks are nearly all of
the work. A token's id decides, so the rows that take a block are scattered over the prompt.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import lanec

from .common import DECODE, PHASES, PREFILL, options, positive, ratios

PLAIN = 'use "llama.step"\n'
BRANCHED = """use "llama.step"
step decode(token, pos) {
  x = embed[token]
  for i in range(config.num_hidden_layers) {
    if token % 2 == 1 { x = block("model.layers.{i}", x, pos) }
  }
  return head @ rms("model.norm", x, eps)
}
"""
VOCABULARY = 512
SHARES = (1.0, 0.5, 0.125, 0.0)  # of the tokens, that take the blocks


def tokens_for(share: float, count: int) -> list[int]:
    random = np.random.default_rng(0)
    odd = random.permutation(count) < share * count
    return [int(token) for token in 2 * random.integers(0, VOCABULARY // 2, count) + odd]


def seconds(lane: lanec.Lane, share: float, prefill: int, decode: int) -> dict[str, float]:
    prompt, rest = tokens_for(share, prefill), tokens_for(share, decode)
    with lane.sequence() as sequence:
        start = time.perf_counter()
        sequence.prefill(prompt)
        middle = time.perf_counter()
        for token in rest:
            sequence.decode(token)
        return {"prefill": middle - start, "decode": time.perf_counter() - middle}


def main() -> None:
    parser = options(__doc__, trials=5)
    for name, default in {"width": 2048, "layers": 6, "prefill": PREFILL, "decode": DECODE}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--target", default="cpu")
    given = parser.parse_args()
    heads = max(4, given.width // 64)
    config = {"hidden_size": given.width, "intermediate_size": 4 * given.width, "vocab_size": VOCABULARY}
    config |= {"num_hidden_layers": given.layers, "num_attention_heads": heads, "num_key_value_heads": heads // 4}
    settings = {"quant": "q8_0", "target": given.target, "context": given.prefill + given.decode}
    lanes = []
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (("plain", PLAIN), ("branched", BRANCHED)):
            (path := Path(folder, f"{name}.step")).write_text(text)
            lanes.append(lanec.compile(path, weights="random", config=config, threads=given.threads, **settings))
        plain, branched = lanes
        for share in SHARES:
            sizes = (share, given.prefill, given.decode)
            _, *trials = [(seconds(branched, *sizes), seconds(plain, *sizes)) for _ in range(given.trials + 1)]
            for phase in PHASES:
                ours, theirs = ([trial[side][phase] for trial in trials] for side in (0, 1))
                spread = "{ratio:.2f} ({lowest:.2f} to {highest:.2f})".format(**ratios(ours, theirs))
                times = f"{1000 * median(ours):.1f} ms, {spread} of the time without `if`"
                print(f"{share:4.0%} of the tokens take the blocks, {phase}: {times}", flush=True)


if __name__ == "__main__":
    main()
