"""Recurrences in many spellings, each with the form that it must take in training, or why it stays a loop."""

import random

VOCAB = 13
INPUTS = """
use "nn.step"
H, K, V = 2, 4, 6
layer input(name, token, dims) {
  tensor table[13, dims[0] * dims[1]]
  return reshape(table[token], dims)
}
fn unit(x) { return x * rsqrt(sum(x * x, keepdims = true) + 1e-6) }
fn eye(n) { return f32(arange(n)[:, none] == arange(n)) }
step decode(token, pos) {
  q, p = input("q", token, [H, K]), input("p", token, [H, K])
  v, u = input("v", token, [H, V]), input("u", token, [H, V])
  k, j = unit(input("k", token, [H, K])), unit(input("j", token, [H, K]))
  g, b = -softplus(input("g", token, [H, 1])) / 8, sigmoid(input("b", token, [H, 1]))
  a = exp(g)[..., none]
  ak, av = sigmoid(3 + input("ak", token, [H, K])), exp(-softplus(input("av", token, [H, V])) / 8)
"""


def program(body, start=""):
    """`body` binds `y`. A line of it ends at `;`."""
    state = f"tensor S[H, K, V]{start}\n" if "S" in body else ""
    return INPUTS + state + body.replace("; ", "\n") + "\nreturn reshape(y, [-1])\n}\n"


READ = "; y = vecmat(q, S)"
NONE, SCALAR, DIAGONAL = "with no decay:", "with a scalar decay:", "with a diagonal decay:"
DELTA, GATED, KIMI = (form.replace(":", " and a delta rule") for form in (NONE, SCALAR, DIAGONAL))
SHIFT, ELEMENTWISE = "a shift register", "in each element"

