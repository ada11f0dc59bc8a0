"""Cases of `i64` and of the bitwise operators. Python's own integers give the expected values."""

import operator

import numpy as np
from case_kit import Call, Case, Wide, expressions, normal

EDGES = {bits: [0, 1, -1, 7, -9, 2 ** (bits - 1) - 1, -(2 ** (bits - 1)), 0x5DEECE66 << bits - 32] for bits in (32, 64)}
COUNTS = [0, 1, 5, 31, 32, 33, 63, 64, 65, -1, 2**31 - 1, -(2**31)]
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "&": operator.and_, "|": operator.or_}
OPERATORS |= {"^": operator.xor}
GOLDEN, PRIME = 0x9E3779B97F4A7C15, 2**61 - 1


def wrap(value, bits=64):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def table(function, xs, ys, bits):
    values = [[wrap(function(x, y), bits) for y in ys] for x in xs]
    return Wide(values) if bits == 64 else values


def on_edges(bits):
    xs, divisors = EDGES[bits], EDGES[bits][1:]
    results = {f"x[:, none] {symbol} x": table(function, xs, xs, bits) for symbol, function in OPERATORS.items()}
    results |= {
        "x[:, none] // x[1:]": table(operator.floordiv, xs, divisors, bits),
        "x[:, none] % x[1:]": table(operator.mod, xs, divisors, bits),
        "x[:, none] << n": table(lambda x, n: x << n if 0 <= n < 99 else 0, xs, COUNTS, bits),
        "x[:, none] >> n": table(lambda x, n: x >> (n if n >= 0 else 99), xs, COUNTS, bits),
        "stack([~x, -x, abs(x), x ** 3, x << 3, x >> 2 ** 40], 1)": table(
            lambda x, f: f(x),
            xs,
            [operator.inv, operator.neg, abs, lambda x: x**3, lambda x: 8 * x, lambda x: x >> 99],
            bits,
        ),
        f"(x * {GOLDEN} ^ {GOLDEN})[:, none]": table(lambda x, y: x * y ^ y, xs, [GOLDEN], bits),
    }
    return expressions(f"bitwise operators on i{bits}", results, x=Wide(xs) if bits == 64 else xs, n=COUNTS)


NEAR = [2**62 + n * 7 % 40 for n in range(40)]  # as floats, these are all equal
ORDER = sorted(range(40), key=lambda at: -NEAR[at])
TABLE = normal("hashed", 13, 32)
HASHES = """
tensor multipliers[3]: i64
tensor table[13, 32]
tensor recent[3]: i64 = -1
step add(token) {
  recent := concat([recent[1:], token[none]])
  terms = recent * multipliers
  hash = terms[0] ^ terms[1] ^ terms[2]
  return hash, table[hash % 13]
}
step at(id: i64, divisor: i64) { return table[id // divisor] }
"""
MULTIPLIERS = [wrap(GOLDEN), PRIME, -(2**40) - 3]


def hashed(*recent):
    a, b, c = (wrap(token * by) for token, by in zip(recent, MULTIPLIERS, strict=True))
    return Call("add", [recent[-1]], [Wide(a ^ b ^ c), TABLE[(a ^ b ^ c) % 13]])


CASES = [
    on_edges(32),
    expressions(
        "bitwise operators on bools and numbers",
        {
            "(n > 0) & (n < 3) | ~(n != 5)": [False, True, False, True],
            "(n > 0) ^ true": [True, False, False, False],
            "(n > 0) << 2 | (n > 1) & 3": [0, 4, 5, 5],
            "1 | 6 ^ 3 & 5 << 1 + 0": 1 | 6 ^ 3 & 5 << 1 + 0,
            "n & 1 == 0": [True, False, False, False],
            "[~5, -~2 ** 2, -9 >> 1, 1 << -1, -9 >> -1, (1 << 100) >> 98]": [-6, 5, -5, 0, -1, 4],
            "[~true, true ^ true, true | false]": [False, False, True],
        },
        n=[0, 1, 3, 5],
    ),
    on_edges(64),
    expressions(
        "i64 conversions and reductions",
        {
            f"n * i64({GOLDEN})": Wide(wrap(-3 * GOLDEN)),
            f"n % {PRIME}": Wide(PRIME - 3),
            f"i64([{GOLDEN}, 1])": Wide([wrap(GOLDEN), 1]),
            "i64(y)": Wide([-2, 2**40, 2**63 - 1, -(2**63), 0]),
            "i32(x[:2] + 2 ** 31)": [-(2**31), 7 - 2**31],
            "x[0] / 2 ** 60": 4.0,
            "floor(x[1])": Wide(NEAR[1]),
            "x[:2] > 2 ** 62": [False, True],
            "where(n < 0, 2 ** 40, n)": Wide(2**40),
            "stack([sum(x), max(x), min(-x), x @ x])": Wide(
                [wrap(sum(NEAR)), max(NEAR), -max(NEAR), wrap(sum(x * x for x in NEAR))]
            ),
            "cumsum(x[:3])": Wide([wrap(sum(NEAR[:n])) for n in (1, 2, 3)]),
            "argmax(x)": ORDER[0],
            "top_k(x, 3)[1]": ORDER[:3],
            "x - max(x - x[::-1])": Wide([x - max(map(operator.sub, NEAR, NEAR[::-1])) for x in NEAR]),
        },
        n=-3,
        x=Wide(NEAR),
        y=[-2.9, 2.0**40, 1e19, -np.inf, np.nan],
    ),
    Case(
        "i64 state, weights and indices",
        HASHES,
        [
            hashed(-1, -1, 5),
            hashed(-1, 5, 150_000),
            hashed(5, 150_000, 2),
            Call("at", [Wide(3 << 40), Wide(1 << 40)], [TABLE[3]]),
            Call("at", [Wide(2**32 + 1), Wide(1)], fails="does not fit in 32 bits"),
            Call("at", [Wide(13), Wide(1)], fails="index 13 is outside"),
            Call("at", [Wide(1), Wide(0)], fails="division by zero"),
        ],
        {"multipliers": np.array(MULTIPLIERS), "table": TABLE.astype(np.float32)},
    ),
]
