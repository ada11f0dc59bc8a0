"""Odd but legal uses of state, each with the way in which its rows must run."""

import numpy as np
from random_values import Program

APPEND, SCAN, RING, LOOP = "an append-only cache", "a recurrence", "a ring", "one position at a time"
SHAPES = {"embed": (11, 64), "wq": (64, 64), "wk": (64, 64), "wv": (64, 64)}
WEIGHTS = {
    name: (np.random.default_rng(seed).normal(size=shape) / (8 if seed else 1)).astype(np.float32)
    for seed, (name, shape) in enumerate(SHAPES.items())
}
DECLARED = "".join(f"tensor {name}{list(shape)}\n" for name, shape in SHAPES.items())
DECLARED += "fn heads(x) { return unflatten(x, [2, 32]) }\n"
KEYS = "tensor keys[context, 2, 32]; tensor values[context, 2, 32]; "
PROJECT = "q, k, v = heads(wq @ x), heads(wk @ x), heads(wv @ x); "
WRITE = "keys[pos] := k; values[pos] := v; "
ATTEND = "y = attention(q, keys, values, pos); "

# Each body makes `y` from `x`. Its classes are those of its state, in any order.
CACHES = {
    "plain": (KEYS + PROJECT + WRITE + ATTEND, [APPEND] * 2),
    "read before its write": (KEYS + PROJECT + ATTEND + WRITE, [LOOP]),
    "ring": (
        KEYS.replace("context", "8") + PROJECT + WRITE.replace("pos", "pos % 8") + ATTEND,
        [RING] * 2,
    ),
    "shared by two layers": (
        KEYS + PROJECT + WRITE + ATTEND + "y = attention(heads(wq @ flatten(y)), keys, values, pos, window = 5)",
        [APPEND] * 2,
    ),
    "rewritten by a second layer": (
        KEYS + PROJECT + WRITE + ATTEND + "keys[pos] := y; " + ATTEND,
        [APPEND, APPEND, LOOP],
    ),
    "attended at pos - 1": (KEYS + PROJECT + WRITE + "y = attention(q, keys, values, pos - 1)", [APPEND] * 2),
    "attended at pos + 1": (KEYS + PROJECT + WRITE + "y = attention(q, keys, values, pos + 1)", [APPEND] * 2),
    "attended whole": (KEYS + PROJECT + WRITE + "y = attention(q, keys, values)", [APPEND] * 2),
    "indexed at pos - 1": (KEYS + PROJECT + WRITE + ATTEND + "y = y + keys[maximum(pos - 1, 0)]", [APPEND] * 2),
    "written in two parts": (
        KEYS + PROJECT + "keys[pos, 0] := k[1]; keys[pos, 1] := k[0]; values[pos] := v; " + ATTEND,
        [APPEND] * 3,
    ),
    "with a length that is state": (
        KEYS + PROJECT + WRITE + "tensor n[]: i32; n := n + token % 2; y = attention(q, keys, values, pos, length = n)",
        [APPEND, APPEND, SCAN],
    ),
    "latent": (
        "tensor rows[context, 1, 64]; rows[pos] := (wk @ x)[none]; "
        "y = attention(stack([wq @ x, wv @ x]), rows, rows[..., :32], pos)",
        [APPEND],
    ),
    "declared flat": (
        "tensor keys[context, 64]; tensor values[context, 64]; keys[pos] := wk @ x; values[pos] := wv @ x; "
        "y = attention(heads(wq @ x), heads(keys), heads(values), pos)",
        [APPEND] * 2,
    ),
}
OTHER_STATE = {
    "swapped": ("tensor a[64]; tensor b[64] = 1; old = a; a := b + x; b := old / 2; y = wq @ a + b", [SCAN]),
    "delay": ("tensor last[64]; y = wq @ (x + last); last := wk @ x", [SCAN]),
    "shift register": (
        "tensor recent[64, 4]; recent := concat([recent[:, 1:], (wk @ x)[:, none]]); y = wq @ sum(recent)",
        [SCAN],
    ),
    "counter": ("tensor n[]: i32; n := n + 1 + token % 2; y = wq @ x * n", [SCAN]),
    "moving scatter": (
        "tensor s[4200]; s[arange(4096) + pos] := repeat(x, 64); tensor t[4200]; "
        "t[arange(4096) + pos] := repeat(x, 64); y = s[:64]",
        [SCAN] * 2,
    ),
    "through a matmul": ("tensor h[64]; h := tanh(wq @ h + wk @ x); y = wv @ h", [LOOP]),
    "feedback from the last layer": (
        "tensor top[64]; x = x + top; " + KEYS + PROJECT + WRITE + ATTEND + "top := tanh(wv @ flatten(y))",
        [LOOP],
    ),
    "returned": ("tensor y[64]; y := y / 2 + wq @ x", [SCAN]),
    "returned from before its write": ("tensor s[64]; y = s; s := s / 2 + wq @ x", [SCAN]),
    "failing assert": (
        KEYS + PROJECT + WRITE + ATTEND + 'tensor n[]: i32; n := n + 1; assert n < 20, "the twentieth fails"',
        [APPEND, APPEND, SCAN],
    ),
}


def program_of(bodies, more=""):
    text = DECLARED + more
    for number, body in enumerate(bodies):
        statements = body.replace("; ", "\n")
        text += f"layer case{number}(name, x, token, pos) {{\n{statements}\nreturn y\n}}\n"
    calls = ", ".join(f'case{number}("case{number}", embed[token], token, pos)' for number in range(len(bodies)))
    return Program(70, f"{text}step decode(token, pos) {{ return {calls} }}\n", WEIGHTS, tokens=[3, 1, 4, 10, 5] * 8)