DERIVED = {
    "linear attention": ("S := S + outer(k, v)" + READ, NONE),
    "normaliser": (
        "tensor z[H, K]; S := S + outer(exp(k), v); z := z + exp(k)"
        "; y = vecmat(exp(q), S) / sum(exp(q) * z, keepdims = true)",
        NONE,
        ELEMENTWISE,
    ),
    "retnet": ("S := (1 - 2 ** (-3 - f32(arange(H))))[:, none, none] * S + outer(k, v)" + READ, SCALAR),
    "a number": ("S := outer(k, v) + S * 0.9" + READ, SCALAR),
    "running mean": ("S := (S * f32(pos) + outer(k, v)) / f32(pos + 1)" + READ, SCALAR),
    "mean by a counter": ("tensor n[]: i32; n := n + 1; S := S + (outer(k, v) - S) / f32(n)" + READ, SCALAR, "floats"),
    "decay after the write": ("S := (S + outer(k, v)) / exp(-g)[..., none]" + READ, SCALAR),
    "gla": ("S := ak[..., none] * S + outer(k, v)" + READ, DIAGONAL),
    "decay along the values": ("S := S * av[:, none] + outer(k, v)" + READ + " + vecmat(p, S)", DIAGONAL),
    "decay along both": ("y = vecmat(p, S); S := S * outer(ak, av) + outer(k, v); y = y + vecmat(q, S)", DIAGONAL),
    "diagonal matrix": ("S := (eye(K) * ak[:, none]) @ S + k[..., none] @ v[:, none]" + READ, DIAGONAL),
    "reset": ("S := where(token == 3, 0, a * S) + outer(k, v)" + READ, SCALAR),
    "branch": (
        "if token > 4 {; S := a * S + outer(k / f32(token), b * (v - vecmat(k, S))); }" + READ,
        GATED,
    ),
    "deltanet": ("S := S - b[..., none] * outer(k, vecmat(k, S)) + b[..., none] * outer(k, v)" + READ, DELTA),
    "householder": ("S := a * (eye(K) - 2 * b[..., none] * outer(k, k)) @ S + outer(b * k, v)" + READ, GATED),
    "kimi": ("S := ak[..., none] * S; S := S + outer(k, b * (v - vecmat(k, S)))" + READ, KIMI),
    "rwkv-7": ("S := ak[..., none] * S - outer(j * ak, vecmat(j, S)) + outer(k, v)" + READ, KIMI),
    "delta product": (
        "S := a * S; for x, w in [[k, v], [j, u]] {; S := S + outer(x, b * (w - vecmat(x, S))); }" + READ,
        GATED,
    ),
    "read between writes": (
        "S := a * S + outer(k, b * (v - vecmat(k, S))); y = vecmat(q, S); S := S + outer(j, u)",
        GATED,
    ),
    "the error is read": ("e = v - vecmat(k, S); S := S + outer(k, b * e); y = e * vecmat(q, S)", DELTA),
    "read along both axes": (
        "S := a * S + outer(k, b * (v - vecmat(k, S))); y = concat([vecmat(q, S), matvec(S, u)])",
        GATED,
    ),
    "a read is the next query": ("S := ak[..., none] * S + outer(k, v); y = matvec(S, tanh(vecmat(q, S)))", DIAGONAL),
    "bonus for this token": ("y = vecmat(q, S + p[..., none] * outer(k, v)); S := a * S + outer(k, v)", SCALAR),
    "several queries": ("S := a * S + outer(k, v); y = stack([q, p, j], axis = 1) @ S", SCALAR),
    "summed over heads": ('S := a * S + outer(k, v); y = einsum("hk,hkv->v", q, S)', SCALAR),
    "rank two": ("S := a * S + stack([k, j], axis = 2) @ stack([v, u], axis = 1)" + READ, SCALAR),
    "shared keys": ("S := a * S + outer(k[0], v); y = vecmat(q[1], S)", SCALAR),
    "flat state": (
        "tensor F[H * K * V]; F := F * repeat(exp(g[:, 0]), K * V) + reshape(outer(k, v), [-1])"
        "; y = vecmat(q, reshape(F, [H, K, V]))",
        SCALAR,
    ),
    "one head": ("tensor M[V, K]; M := M - outer(M @ k[0] - v[0], k[0]) * b[0, 0]; y = M @ q[0]", DELTA),
    "a head at a time": (
        "y = []; for h in range(H) {; S[h] := a[h] * S[h] + outer(k[h], v[h] - k[h] @ S[h]); y = y + [q[h] @ S[h]]; }"
        "; y = stack(y)",
        GATED,
        GATED,
    ),
    "packed state": (
        "tensor s[2, H, K]; y = s[0] * s[1]; s[1] := ak * s[1] + k; s[0] := q",
        SHIFT,
        ELEMENTWISE,
    ),
    "more query heads": (
        "S := a * S + outer(k, v); y = vecmat(concat([q, p], axis = 0), repeat(S, 2, axis = 0))",
        SCALAR,
    ),
    "stabilised": (
        "tensor m[H, 1]; old = m; m := maximum(g + m, b)"
        "; S := exp(g + old - m)[..., none] * S + outer(k, exp(b - m) * v)" + READ,
        SCALAR,
        "`maximum`",
    ),
    "two layers": (
        "tensor M[H, V, K]; S := a * S + outer(k, v); w = unit(vecmat(q, S))"
        "; M := a * M + outer(w, j); y = vecmat(w, M)",
        SCALAR,
        SCALAR,
    ),
    "average": ("tensor h[H, K]; old = h; h := ak * h + (1 - ak) * q; y = tanh(h) * old", ELEMENTWISE),
    "average from a start": ("tensor h[H, K] = 2; h := h + 0.25 * (q - h); h := -h; y = h", ELEMENTWISE),
    "token shift": ("tensor prev[H, K]; y = q + ak * (prev - q); prev := q", SHIFT),
    "two shifts": ("tensor x1[H, K] = 1; tensor x2[H, K]; y = q * x1 + x2; x2 := x1; x1 := q", SHIFT, SHIFT),
    "earlier tokens": (
        "tensor ids[3]: i32 = [1, 2, 3]; ids := concat([token[none], ids[:-1]]); y = f32(ids) * b",
        SHIFT,
    ),
    "convolution": (
        "tensor w[H, K, 3]; tensor r[H, K, 5]; r := concat([r[..., 1:], q[..., none]]); y = sum(r[..., ::2] * w)",
        SHIFT,
    ),
    "convolution of the past": (
        "tensor w[3, K]; tensor r[3, K] = 0.5 * f32(arange(3))[:, none]"
        '; y = einsum("tc,tc->c", r, w) + q[0]; r[1:] := r[:-1]; r[0] := q[0]',
        SHIFT,
    ),
    "flat register": (
        "tensor r[3 * K]; seen = concat([r, q[0]]); r := seen[K:]; y = max(reshape(seen, [4, K]), 0)",
        SHIFT,
    ),
    "shifted keys": ("tensor prev[H, K]; S := a * S + outer(prev, v); prev := k" + READ, SCALAR, SHIFT),
}

