"""Seeded random ways to write a cache and to read it. Many of their masks are near misses."""

import random
from dataclasses import replace

from state_programs import PROJECT, program_of


def random_caches(seed, count=4):
    r = random.Random(seed)
    context = r.choice([70, 96, 100, 131])
    program = program_of([_body(r, context) for _ in range(count)])
    return replace(program, context=context, tokens=[r.randrange(11) for _ in range(r.choice([45, 70]))])


def _body(r, context):
    """The bodies rank keys by small whole numbers, which no rounding can reorder."""
    every, ring = r.choice([2, 3, 4, 40]), r.choice([6, 32, 40])
    size, row = r.choice(
        [("context", "pos")] * 4 + [("context + 3", "pos"), (ring, f"pos % {ring}")]
        + [(-(-context // every), f"pos // {every}")] * 2
    )  # fmt: skip
    store = r.choice(["{new}"] * 4 + ["{old} / 2 + {new}", f"where(pos % {every} == {every - 1}, {{new}}, {{old}})"])
    writes = [
        f"{x}[{row}] := " + store.format(new=new, old=f"{x}[{row}]") for x, new in (("keys", "k"), ("values", "v"))
    ]
    writes.append(f"marks[{row}] := (token * 7 + pos * 5) % 13")
    declared = f"tensor keys[{size}, 2, 32]; tensor values[{size}, 2, 32]; tensor marks[{size}]; "
    own = f"minimum(pos, {ring - 1})" if "%" in row else row
    parts = ["; ".join(writes), r.choice([_weighted, _weighted, _reduced, _ranked, _attended, _sliced])(r)]
    body = "; ".join(parts[:: r.choice([1, 1, 1, -1])])
    return f"{declared}{PROJECT}i = arange({size}); own = {own}; s = {r.choice(SCORES)}; {body}"


SCORES = [
    "matvec(transpose(keys, 0, 1), q) / 6",
    "transpose(sum(keys * q)) * 0.2 - 0.05 * marks",
    "tanh(matvec(transpose(keys[..., :16], 0, 1), q[:, 16:]) / 4) * 3",
    "matvec(transpose(keys, 0, 1), q) / 6 - cumsum(marks) / 200",
    "-sum(abs(transpose(keys, 0, 1) - q[:, none])) / 16",
]


def _mask(r):
    edge = r.choice(["own"] * 5 + ["own + 1", "own - 1", "own // 2", "(own + 1) // 3 * 3 - 1", "minimum(own, 40)"])
    causal = r.choice(
        ["i <= {}", "i < {} + 1", "{} - i >= 0", "not i > {}", "f32(i) <= {}", "2 * i + 1 < 2 * ({}) + 2"]
    )
    width = r.choice([1, 5, 32, 37])
    more = ["", "", "", f" and own - i < {width}", f" and i // {width} == own // {width}", " and marks > 3"]
    more += [f" and (i < 2 or i > own - {width})", " and i % 2 == 0", " or i == own + 2"]
    return f"(({causal.format(edge)}){r.choice(more)})"


def _weighted(r):
    mask = _mask(r)
    weights = r.choice(
        [
            f"softmax(where({mask}, s, {r.choice(['-inf', '-inf', '-1e9', '-1e4', '-3'])}))",
            f"softmax(s + where({mask}, 0, {r.choice(['-inf', '-1e30'])}))",
            f"where({mask}, relu(s), {r.choice(['0', '0', '0.01'])})",
            f"sigmoid(s) * {mask}",
            f"where({mask}, softmax(where({_mask(r)}, s, -inf)), 0)",
        ]
    )
    mixed = r.choice(["vecmat(w, transpose(values, 0, 1))", "sum(transpose(w)[..., none] * values, axis = 0)"])
    return f"w = {weights}; y = {mixed}" + r.choice(["", "", " / (sum(w, keepdims = true) + 1)"])


def _reduced(r):
    fn, fill = r.choice(["sum", "max", "min", "mean"]), r.choice(["0", "-2", "0.5", "sum(x) / 8"])
    return f"y = {fn}(where({_mask(r)}, {r.choice(['s', 'exp(s / 4)', 'marks'])}, {fill}))"


def _ranked(r):
    fill, k = r.choice(["-inf", "-1", "5"]), r.choice([1, 6, 35])
    ranked = f"best, ids = top_k(where({_mask(r)}, marks, {fill}), minimum({k}, len(i)))"
    uses = ["concat([maximum(best, -1), f32(ids)])", "attention(q, keys[ids], values[ids], length = own + 1)"]
    uses += ["attention(q, keys[ids], values[ids])", "sum(values[ids], axis = 0)", "sum(s[:, ids])"]
    return f"{ranked}; y = {r.choice(uses)}"


def _attended(r):
    options = [r.choice(["own", "own", "own - 1", "own + 1", "length = own", "length = own + 1", "pos"])]
    options += r.sample(["window = 36", "score = marked", "sink = [0, 1]"], r.randrange(3))
    score = "fn marked(s, head, at, key) { return s + (marks[key] - marks[clamp(at, 0, len(i) - 1)]) / 9 }"
    return f"{score}; y = attention(q, keys, values, {', '.join(options)})"


def _sliced(r):
    part = r.choice([":own + 1", ":own + 1", ":own", "own - 34:own + 1", "1:own + 2", "own // 2:own + 1", ":own + 1:2"])
    uses = ["attention(q, keys[{0}], values[{0}])", "sum(values[{0}] * keys[{0}], axis = 0) / 8"]
    uses += ["vecmat(softmax(s[:, {0}]), transpose(values[{0}], 0, 1))", "sum(marks[{0}] * arange(len(i[{0}])))"]
    return "y = " + r.choice(uses).format(part)
