"""`attention` and `rope`."""

import numpy as np
from case_kit import Call, Case, expressions, normal, over_rows

q, keys, values = normal("q", 7, 4, 8), normal("keys", 7, 2, 8), normal("values", 7, 2, 6)
sink, bias, freqs = normal("sink", 4), normal("bias", 4, 7), np.array([1.0, 0.5, 0.25, 0.125])
latent = normal("latent", 5, 10)


def attention(q, keys, values, pos=None, scale=None, window=None, score=None, length=None, sink=None):
    """One pair at a time, as the language's manual says it."""
    if q.ndim == 2:
        return attention(q[None], keys, values, pos, scale, window, score, length, sink)[0]
    out = np.zeros((*q.shape[:2], values.shape[2]))
    for row, head in np.ndindex(q.shape[:2]):
        at = row if pos is None else np.broadcast_to(pos, len(q))[row]
        group = head // (q.shape[1] // keys.shape[1])
        total = 0 if sink is None else np.exp(sink[head])
        for key in range(len(keys) if length is None else min(length, len(keys))):
            if (pos is None or key <= at) and (window is None or abs(at - key) < window):
                s = q[row, head] @ keys[key, group] * (scale or q.shape[2] ** -0.5)
                weight = np.exp(score(s, head, at, key) if score else s)
                total += weight
                out[row, head] += weight * values[key, group]
        out[row, head] /= total or 1
    return out


def rope(x, pos, freqs, interleaved=False):
    """As a product of complex numbers."""
    n, out = freqs.shape[-1], x.copy()
    first, second = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * np.asarray(pos)[..., None] * freqs)[..., None, :]
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def one(**options):
    return attention(q[0], keys, values, **options)


def cached_calls(**options):
    return [
        Call("next", [q[at], keys[at], values[at], at], [attention(q[at], keys, values, at, **options)])
        for at in range(len(q))
    ]


CACHED = """
    tensor keys[context, 2, 8]
    tensor values[context, 2, 6]
    fn alibi(s, head, query_pos, key_pos) {{ return s - (query_pos - key_pos) * 0.5 ** (head + 1) }}
    step next(q[4, 8]: f32, k[2, 8]: f32, v[2, 6]: f32, pos) {{
      keys[pos] := k
      values[pos] := v
      return attention(q, keys, values, pos, {options})
    }}
    step chunk(q[T, 4, 8]: f32, k[T, 2, 8]: f32, v[T, 2, 6]: f32, pos) {{
      at = pos + arange(T)
      keys[at] := k
      values[at] := v
      return attention(q, keys, values, at, {options})
    }}
"""
SCORES = """
    fn capped(s, head, query_pos, key_pos) { return 2 * tanh(s / 2) }
    fn biased(s, head, query_pos, key_pos) { return s + bias[head, query_pos - key_pos] }
    fn by_row(s, head, query_pos, key_pos) { return s * bias[head][key_pos] + bias[0, 1] }
    fn strided(s, head, query_pos, key_pos) { return where(key_pos % 2 == 0, s, -inf) }
    fn blind(s, head, query_pos, key_pos) { return -inf }
    fn flat(s, head, query_pos, key_pos) { return 0 }
    fn shifted_by(n) {
      fn shifted(s, head, query_pos, key_pos) { return s * (key_pos + n) / 8 }
      return shifted
    }
"""
YARN_SCALE = 0.11472