LOOPS = {
    "squashed": ("S := tanh(S + outer(k, v))" + READ, "passes through `tanh`"),
    "clamped": ("S := a * maximum(S, -0.5) + outer(k, v)" + READ, "passes through `maximum`"),
    "read whole": ("S := a * S + outer(k, v); y = vecmat(q, tanh(S))", "passes through `tanh`"),
    "norm": ("S := a * S + outer(k, v); y = sum(S * S)", "not linear"),
    "returned": ("S := a * S + outer(k, v); y = S", "all of it"),
    "mamba": ("S := exp(-abs(outer(ak, av))) * S + outer(k, v)" + READ, "its own rate"),
    "two decays added": ("S := (ak[..., none] + av[:, none]) / 2 * S + outer(k, v)" + READ, "its own rate"),
    "a rate for each value": ("S := S + outer(k, av * (v - vecmat(k, S)))" + READ, "a rate for each value"),
    "decay across the delta rule": (
        "S := S * av[:, none] + outer(k, b * (v - vecmat(k, S)))" + READ,
        "along the other",
    ),
    "squashed error": ("S := S + outer(k, tanh(v - vecmat(k, S)))" + READ, "passes through `tanh`"),
    "oja": ("e = vecmat(k, S); S := S + outer(k, v) - 0.1 * outer(unit(matvec(S, e)), e)" + READ, "not linear"),
    "both sides": (
        "S := S - outer(k, vecmat(k, S)) - 0.1 * outer(matvec(S, av), av) + outer(k, v)" + READ,
        "another way",
    ),
    "not quite the identity": (
        "S := (eye(K)[::-1] - b[..., none] * outer(k, k)) @ S + outer(k, v)" + READ,
        "another way",
    ),
    "transposed": ("tensor M[K, K]; M := 0.9 * transpose(M) + outer(k[0], j[0]); y = M @ q[0]", "another way"),
    "heads swapped": ("S := a * S[::-1] + outer(k, v)" + READ, "passes through `slice`"),
    "a full gain": ("S := a * S + tanh(outer(k, v))" + READ, "outer product"),
    "read by a matrix": ("S := a * S + outer(k, v); y = sum(S * sin(outer(q, u)))", "read in another way"),
    "fed back": (
        "tensor prev[H, V]; S := a * S + outer(k, v + prev); y = tanh(vecmat(q, S)); prev := y",
        "other state",
        "tanh",
    ),
    "two registers in a circle": (
        "tensor x[K]; tensor z[K]; y = x + q[0]; x := z; z := y",
        "other state",
        "other state",
    ),
    "fed back through a loop": (
        "tensor h[H, V]; S := a * S + outer(k, v + h); h := tanh(h + vecmat(q, S)); y = h",
        "other state",
        "tanh",
    ),
    "momentum": (
        "tensor M[H, K, V]; M := 0.5 * M + outer(k, b * (v - vecmat(k, S))); S := a * S + 0.1 * M" + READ,
        "passes through|outer product|other state",
        "outer product",
    ),
    "pieces that overlap": (
        "S[:, :3] := 0.5 * S[:, 1:] + outer(k[:, :3], v); y = vecmat(q[:, :3], S[:, :3])",
        "`slice`",
    ),
    "elman": ('tensor h[K]; h := tanh(q[0] + linear("again", h, K)); y = h', "tanh"),
    "rotated register": ("tensor r[3, K]; r := concat([r[1:], r[:1] + q[:1]], axis = 0); y = r", "`slice`"),
    "stuck slot": ("tensor r[3, K] = 1; r := concat([r[:1], r[2:], q[:1]], axis = 0); y = r", "`slice`"),
    "ring": ("tensor r[3, K]; r[pos % 3] := q[0]; y = r", "part of it"),
}


