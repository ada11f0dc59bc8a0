"""Programs with run-time branches, for the tests of each target."""

import numpy as np
from case_kit import normal
from random_values import Program

ROUTED = (1, 2, 5, 6)
WIDTH = 32
TEXT = f"""
tensor table[8, {WIDTH}]
tensor q[{WIDTH}, {WIDTH}]
tensor k[{WIDTH}, {WIDTH}]
tensor o[{WIDTH}, {WIDTH}]
step decode(token, pos) {{
  x = table[token]
  tensor keys[context, 1, {WIDTH}]
  tensor routed[context]
  tensor total[{WIDTH}]
  fn only_routed(s, head, query_pos, key_pos) {{ return where(routed[key_pos] > 0, s, -inf) }}
  if token in {list(ROUTED)} {{
    routed[pos] := 1
    keys[pos] := k @ x
    total := total / 2 + x
    x = total + o @ attention((q @ x)[none], keys, keys, pos, score = only_routed)[0]
  }}
  return x
}}
"""


def mixture_of_depths():
    """A program, and its results for its tokens by plain NumPy, which holds only the routed tokens' keys."""
    weights = {name: (normal(name, WIDTH, WIDTH) / 6).astype(np.float32) for name in "qko"}
    weights["table"] = normal("table", 8, WIDTH).astype(np.float32)
    tokens = np.random.default_rng(0).integers(0, 8, 45).tolist()
    keys, total, results = np.zeros((0, WIDTH)), 0, []
    for token in tokens:
        x = weights["table"][token]
        if token in ROUTED:
            keys, total = np.vstack([keys, weights["k"] @ x]), total / 2 + x
            scores = np.exp(keys @ (weights["q"] @ x) / WIDTH**0.5)
            x = total + weights["o"] @ (scores @ keys / scores.sum())
        results.append(x)
    return Program(64, TEXT, weights, tokens=tokens), np.array(results)