# fmt: off
CASES = [
    expressions("attention options", {
        "attention(q, k, v, n)": one(pos=3), "attention(q, k, v)": one(), "attention(q, k, v, 0)": one(pos=0),
        "attention(q, k, v, n, scale = 0.7)": one(pos=3, scale=0.7), "attention(q, k, v, n + 9)": one(pos=12),
        "attention(q, k, v, n, scale = n / 4)": one(pos=3, scale=0.75), "attention(q, k, v, -n)": np.zeros((4, 6)),
        "attention(q, k, v, n, window = 2)": one(pos=3, window=2), "attention(q, k, v, length = n)": one(length=3),
        "attention(q, k, v, length = n - 3)": np.zeros((4, 6)),
        "attention(q, k, v, n, sink = s)": one(pos=3, sink=sink),
        "attention(q, k, v, n + 9, window = 2)": np.zeros((4, 6)),
        "attention(q, k, v, 1, ahead = n)": one(pos=4), "attention(q, k, v, 1, length = 3, ahead = n)": one(pos=2),
        "attention(q, k, v, n, window = 3, ahead = 1)": one(pos=4, window=4),
    }, q=q[0], k=keys, v=values, s=sink, n=3),
    expressions("score functions", {
        "attention(q, k, v, n, score = capped)": one(pos=5, score=lambda s, *_: 2 * np.tanh(s / 2)),
        "attention(q, k, v, n, score = biased)": one(pos=5, score=lambda s, h, at, key: s + bias[h, at - key]),
        "attention(q, k, v, score = by_row)": one(score=lambda s, h, at, key: s * bias[h, key] + bias[0, 1]),
        "attention(q, k, v, n, score = strided)": one(pos=5, score=lambda s, h, at, key: -np.inf if key % 2 else s),
        "attention(q, k, v, n, score = blind)": np.zeros((4, 6)),
        "attention(q, k, v, n, score = flat)": values[:6].mean(0).repeat(2, 0),
        "attention(q, k, v, score = shifted_by(n))": one(score=lambda s, h, at, key: s * (key + 5) / 8),
    }, weights={"bias": bias}, above=SCORES, q=q[0], k=keys, v=values, n=5),
    over_rows("attention across rows", lambda q, k, v: {
        "attention(q, k, v)": attention(q, k, v), "attention(q, k, v, window = 2)": attention(q, k, v, window=2),
        "attention(q, k, v, arange(T))": attention(q, k, v, np.arange(len(q))),
        "attention(q[-1], k, v, length = T - 1)": attention(q[-1], k, v, length=len(q) - 1),
        "attention(q, stored, stored)": attention(q, keys, keys),
    }, counts=(1, 3, 7), weights={"stored": keys}, q=q, k=keys, v=values),
    expressions("a window of 2 with equal scores", {
        "attention(zeros([4, 1, 1]), v, v, arange(4), window = 2)[:, 0, 0]": [1, 1.5, 3, 6],
    }, v=np.reshape([1.0, 2, 4, 8], (4, 1, 1))),
    expressions("a block of keys that is wholly masked", {
        "attention(zeros([1, 1]), v, v, score = last_two)": [[198.5]],
    }, above="fn last_two(s, head, query_pos, key_pos) { return where(key_pos < 198, -inf, s) }",
       v=np.arange(200.0).reshape(200, 1, 1)),
    Case("a cache", CACHED.format(options=""), cached_calls()),
    Case("a cache with a window and a score", CACHED.format(options="window = 3, score = alibi"),
         cached_calls(window=3, score=lambda s, h, at, key: s - (at - key) * 0.5 ** (h + 1))),
    Case("a cache filled in chunks", CACHED.format(options=""), [
        Call("chunk", [q[a:b], keys[a:b], values[a:b], a], [attention(q[a:b], keys, values, np.arange(a, b))])
        for a, b in [(0, 3), (3, 4), (4, 7)]
    ]),
    Case("a latent cache with YaRN's scale", """
        tensor latent[context, 1, 10]
        scale = 192 ** -0.5 * (0.1 * 0.707 * log(40) + 1) ** 2
        step next(q[4, 10]: f32, row[10]: f32, pos) {
          latent[pos] := row
          return attention(q, latent, latent[..., :6], pos, scale = round(scale * 1e5) / 1e5)
        }
    """, [
        Call("next", [latent[1:], latent[at], at],
             [attention(latent[1:], latent[:, None], latent[:, None, :6], at, YARN_SCALE)])
        for at in range(5)
    ]),
    Case("cross-attention keeps its source's length", """
        tensor keys[context, 2, 8]
        tensor seen[]: i32
        step encode(k[T, 2, 8]: f32) {
          keys[:T] := k
          seen := T
        }
        step ask(q[4, 8]: f32) { return attention(q, keys, keys, length = seen) }
    """, [
        Call("ask", [q[0]], [np.zeros((4, 8))]),
        Call("encode", [keys]), Call("ask", [q[0]], [attention(q[0], keys, keys)]),
        Call("encode", [keys[4:]]), Call("ask", [q[0]], [attention(q[0], keys[4:], keys[4:])]),
    ]),
    Case("a score that indexes outside its table", """
        tensor table[3] = [0, 0, 0]
        fn biased(s, head, query_pos, key_pos) { return s + table[query_pos - key_pos] }
        step run(pos) { return attention(zeros([1, 1]), ones([8, 1, 1]), ones([8, 1, 1]), pos, score = biased) }
    """, [Call("run", [2], [[[1.0]]]), Call("run", [3], fails="outside `table`")]),
    expressions("rope", {
        "rope(x, n, f)": rope(q[0], 5, freqs), "rope(x, n, f, interleaved = true)": rope(q[0], 5, freqs, True),
        "rope(x, n, f[:3])": rope(q[0], 5, freqs[:3]), "rope(x, n, f[:2], true)": rope(q[0], 5, freqs[:2], True),
        "rope(x, -3, [1, 0.5])": rope(q[0], -3, freqs[:2]), "rope(x, n, f / n)": rope(q[0], 1, freqs),
    }, weights={"f": freqs}, x=q[0], n=5),
    over_rows("rope across rows", lambda x, pos: {
        "rope(x, pos, f)": rope(x, pos, freqs), "rope(x, 2, f[:1], interleaved = true)": rope(x, 2, freqs[:1], True),
        "rope(x, 1, pos[:, none] * f)": rope(x, pos, freqs),
        "rope(x[:, :, none], pos, f)": rope(x, pos, freqs)[:, :, None],
    }, weights={"f": freqs}, x=q, pos=[3, 0, 9, 4, 4]),
]
# fmt: on