def respelt(seed):
    """A random linear recurrence, in a random layout and spelling. Gives the body and its form."""
    rng = random.Random(seed)
    pick, order = rng.choice, "".join(rng.sample("hkv", 3))
    sizes = [axis.upper() for axis in order]
    stored = pick([sizes, [" * ".join(sizes)], [f"{sizes[0]} * {sizes[1]}", sizes[2]]])

    def either(x, sign, y):
        return f"({x} {sign} {y})" if rng.random() < 0.5 else f"({y} {sign} {x})"

    def spread(x, axes):
        x = f'einsum("{axes}->{"".join(axis for axis in order if axis in axes)}", {x})'
        return f"{x}[{', '.join(':' if axis in axes else 'none' for axis in order)}]"

    def product(k, v):
        return pick(
            [
                either(spread(k, "hk"), "*", spread(v, "hv")),
                f'einsum("hk,hv->{order}", {k}, {v})',
                spread(f"outer({v}, {k})", "hvk"),
                spread(f"({k})[..., none] @ ({v})[:, none]", "hkv"),
            ]
        )

    def read(x, m):
        summed = f"sum({either(spread(x, 'hk'), '*', m)}, axis = {order.index('k')})"
        return pick(
            [
                f'einsum("{order},hk->hv", {m}, {x})',
                f'vecmat({x}, einsum("{order}->hkv", {m}))',
                f'matvec(einsum("{order}->hvk", {m}), {x})',
                f'einsum("{order.replace("k", "")}->hv", {summed})',
            ]
        )

    decay, delta = pick([None, "g", "b", "ak", "av"]), rng.random() < 0.5
    delta = delta and decay != "av"
    rates = {"g": ("exp(g[:, 0])", "h"), "b": ("(1.1 - b[:, 0] / 4)", "h"), "ak": ("ak", "hk"), "av": ("av", "hv")}
    now = f"reshape(M, [{', '.join(sizes)}])"
    steps = [[("k", "v")], [("k", "v")], [("k", "v"), ("j", "u")]]
    steps = [*pick(steps), *["decay"] * bool(decay)]
    rng.shuffle(steps)
    lines, reads = [f"tensor M[{', '.join(stored)}]{pick(['', '', ' = 0.25'])}", f"m = {now}", "y = 0"], 0
    for at, step in enumerate([*steps, None]):
        if rng.random() < 0.3 or (step is None and not reads):
            lines.append(f"y = y + {read(pick('qp'), 'm')}")
            reads += 1
        if step == "decay":
            rate = spread(*rates[decay])
            lines.append("m = " + pick([either("m", "*", rate), f"m / (1 / {rate})", f"m - (1 - {rate}) * m"]))
        elif step and delta:
            (k, v), rate = step, spread("b[:, 0]", "h")
            spellings = [
                either("m", "+", product(k, f"b * ({v} - {read(k, 'm')})")),
                f"m - {product(f'b * {k}', read(k, 'm'))} + {rate} * {product(k, v)}",
                f"m - {product(k, read(k, 'm') + ' - ' + v)} * {rate}",
                spread(f'(eye(K) - outer(b * {k}, {k})) @ einsum("{order}->hkv", m)', "hkv") + f" + {product(k, v)}",
            ]
            lines.append("m = " + pick(spellings))
        elif step:
            lines.append("m = " + either("m", "+", product(*step)))
        if step and (at == len(steps) - 1 or rng.random() < 0.5):
            lines += [f"M := reshape(m, [{', '.join(stored)}])", *[f"m = {now}"] * (rng.random() < 0.5)]
    form = NONE if decay is None else SCALAR if decay in "gb" else DIAGONAL
    return "; ".join(lines), form.replace(":", " and a delta rule") if delta else form
