"""The values of a random program, and how to get one of any shape. random_programs.py writes whole programs.

Rounding must not decide a result, so only values that are `exact` on every target are compared, ranked or rounded.
"""

import random
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

VOCABULARY = 11
SMALL_SIZES = (1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 16, 17)
LARGE_SIZES = (1, 2, 3, 4, 8, 32, 33, 48, 64, 96, 130, 256, 272, 300, 520)
TILED_SHAPES = ((40_000,), (33_001,), (130, 300), (256, 160), (33, 1100), (3, 12_000), (8, 64, 72), (4, 33, 272))
MOST_ELEMENTS = 90_000
MOST_ROWS = 7


class Value(NamedTuple):
    text: str
    shape: tuple  # a row count leads it as text
    dtype: str = "f32"
    exact: bool = False

    @property
    def rows(self):
        return self.shape[:1] if self.shape and isinstance(self.shape[0], str) else ()

    @property
    def fixed(self):
        return self.shape[len(self.rows) :]


@dataclass
class Program:
    context: int
    text: str = ""
    weights: dict = field(default_factory=dict)
    calls: list = field(default_factory=list)  # (step, arguments), in order, on one sequence
    tokens: list = field(default_factory=list)  # for `decode`


def dims(shape):
    return f"[{', '.join(map(str, shape))}]"


def count(shape):
    return prod(2 * MOST_ROWS if isinstance(size, str) else size for size in shape)


def along(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class Values:
    """The values of the step being written, and ways to get one of any shape and type."""

    def __init__(self, seed, large, wide=True):
        self.wide = wide
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.sizes = self.random.choice, LARGE_SIZES if large else SMALL_SIZES
        self.program = Program(self.pick((1, 5, 12, 32, 40, 70, 70)))
        self.lines, self.values, self.names = [], [], 0

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def shape(self, rank=None):
        if self.sizes is LARGE_SIZES and rank != 0 and self.chance(0.4):
            return self.pick([shape for shape in TILED_SHAPES if rank in (None, len(shape))])
        shape = tuple(self.pick(self.sizes) for _ in range(self.pick((0, 1, 1, 2, 2, 3)) if rank is None else rank))
        return shape if prod(shape) <= MOST_ELEMENTS else self.shape(rank)

    def let(self, text, shape, dtype="f32", exact=False):
        value = Value(self.name("v"), tuple(shape), dtype, exact or dtype != "f32")
        self.lines.append(f"{value.text} = {text}")
        if count(shape) <= MOST_ELEMENTS:
            self.values.append(value)
        return value

    def array(self, shape, dtype="f32"):
        numbers = self.arrays.integers(-12, 13, shape)
        return np.asarray(numbers / 8, np.float32) if dtype == "f32" else np.asarray(numbers, np.int32)

    def stored(self, shape, dtype="f32", terms=1):
        """A tensor of the checkpoint, scaled so that a sum of `terms` products stays near 1."""
        name = self.name("w")
        self.program.weights[name] = self.array(shape, dtype)
        if terms > 1:
            self.program.weights[name] /= np.float32(terms**0.5)
        self.lines.append(f"tensor {name}{dims(shape)}: {dtype}")
        return Value(name, tuple(shape), dtype, True)

    def some(self, test=lambda x: True):
        """Mostly a recent value, so that chains form. A new constant if none passes."""
        found = [x for x in self.values if test(x)]
        return self.pick(found[-3:] if self.chance(0.7) else found) if found else self.stored(self.shape(3))

    def tensor(self, rank=1):
        return self.some(lambda x: len(x.fixed) >= rank and all(x.shape))

    def typed(self, x, dtype):
        if x.dtype == dtype:
            return x
        if dtype == "f32":
            return self.let(f"f32({x.text} % 7 - 3) / 2" if x.dtype == "i32" else f"f32({x.text})", x.shape, exact=True)
        if dtype == "i32":
            return self.let(f"i32({x.text} * 8)" if x.dtype == "f32" else f"i32({x.text})", x.shape, "i32")
        return self.let(f"{x.text} > 0", x.shape, "bool")

    def like(self, shape, dtype="f32", exact=False):
        """A value of this shape, made from any other through views or a product."""
        exact = exact or dtype != "f32"
        rows, fixed = Value("", shape).rows, Value("", shape).fixed
        usable = [x for x in self.values if (x.exact or not exact) and x.rows in (rows, ()) and all(x.shape)]
        same = [x for x in usable if x.shape == shape]
        if same and self.chance(0.7):
            return self.typed(self.pick(same), dtype)
        if not usable or not all(fixed) or self.chance(0.15):
            x = self.typed(self.stored(fixed, "f32" if all(fixed) else dtype.replace("bool", "i32")), dtype)
        else:
            x = self.typed(self.pick(usable[-6:]), dtype)
            have, want = prod(x.fixed), prod(fixed)
            flat = f"reshape({x.text}, {dims((*x.rows, have))})"
            if not exact and have * want <= 2 * MOST_ELEMENTS and self.chance(0.4):
                flat, x = f"matvec({self.stored((want, have), terms=have).text}, {flat})", x._replace(exact=False)
            elif have < want:
                flat = f"repeat({flat}, {-(-want // have)})[..., :{want}]"
            else:
                start = self.random.randint(0, have - want)
                flat = f"{flat}[..., {start}:{start + want}]"
            x = self.let(f"reshape({flat}, {dims((*x.rows, *fixed))})", (*x.rows, *fixed), dtype, x.exact)
        if x.shape == shape:
            return x
        spread = f"where(zeros({dims(shape)}) == 0, {x.text}, {x.text})"
        return self.let(spread, shape, dtype, x.exact)

    def partner(self, x, dtype, exact=False):
        """A value that broadcasts to the shape of `x`."""
        shape = x.shape
        if self.chance(0.4):
            shape = tuple(1 if self.chance(0.3) else size for size in shape)[self.random.randint(0, len(shape)) :]
        return self.like(shape, dtype, exact)

    def ids(self, shape, size):
        """Indices inside an axis. A few are not, and then the call must fail."""
        if len(shape) == 1 and self.chance(0.3):
            return f"((arange({shape[0]}) * {self.pick((1, 1, 2, -1))} + {self.like((), 'i32').text} % 5) % ({size}))"
        return f"({self.like(shape, 'i32').text} % ({size} + {int(self.chance(0.03))}))"

    def slice(self, size):
        start, stop = sorted(self.random.randint(0, size) for _ in range(2))
        if start == stop and self.chance(0.9):
            start, stop = 0, size
        step = self.pick((1, 1, 1, 2, 3, -1))
        if step < 0:
            return f"{stop}::-1", len(range(size)[stop::-1])
        return f"{start}:{stop}:{step}", len(range(start, stop, step))
