"""Steps whose parameters have a run-time row count."""

import numpy as np
from case_kit import Call, Case, normal, over_rows
from cases_built_ins import layer_norm, softmax

x, y, w = normal("x", 12, 6), normal("y", 12), normal("w", 12, 6)
experts = normal("experts", 4, 3, 6)
ids = np.array([3, 0, 3, 1, 2, 0, 1, 1, 2, 3, 0, 2])


def routed(x):
    scores = x @ w[:4].T
    chosen = np.argsort(-scores)[:, :2]
    gates = softmax(np.take_along_axis(scores, chosen, -1))
    return np.einsum("te,tenk,tk->tn", gates, experts[chosen], x)


# fmt: off
CASES = [
    over_rows("row count arithmetic", lambda y: {
        "T": (T := len(y)), "T * 2 + 1": T * 2 + 1, "T // 4": T // 4, "T % 2": T % 2, "T * T": T * T, "T / 2": T / 2,
        "10 // T": 10 // T, "-T": -T, "T > 1": T > 1, "T == 2": T == 2, "minimum(T, 3)": min(T, 3), "sqrt(T)": T**0.5,
        "y.shape[0]": T, "len(y)": T, "y / T": y / T, "arange(T)": np.arange(T), "arange(T // 2)": np.arange(T // 2),
        "arange(1, T, 2)": np.arange(1, T, 2), "arange(T - 1, -1, -1)": np.arange(T)[::-1],
        "zeros([T, 2])": np.zeros((T, 2)), "ones([2 * T])": np.ones(2 * T),
    }, y=y),
    over_rows("work on each row", lambda x, y, ids: {
        "x * y[:, none] + w[0]": x * y[:, None] + w[0], "matvec(w, x)": x @ w.T, "x @ w[:6]": x @ w[:6],
        "x @ w[0]": x @ w[0], "w[ids]": w[ids], "softmax(x)": softmax(x), "layer_norm(x, 0.1)": layer_norm(x, 0.1),
        "x[:, 1::2]": x[:, 1::2], "concat([x, y[:, none]])": np.c_[x, y], "outer(y, w[0])": np.outer(y, w[0]),
        "take_along(x, ids[:, none])": x[np.arange(len(x)), ids][:, None], "argmax(x)": x.argmax(-1),
        "x[arange(T), ids]": x[np.arange(len(x)), ids], "rfft(x)[1]": np.fft.rfft(x).imag, "cumsum(x)": x.cumsum(-1),
    }, weights={"w": w}, x=x, y=y, ids=ids),
    over_rows("routed experts over rows", lambda x: {"route(x)": routed(x)}, weights={"w": w, "experts": experts}, x=x,
        above="""fn route(x) {
          scores, ids = top_k(matvec(w[:4], x), 2)
          return vecmat(softmax(scores), matvec(experts[ids], x[:, none]))
        }"""),
    over_rows("reductions across rows", lambda x, y: {
        "sum(x, axis = 0)": x.sum(0), "mean(x, axis = 0)": x.mean(0), "max(y)": y.max(), "argmax(x, 0)": x.argmax(0),
        "x - min(x, 0, keepdims = true)": x - x.min(0), "cumsum(x, axis = 0)": x.cumsum(0), "softmax(y)": softmax(y),
        "y @ x": y @ x, "y @ y": y @ y, "vecmat(y, x)": y @ x, "sum(x[1:], axis = 0)": x[1:].sum(0),
        "top_k(y, 1)[0]": [y.max()], "layer_norm(x, 0.1, axis = 0)": layer_norm(x, 0.1, 0),
    }, x=x, y=y),
    over_rows("indexing rows", lambda x: {
        "x[0]": x[0], "x[-1]": x[-1], "x[T - 1]": x[-1], "x[T // 2, 1]": x[len(x) // 2, 1], "x[1:]": x[1:],
        "x[:-1]": x[:-1], "x[:3]": x[:3], "x[-3:]": x[-3:], "x[2:4]": x[2:4], "x[::2]": x[::2], "x[::-1]": x[::-1],
        "x[3::-2]": x[3::-2], "x[T // 2:]": x[len(x) // 2 :], "x[n]": x[0], "x[[0, -1]]": x[[0, -1]],
        "x[arange(T) // 2]": x[np.arange(len(x)) // 2], "x + w[:T]": x + w[: len(x)], "x[1:] - x[:-1]": x[1:] - x[:-1],
        "w[T - 1]": w[len(x) - 1], "w[T:T + 2, 0]": w[len(x) : len(x) + 2, 0],
    }, weights={"w": w}, fixed={"n": 0}, x=x),
    over_rows("joining rows", lambda x: {
        "concat([w[:2], x], axis = 0)": np.r_[w[:2], x], "concat([x, x], axis = 0)": np.r_[x, x],
        "concat([w[:3], x], axis = 0)[-3:]": np.r_[w[:3], x][-3:], "concat([x[:2], x[2:]], axis = 0) + x": 2 * x,
        "concat([zeros([1, 6]), x[:-1]], axis = 0) + x": np.r_[np.zeros((1, 6)), x[:-1]] + x,
        "repeat(x, 2, axis = 0)": x.repeat(2, 0), "repeat(w[:1], T, axis = 0)": w[:1].repeat(len(x), 0),
        "stack([x, -x], axis = 1)": np.stack([x, -x], 1), "flatten(x)": x.ravel(),
        "reshape(x, [T, -1, 2])": x.reshape(-1, 3, 2), "reshape(x, [3 * T, 2])": x.reshape(-1, 2),
    }, weights={"w": w}, x=x),
    over_rows("frames of rows", lambda x, y: {
        "reshape(y, [T // 4, 4])": y.reshape(-1, 4), "reshape(x, [-1, 12])": x.reshape(-1, 12),
        "flatten(unflatten(y, [T // 4, 4]) * 2) + y": 3 * y, "x[::2] + x[1::2]": x[::2] + x[1::2],
        "split(x, 2, axis = 0)[1]": x[len(x) // 2 :],
        "matvec(w[:, :4], reshape(y, [-1, 4]))": y.reshape(-1, 4) @ w[:, :4].T,
        "y[arange(T // 2 - 1)[:, none] * 2 + arange(4)]": np.lib.stride_tricks.sliding_window_view(y, 4)[::2],
    }, counts=(4, 12), weights={"w": w}, x=x, y=y),
    Case("two row counts", "step run(a[T]: f32, b[S], c[T // 2]) { return a * S, sum(b) + T, concat([b, c]) }\n", [
        Call("run", [[1.0, 2], [3, 4, 5], [9]], [[3.0, 6], 14, [3, 4, 5, 9]]),
        Call("run", [[1.0, 2, 3, 4], [7], [8, 9]], [[1.0, 2, 3, 4], 11, [7, 8, 9]]),
    ]),
    Case("rows that do not fit", """
        step frames(x[T]) { return reshape(x, [T // 4, 4]) }
        step third(x[T]) { return x[2] }
        step pick(x[T], n) { return x[n] }
        step best(x[T]) { return top_k(x, 2)[1] }
        step even(x[T]) {
          assert T % 2 == 0, "an odd count"
          return T
        }
    """, [
        Call("frames", [[1, 2, 3, 4, 5]], fails="the rows do not fit"),
        Call("frames", [[1, 2, 3, 4]], [[[1, 2, 3, 4]]]),
        Call("third", [[1, 2]], fails="index 2 is outside `x`"), Call("third", [[1, 2, 3]], [3]),
        Call("pick", [[1, 2], 2], fails="`x`"), Call("pick", [[1, 2], -1], fails="`x`"), Call("pick", [[1, 2], 1], [2]),
        Call("best", [[1]], fails="top 2"), Call("best", [[1, 5, 3]], [[1, 2]]),
        Call("even", [[1]], fails="an odd count"), Call("even", [[1, 1]], [2]),
    ]),
]
# fmt: on
