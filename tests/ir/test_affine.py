"""Affine expressions agree with plain integers."""

import itertools
import random

import pytest

from lanec.ir.affine import Opaque, Symbol, at_least_zero, bounds, evaluate, leaves, of, rebuild

SYMBOLS = [Symbol("a", 0, 3), Symbol("b", 1, 9), Symbol("c", -2, 1)]
POINTS = [dict(zip("abc", at, strict=True)) for at in itertools.product(*(range(s.low, s.high + 1) for s in SYMBOLS))]
T = of(Symbol("T"))


def random_expression(rng, depth):
    """An expression, and its value at each of `POINTS`, computed without it."""
    if depth == 0:
        if rng.random() < 0.2:
            number = rng.randint(-9, 9)
            return number, [number] * len(POINTS)
        symbol = rng.choice(SYMBOLS)
        return of(symbol), [point[symbol.name] for point in POINTS]
    x, xs = random_expression(rng, depth - 1)
    y, ys = random_expression(rng, rng.randrange(depth))
    n, factor = rng.choice([1, 2, 3, 4, 8, 12]), rng.choice([-4, -1, 0, 2, 3, 4])
    rule = rng.choice(
        [
            lambda x, y: x + y,
            lambda x, y: x - y,
            lambda x, y: x * factor + y,
            lambda x, y: -x,
            lambda x, y: x // n,
            lambda x, y: x % n,
            lambda x, y: (x * 4 + y) // n,
            lambda x, y: (x * 4 + y) % n,
            lambda x, y: x // n * n + y + x % n,
            lambda x, y: max(x, 0) if isinstance(x, int) else at_least_zero(x),
        ]
    )
    return rule(x, y), list(map(rule, xs, ys))


@pytest.mark.parametrize("seed", range(8))
def test_values_bounds_and_text(seed):
    rng = random.Random(seed)
    for _ in range(60):
        expression, values = random_expression(rng, rng.randint(1, 4))
        low, high = bounds(expression)
        assert low <= min(values) and max(values) <= high, expression
        text = compile(str(expression), "<text>", "eval")
        for point, value in zip(POINTS, values, strict=True):
            assert evaluate(expression, point) == eval(text, {}, point) == value, (expression, point)


def test_equal_expressions_have_one_form():
    a, b = of(SYMBOLS[0]), of(SYMBOLS[1])
    assert a + b == b + a and hash(a + b) == hash(b + a)
    assert T + 3 - T == 3 and T * 0 == 0
    assert T // 4 * 4 + T % 4 == T
    assert ((b * 4 + a) // 4, (b * 4 + a) % 4, (b * 4 + a) // 8) == (b, a, b // 2)
    assert at_least_zero(T - 1) == T - 1 and at_least_zero(-T) == 0
    assert of(Symbol("fixed", 5, 5)) == 5


def test_leaves_and_rebuild():
    data = Opaque("ids", 5)
    expression = (T + of(data)) // 2
    assert set(leaves(expression)) == {Symbol("T"), data}
    assert bounds(of(data)) == (0, 4)
    assert rebuild(expression, lambda leaf: 4 if leaf == data else T * 2) == T + 2
