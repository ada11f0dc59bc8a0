"""Operators, indexing and the built-ins, on tensors of fixed shape."""

import math

import ml_dtypes
import numpy as np
from case_kit import expressions, normal

x, y, cube = normal("x", 3, 10), normal("y", 10), normal("cube", 2, 3, 4)
block = normal("block", 3, 4, 5, 2)
i, j = np.array([-7, -1, 0, 3, 8, 9]), np.array([2, -3, 5, -2, 4, 9])
ids, pairs = np.array([2, 0, 2, 1]), np.array([[1, 0], [2, 2]])
halves = np.array([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.7, -2.7])
ties = np.array([[1.0, 3, 3, -1, 3], [2, 2, 0, 5, 2]])
w, experts, v = normal("w", 7, 10), normal("experts", 3, 5, 10), normal("v", 3)
erf = np.vectorize(math.erf)


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def rms_norm(x, eps, axis=-1):
    return x / np.sqrt((x**2).mean(axis, keepdims=True) + eps)


def layer_norm(x, eps, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps)


# fmt: off
CASES = [
    expressions("arithmetic", {
        "x + y": x + y, "x - 2 * y": x - 2 * y, "-x / y": -x / y, "+x": x, "x // 0.3": x // 0.3, "x % -0.75": x % -0.75,
        "x ** 2": x**2, "x ** 3": x**3, "x ** 7": x**7, "x ** 0": x**0, "x ** -1": 1 / x, "2 ** x": 2**x,
        "abs(x) ** y": abs(x) ** y, "-x ** 2": -(x**2), "x[0, :3] * [1, 2, 0.5]": x[0, :3] * [1, 2, 0.5],
    }, x=x, y=y),
    expressions("integer arithmetic", {
        "i + j": i + j, "i * j - 1": i * j - 1, "i // j": i // j, "i % j": i % j, "i // -2": i // -2, "i % 4": i % 4,
        "i / j": i / j, "i * 0.5": i * 0.5, "i ** 2": i**2, "i ** 2.0": i**2.0, "2 ** abs(i)": 2 ** abs(i),
        "j ** -1": 1 / j, "-i": -i, "minimum(i, j)": np.minimum(i, j), "maximum(i, 0.5)": np.maximum(i, 0.5),
        "floor(i)": i,
    }, i=i, j=j),
    expressions("i32 wraps", {
        "n + 1": -(2**31), "n * 2": -2, "-n - 2": 2**31 - 1, "n * 2654435761": -506952113, "sum(stack([n, n, 3]))": 1,
    }, n=2**31 - 1),
    expressions("comparisons and logic", {
        "i < j": i < j, "i <= j": i <= j, "i > j": i > j, "i >= 0.5": i >= 0.5, "i == j": i == j, "i != j": i != j,
        "i > 0 and j > 0": (i > 0) & (j > 0), "i > 0 or j > 0": (i > 0) | (j > 0), "not i > 0": i <= 0, "not i": i == 0,
        "i > 0 and true": i > 0, "true and i > 0": i > 0, "false and missing": False, "true or missing": True,
        "(i > 0) + (j > 0)": (i > 0) * 1 + (j > 0), "-(i > 0)": -1 * (i > 0), "(i > 0) * 0.5": (i > 0) * 0.5,
        "(i > 0) == (j > 0)": (i > 0) == (j > 0), "i in [3, -1]": np.isin(i, [3, -1]), "i not in [0]": i != 0,
        "where(i > j, i, 0.5)": np.where(i > j, i, 0.5), "where(i, 1, 2)": np.where(i, 1, 2), "i == none": False,
    }, i=i, j=j),
    expressions("elementwise", {
        "exp(x)": np.exp(x), "log(abs(x))": np.log(abs(x)), "log1p(abs(x))": np.log1p(abs(x)),
        "sqrt(abs(x))": np.sqrt(abs(x)), "rsqrt(abs(x))": abs(x) ** -0.5, "sin(x)": np.sin(x), "cos(x)": np.cos(x),
        "tanh(x)": np.tanh(x), "erf(x)": erf(x), "minimum(x, y)": np.minimum(x, y), "maximum(x, 0)": np.maximum(x, 0),
        "clamp(x, -0.5, 1)": np.clip(x, -0.5, 1), "clamp(x, high = 0)": np.minimum(x, 0),
        "where(y > 0, x, y)": np.where(y > 0, x, y),
    }, x=x, y=y),
    expressions("rounding", {
        "floor(h)": np.floor(h := halves), "ceil(h)": np.ceil(h), "round(h)": [-2.0, -2, 0, 0, 2, 2, 3, -3],
        "i32(h)": [-2, -1, 0, 0, 1, 2, 2, -2], "f32(i32(h))": np.trunc(h), "i32(h > 0)": (h > 0) * 1,
        "f16(x)": x.astype(np.float16).astype(float), "bf16(x)": x.astype(ml_dtypes.bfloat16).astype(float),
    }, h=halves, x=x),
    expressions("activations", {
        "sigmoid(x)": 1 / (1 + np.exp(-x)), "silu(x)": x / (1 + np.exp(-x)), "relu(x)": x * (x > 0),
        "gelu(x)": x * (1 + erf(x / 2**0.5)) / 2, "softplus(x)": np.log(1 + np.exp(x)),
        "gelu_tanh(x)": x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    }, x=x),
    expressions("activations far from zero", {
        "gelu_tanh(x)": (ramp := [12.0, 100, 0, 70000, 3e38, 0]), "gelu(x)": ramp, "silu(x[1:])": ramp[1:],
        "softplus(x[1:])": ramp[1:], "tanh(x)": [1.0, 1, -1, 1, 1, -1], "sigmoid(x[1:])": [1.0, 0, 1, 1, 0],
        "rms_norm(x[3:4], 1e-6)": [1.0], "softmax(x[:4])": [0.0, 0, 0, 1],
    }, x=[12.0, 100, -200, 70000, 3e38, -3e38]),
    expressions("reductions", {
        "sum(c)": (c := cube).sum(-1), "sum(c, axis = 0)": c.sum(0), "mean(c, 1)": c.mean(1), "max(c)": c.max(-1),
        "min(c, axis = -2, keepdims = true)": c.min(-2, keepdims=True), "argmax(c, axis = 1)": c.argmax(1),
        "sum(c, axis = [0, 2])": c.sum((0, 2)), "mean(c, axis = none)": c.mean(), "sum(c > 0)": (c > 0).sum(-1),
        "mean(i)": i.mean(), "max(i)": 9, "argmax(ties)": [1, 3], "sum(c[0, 0, 0])": c[0, 0, 0],
        "cumsum(c)": c.cumsum(-1), "cumsum(c, axis = 0)": c.cumsum(0), "cumsum(i > 0)": (i > 0).cumsum(),
    }, c=cube, i=i, ties=ties),
    expressions("softmax and norms", {
        "softmax(x)": softmax(x), "softmax(x, axis = 0)": softmax(x, 0),
        "softmax(masked)": [[0.0, 0, 0], [0.5, 0, 0.5]], "rms_norm(x, 0.1)": rms_norm(x, 0.1),
        "rms_norm(x, 0.1, axis = 0)": rms_norm(x, 0.1, 0), "layer_norm(x, 0.1)": layer_norm(x, 0.1),
        "layer_norm(x, eps = 0.1, axis = 0)": layer_norm(x, 0.1, 0),
    }, x=x, masked=[[-np.inf] * 3, [-1e30, -np.inf, -1e30]]),
    expressions("matmuls with weights", {
        "w @ y": w @ y, "matvec(w, x)": x @ w.T, "x @ transpose(w)": x @ w.T, "(w @ y) @ w": (w @ y) @ w,
        "vecmat(x[:, :7], w)": x[:, :7] @ w, "w @ transpose(x)": w @ x.T, "experts @ y": experts @ y,
        "matvec(experts, x)": np.einsum("enk,ek->en", experts, x), "matvec(experts[ids], y)": experts[ids] @ y,
        "experts[ids[0]] @ y": experts[2] @ y, "w[0] @ y": w[0] @ y, "y @ w[1]": w[1] @ y, "w[2:5] @ y": w[2:5] @ y,
    }, weights={"w": w, "experts": experts}, x=x, y=y, ids=ids),
    expressions("matmuls of activations", {
        "y @ y": y @ y, "x @ y": x @ y, "v @ x": v @ x, "c @ transpose(c)": c @ c.swapaxes(1, 2), "v @ c": v @ c,
        "transpose(x) @ c": x.T @ c, "vecmat(c[:, :, 0], c)": np.einsum("bk,bkn->bn", c[:, :, 0], c),
        "outer(v, y)": np.outer(v, y), "outer(x, v)": x[:, :, None] * v, "i @ i": i @ i, "(y > 0) @ y": y[y > 0].sum(),
    }, x=x, y=y, v=v, c=cube, i=i),
    expressions("shapes", {
        "reshape(c, [4, 6])": c.reshape(4, 6), "reshape(c, [-1, 2])": c.reshape(-1, 2), "flatten(c)": c.reshape(2, 12),
        "unflatten(x, [2, 5])": x.reshape(3, 2, 5), "unflatten(x, [-1, 2])": x.reshape(3, 5, 2),
        "transpose(c)": c.swapaxes(1, 2), "transpose(c, 0, 2)": c.swapaxes(0, 2),
        "flatten(transpose(c, a = 0, b = 1))": c.swapaxes(0, 1).reshape(3, 8),
        "repeat(x, 2)": x.repeat(2, -1), "repeat(c, 3, axis = 1)": c.repeat(3, 1),
    }, x=x, c=cube),
    expressions("joining and splitting", {
        "concat([x, x[:, :2]])": np.hstack([x, x[:, :2]]), "concat([x, y[none]], axis = 0)": np.vstack([x, y]),
        "concat([i, y, [7]])": [*i, *y, 7], "concat([y[:0], y])": y, "stack([y, -y])": [y, -y],
        "stack([x, x * 2], axis = -1)": np.stack([x, x * 2], -1), "stack([y[0], 2])": [y[0], 2],
        "split(x, 2)[1]": x[:, 5:], "split(x, [1, 6, 3])[1]": x[:, 1:7], "split(x, 3, axis = 0)[2]": x[2:],
    }, x=x, y=y, i=i),
    expressions("making", {
        "arange(4)": [0, 1, 2, 3], "arange(2, 9, 3) + n": [5, 8, 11], "arange(3, -1, -2)": [3, 1],
        "arange(0, 1, 0.25)": [0, 0.25, 0.5, 0.75], "zeros([2, 3])": np.zeros((2, 3)), "ones([2]) * n": [3.0, 3],
        "zeros([])": 0.0, "f32([[1, 2], [3, 4]])": [[1.0, 2], [3, 4]], "i32(range(3))": [0, 1, 2],
        "len(zeros([5, 2]))": 5, "[10, 20, 30, 40][n]": 40, "pi": np.pi, "-inf": -np.inf, "n": 3,
    }, n=3),
    expressions("compile-time indices", {
        "b[1]": (b := block)[1], "b[-1, 2]": b[-1, 2], "b[:, 1:3]": b[:, 1:3], "b[..., 0]": b[..., 0],
        "b[::-1, ::2, 4:0:-3]": b[::-1, ::2, 4:0:-3], "b[none, 0, ..., none]": b[None, 0, ..., None],
        "b[-2:, :-1, 3:99]": b[-2:, :-1, 3:99], "b[2, 3, 4, 1]": b[2, 3, 4, 1], "b[[2, -3]]": b[[2, -3]],
        "b[:, [0, 1], [4, -1]]": b[:, [0, 1], [4, -1]],
    }, b=block),
    expressions("run-time indices", {
        "b[n]": b[1], "b[ids]": b[ids], "b[pairs]": b[pairs], "b[:, ids]": b[:, ids], "b[..., n]": b[..., 1],
        "b[ids, ids]": b[ids, ids], "b[ids[:, none], ids]": b[ids[:, None], ids], "b[n, :, ids]": b[1, :, ids],
        "b[0, :, ids]": b[0, :, ids], "b[:, ids, none, ids]": b[:, ids, None, ids], "b[1:, 2, ids]": b[1:, 2, ids],
        "b[:, n, :, n]": b[:, 1, :, 1], "ids[ids]": ids[ids], "w[ids]": w[ids], "w[n + 1, ids]": w[2, ids],
        "w[:, n]": w[:, 1],
    }, weights={"w": w}, b=block, ids=ids, pairs=pairs, n=1),
    expressions("top_k and take_along", {
        "top_k(x, 3)[0]": -np.sort(-x)[:, :3], "top_k(x, 3)[1]": np.argsort(-x)[:, :3],
        "top_k(ties, 4)[1]": [[1, 2, 4, 0], [3, 0, 1, 4]], "top_k(x, 2, axis = 0)[0]": -np.sort(-x, 0)[:2],
        "top_k(ids, 4)[1]": [0, 2, 3, 1], "take_along(ties, pairs)": np.take_along_axis(ties, pairs, -1),
        "take_along(x[:, :2], pairs, axis = 0)": np.take_along_axis(x[:, :2], pairs, 0),
        "take_along(x, ids)": x[:, ids], "take_along(x[0], pairs)": x[0][pairs],
    }, x=x, ties=ties, ids=ids, pairs=pairs),
    expressions("rfft", {
        "rfft(x)[0]": np.fft.rfft(x).real, "rfft(x)[1]": np.fft.rfft(x).imag,
        "rfft(x[0, :7])[1]": np.fft.rfft(x[0, :7]).imag, "rfft(x[:, :8])[0]": np.fft.rfft(x[:, :8]).real,
        "rfft(x, axis = 0)[1]": np.fft.rfft(x, axis=0).imag,
    }, x=x),
    expressions("constants", {
        "y * -exp(w[0])": y * -np.exp(w[0]), "table[n]": [3, 4, 5], "sum(w) + n": w.sum(-1) + 1, "w": w,
        "filled": [[1.0, 2]] * 3, "(w * 2) @ y": 2 * w @ y, "doubled[n]": 2 * w[1],
    }, weights={"w": w, "table": np.arange(6).reshape(2, 3)}, y=y, n=1,
       above="tensor filled[3, 2] = [1, 2]\ndoubled = w * 2"),
]
# fmt: on
