"""Holds each decoder's golden, run as an embedder, against the mean of transformers' last hidden states.

python -m bench.decoder_states [CASE ...]
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

import lanec
from lanec.tools.reference import Transformers

GOLDENS = Path(__file__).parents[1] / "tests" / "programs" / "goldens"
TOKENS, TOLERANCE = [3, 17, 5, 11, 23, 8, 13, 2, 19, 7], 1e-4


def main() -> None:
    folders = {path.parent.name: json.loads(path.read_text()) for path in sorted(GOLDENS.glob("*/config.json"))[::-1]}
    known, failed = importlib.import_module("transformers").CONFIG_MAPPING, []
    firsts = {config["model_type"]: case for case, config in folders.items() if config["model_type"] in known}
    for case in sys.argv[1:] or sorted(firsts.values()):
        pooled = {"pooling.mode": "mean"}
        lane = lanec.compile(weights=GOLDENS / case, target="numpy", cache="f32", context=32, config=pooled)
        states = Transformers(lane.model.checkpoint, folders[case], gives="states").logits(TOKENS)
        difference = np.abs(lane.embed([TOKENS])[0] - states.mean(0)).max()
        print(f"{case}: {difference:.1e}", flush=True)
        failed += [case] * bool(difference > TOLERANCE)
    if failed:
        raise SystemExit(f"error: these differ from transformers: {', '.join(failed)}")


if __name__ == "__main__":
    main()
