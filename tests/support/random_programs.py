"""Seeded random `.step` programs, with their weights and the calls to make. agreement.py holds a target to them.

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


def random_steps(seed, steps=4, length=14, large=False):
    """Steps that are called by name, some with a row count."""
    writer = _Writer(seed, large)
    for number in range(steps):
        writer.named_step(f"step{number}", length)
    return writer.program


def random_decode(seed, length=30, large=False):
    writer = _Writer(seed, large)
    writer.decode_step(length)
    return writer.program


def dims(shape):
    return f"[{', '.join(map(str, shape))}]"


def count(shape):
    return prod(2 * MOST_ROWS if isinstance(size, str) else size for size in shape)


def along(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class _Values:
    """The values of the step being written, and ways to get one of any shape and type."""

    def __init__(self, seed, large):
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


class _Operations(_Values):
    """Each method adds one operation on the values so far."""

    def unary(self):
        x = self.typed(self.some(), "f32")
        smooth = ["tanh(@)", "sigmoid(@)", "silu(@)", "gelu(@)", "gelu_tanh(@)", "softplus(@)", "sin(@)", "cos(@)"]
        smooth += ["exp(-abs(@))", "log(1 + @ * @)", "sqrt(1 + abs(@))", "erf(@)", "@ * 0.7 + 0.1", "tanh(@) ** 2"]
        exact = ["-@", "--@", "abs(@)", "relu(@)", "@ * 1", "@ + 0", "@", "clamp(@, -1, 1)"]
        exact += ["floor(@)", "ceil(@)", "round(@)", "f16(@)", "bf16(@)", "@ % 0.75", "@ // 1.5"] * x.exact
        form = self.pick(smooth + exact)
        self.let(form.replace("@", x.text), x.shape, exact=x.exact and form in exact)

    def binary(self):
        x = self.some()
        if x.dtype == "bool":
            form, y, dtype = self.pick(("A and B", "A or not B", "A == B")), self.partner(x, "bool"), "bool"
        elif x.exact and self.chance(0.25):
            form, y, dtype = self.pick(("A < B", "A >= B", "A != B")), self.partner(x, x.dtype, True), "bool"
        elif x.dtype == "i32":
            forms = ("A + B", "A - B", "A * B", "A // (B % 5 + 1)", "A % (B % 3 - 4)", "maximum(A, B)", "-A * 3 + 1")
            form, y, dtype = self.pick(forms), self.partner(x, "i32"), "i32"
        else:
            forms = ("A + B", "(A - B) / 2", "A * tanh(B)", "A / (1 + B * B)", "minimum(A, B)", "silu(B) * tanh(A)")
            form, y, dtype = self.pick(forms), self.partner(x, "f32"), "f32"
        self.let(form.replace("A", x.text).replace("B", y.text), x.shape, dtype)

    def where(self):
        x = self.some()
        test, y = self.partner(x, "bool"), self.partner(x, x.dtype)
        self.let(f"where({test.text}, {x.text}, {y.text})", x.shape, x.dtype, x.exact and y.exact)

    def convert(self):
        self.typed(self.some(lambda x: x.exact), self.pick(("f32", "i32", "bool")))

    def axis(self, x):
        return self.random.randrange(len(x.rows), len(x.shape))

    def view(self):
        x = self.tensor()
        axis, other, kind = self.axis(x), self.axis(x), self.random.randrange(6)
        before = ":, " * axis
        if kind == 0:
            shape = along(along(x.shape, axis, x.shape[other]), other, x.shape[axis])
            text = f"transpose({x.text}, {axis}, {other})"
        elif kind == 1:
            first = self.pick([n for n in range(1, 65) if prod(x.fixed) % n == 0])
            shape = (*x.rows, *self.pick(((first, prod(x.fixed) // first), (prod(x.fixed),), x.fixed[::-1])))
            text = f"reshape({x.text}, {dims(shape)})"
        elif kind == 2:
            text, shape = f"{x.text}[{before}{self.random.randrange(x.shape[axis])}]", along(x.shape, axis)
        elif kind == 3 and len(x.shape) < 4:
            text, shape = f"{x.text}[{before}none]", along(x.shape, axis, 1, x.shape[axis])
        else:
            part, size = self.slice(x.shape[axis])
            text, shape = f"{x.text}[{before}{part}]", along(x.shape, axis, size)
        self.let(text, shape, x.dtype, x.exact)

    def across_rows(self):
        x = self.some(lambda x: x.rows == ("T",))
        if not x.rows:
            return
        forms = [("@[0]", ()), ("@[-1]", ()), ("@[::-1]", ("T",)), ("concat([@, @], axis = 0)", ("2 * T",))]
        forms += [("concat([@[0][none], @], axis = 0)", ("T + 1",)), ("@[::2]", ("(T + 1) // 2",))]
        forms += [("concat([@[1:], @[0][none]], axis = 0)", ("T",))]
        if x.fixed and all(x.fixed) and self.chance(0.2):
            shape = (f"{x.fixed[0]} * T", *x.fixed[1:])
            if 1 < x.fixed[0] < 4:
                self.let(f"reshape({x.text}, {dims(shape)})", shape, x.dtype, x.exact)
            return
        form, rows = self.pick(forms)
        self.let(form.replace("@", x.text), (*rows, *x.fixed), x.dtype, x.exact)

    def concat(self):
        x = self.some(lambda x: x.fixed)
        axis = self.axis(x)
        sizes = [self.pick((x.shape[axis], x.shape[axis], 0, 1, 3)) for _ in range(self.pick((1, 1, 2, 4)))]
        parts = [x, *(self.like(along(x.shape, axis, size), x.dtype) for size in sizes)]
        self.random.shuffle(parts)
        shape = along(x.shape, axis, x.shape[axis] + sum(sizes))
        text = f"concat({dims(part.text for part in parts)}, axis = {axis})"
        self.let(text, shape, x.dtype, all(part.exact for part in parts))

    def gather(self):
        x = self.stored((self.pick(self.sizes), 32 + self.pick(self.sizes))) if self.chance(0.2) else self.tensor()
        axis = self.random.randrange(len(x.shape))
        if self.chance(0.25) and x.fixed and not (x.rows and axis == 0):
            shape = along(x.shape, axis, self.pick((1, 2, 5)))
            text = f"take_along({x.text}, {self.ids(shape, x.shape[axis])}, axis = {axis})"
        else:
            picks = self.pick([(), (), (1,), (3,), (2, 2), *[self.some().rows] * (axis == 0)])
            text, shape = f"{x.text}[{':, ' * axis}{self.ids(picks, x.shape[axis])}]", along(x.shape, axis, *picks)
        if len(shape) <= 5:
            self.let(text, shape, x.dtype, x.exact)

    def reduce(self):
        x = self.some(lambda x: x.shape and x.dtype != "bool")
        axis, keep = self.random.randrange(len(x.shape)), self.chance(0.5)
        size = x.shape[axis]
        name = self.pick(["sum", *["max", "min", *["argmax"] * x.exact] * (size != 0)])
        text = f"{name}({x.text}, axis = {axis}, keepdims = {str(keep).lower()})"
        if name == "sum" and x.dtype == "f32":
            text += f" / {size or 1 if isinstance(size, int) else 4}"
        dtype = "i32" if name == "argmax" else x.dtype
        self.let(text, along(x.shape, axis, *[1] * keep), dtype, x.exact and name != "sum")

    def along_an_axis(self):
        x = self.tensor()
        axis = self.random.randrange(len(x.shape))
        size = x.shape[axis] if isinstance(x.shape[axis], int) else 1
        if x.exact and x.dtype != "bool" and self.chance(0.4):
            k, which = self.random.randint(1, min(size, 5)), self.pick((0, 1))
            self.lines.append(f"ranked0, ranked1 = top_k({x.text}, {k}, axis = {axis})")
            self.let(f"ranked{which}", along(x.shape, axis, k), (x.dtype, "i32")[which], True)
        elif x.dtype == "i32":
            self.let(f"cumsum({x.text}, axis = {axis})", x.shape, "i32")
        elif self.chance(0.08):
            self.lines.append(f"real, imaginary = rfft({self.typed(x, 'f32').text})")
            self.let(f"(real + imaginary) / {x.shape[-1]}", (*x.shape[:-1], x.shape[-1] // 2 + 1))
        else:
            forms = (f"cumsum(@, axis = #) / {size}", "softmax(@, #)", "rms_norm(@, 0.5, #)", "layer_norm(@, 0.5, #)")
            self.let(self.pick(forms).replace("@", self.typed(x, "f32").text).replace("#", str(axis)), x.shape)

    def product(self):
        x = self.typed(self.tensor(), "f32")
        *lead, k = x.shape
        n = self.pick([n for n in (*self.sizes, k) if n * k <= 300_000 and count(lead) * n <= 4 * MOST_ELEMENTS] or [1])
        if count(lead) * n * k > 3_000_000:
            return
        made = [self.let(self._product(x, lead, n, k), (*lead, n)) for _ in range(self.pick((1, 1, 2, 3)))]
        if len(made) > 1 and self.chance(0.5):
            self.let(f"silu({made[0].text}) * tanh({made[1].text})", (*lead, n))

    def _product(self, x, lead, n, k):
        def w(*shape):
            return self.stored(shape, terms=k).text

        kind = self.random.randrange(11)
        if kind == 0:
            return f"{x.text} @ {w(k, n)}"
        if kind == 1:
            return f"matvec({w(n + 3, 2 * k)}[2:{n + 2}, {self.pick(('::2', f':{k}'))}], {x.text})"
        if kind == 2:
            scale = self.pick(("0.5", self.stored((n, 1)).text, self.like((k,)).text, self.stored((n, k)).text))
            return f"matvec({w(n, k)} * {scale}, {x.text})"
        if kind == 3:
            return f"sum({w(n, k)} * {x.text}[..., none, :])"
        if kind in (4, 5):
            ids = self.ids(tuple(lead) if self.chance(0.7) else (), 3)
            return f"matvec({w(3, n, k)}[{ids}], {x.text})" if kind == 4 else f"vecmat({x.text}, {w(3, k, n)}[{ids}])"
        if kind == 6 and n * k <= MOST_ELEMENTS:
            return f"matvec({self.like((n, k)).text}, {x.text}) / {k}"
        if kind == 7:
            self.lines.append(f"joint = matvec({w(2 * n, k)}, {x.text}) + {self.stored((2 * n,)).text}")
            first, second = self.pick(((f":{n}", f"{n}:"), ("::2", "1::2")))
            return f"joint[..., {first}] * sigmoid(joint[..., {second}])"
        if kind == 8 and lead and isinstance(lead[-1], int) and lead[-1] < 9:
            return f"matvec({w(lead[-1], n, k)}, {x.text})"
        return f"matvec({w(n, k)}, {x.text})"

    def rope(self):
        x = self.typed(self.some(lambda x: len(x.fixed) >= 2 and x.shape[-1] >= 2 and all(x.shape)), "f32")
        if x.shape[-1] >= 2:
            freqs = self.stored((self.pick((x.shape[-1] // 2, max(1, x.shape[-1] // 4))),))
            pos, interleaved = self.like(self.pick(((), x.shape[:-2])), "i32"), self.pick(("true", "false"))
            self.let(f"rope({x.text}, {pos.text} % 9, {freqs.text}, {interleaved}) * 0.7", x.shape)

    def attend(self, keys, values, key_heads, d, dv, lead, pos):
        heads = key_heads * self.pick((1, 1, 2, 3))
        options = [f"pos = {pos}"] * bool(pos)
        if self.chance(0.3):
            options.append(f"window = {self.pick((1, 2, 7, 33))}")
        if self.chance(0.2):
            options.append(f"length = {self.like((), 'i32').text} % 50")
        if self.chance(0.2):
            options.append(f"sink = {self.like((heads,)).text}")
        if self.chance(0.3):
            bias, score = self.like((heads, 4)).text, self.name("score")
            forms = ("tanh(s) * 2", f"s + {bias}[h, (i - j) % 4]", "where(j % 3 == 1, -inf, s)", "s - abs(i - j) / 16")
            self.lines.append(f"fn {score}(s, h, i, j) {{ return {self.pick(forms)} }}")
            options += [f"score = {score}", "scale = 0.1"]
        arguments = [self.like((*lead, heads, d)).text, keys, values, *options]
        self.let(f"attention({', '.join(arguments)})", (*lead, heads, dv))

    def head_sizes(self):
        return self.pick((1, 2, 3)), self.pick((1, 4, 16, 32, 64)), self.pick((1, 5, 16, 32))

    def attention(self):
        key_heads, d, dv = self.head_sizes()
        slots = self.some().rows or (self.pick((1, 3, 32, 45, 150)),)
        keys, values = self.like((*slots, key_heads, d)), self.like((*slots, key_heads, dv))
        lead = self.pick(((), (2,), self.some().rows))
        pos = f"{self.like(self.pick((lead, ())), 'i32').text} % 160 - 1" if self.chance(0.6) else ""
        self.attend(keys.text, values.text, key_heads, d, dv, lead, pos)

    def check(self):
        self.lines.append(
            f'assert {self.like((), "i32").text} % {self.pick((19, 19, 997))} != 17, "{self.name("unlucky")}"'
        )


class _Writer(_Operations):
    """Adds state, and whole steps."""

    def declare(self):
        shape, dtype, name = self.shape(), self.pick(("f32", "f32", "f32", "i32")), self.name("s")
        if self.chance(0.2) and count(shape) < 2000:
            shape = (self.program.context, *shape[1:])
        start = self.pick(("", "", " = 1", f" = {self.stored(shape, dtype).text}"))
        self.lines.append(f"tensor {name}{dims(shape)}: {dtype}{start}")
        self.state.append(Value(name, shape, dtype, dtype == "i32"))
        self.let(name, shape, dtype)

    def write(self):
        if fresh := not self.state or self.chance(0.3):
            self.declare()
        state = self.state[-1] if fresh else self.pick(self.state)
        if self.chance(0.15) and state.shape:
            parts = self.pick((f"@[..., 1:], {self.like((*state.shape[:-1], 1), state.dtype).text}", "@[..., ::-1]"))
            self.lines.append(f"@ := concat([{parts}])".replace("@", state.text))
        else:
            index, shape = self.region(state)
            target, new = state.text + index, self.partner(Value("", shape), state.dtype).text
            form = self.pick(("B", "B", "A + B") if state.dtype == "i32" else ("tanh(B)", "A / 2 + tanh(B) / 2"))
            self.lines.append(f"{target} := {form.replace('A', target).replace('B', new)}")
        if self.chance(0.7):
            self.let(state.text, state.shape, state.dtype)

    def region(self, state):
        shape = state.shape
        if not shape or self.chance(0.35):
            return "", shape
        if self.decoding and self.chance(0.4):
            return "[pos]" if shape[0] == self.program.context else f"[pos % {shape[0]}]", shape[1:]
        axis = self.axis(state)
        if self.chance(0.5):
            part, size = self.slice(shape[axis])
            return f"[{':, ' * axis}{part}]", along(shape, axis, size)
        picks = self.pick([(), (3,), (shape[axis],), *[self.some().rows] * (axis == 0)])
        return f"[{':, ' * axis}{self.ids(picks, shape[axis])}]", along(shape, axis, *picks)

    def cache(self):
        (key_heads, d, dv), keys, values = self.head_sizes(), self.name("keys"), self.name("values")
        slots, row = ("context", "pos") if self.chance(0.8) else (8, "pos % 8")
        self.lines += [f"tensor {keys}[{slots}, {key_heads}, {d}]", f"tensor {values}[{slots}, {key_heads * dv}]"]
        writes = [
            f"{keys}[{row}] := {self.like((key_heads, d)).text}",
            f"{values}[{row}] := {self.like((key_heads * dv,)).text}",
        ]
        late = self.chance(0.15)
        self.lines += writes[late:]
        shown, dv = (f"{keys}[..., :{dv}]", dv) if dv <= d and self.chance(0.2) else (None, dv)
        for _ in range(self.pick((1, 1, 2))):
            pos = self.pick(("pos",) * 8 + ("pos - 1", ""))
            self.attend(keys, shown or f"unflatten({values}, [{key_heads}, {dv}])", key_heads, d, dv, (), pos)
        self.lines += writes[:late]

    def finish(self, header, length):
        choices = [self.unary, self.binary, self.view, self.product, self.write] * 4
        choices += [self.reduce, self.along_an_axis, self.gather, self.concat, self.across_rows] * 2
        choices += [self.where, self.convert, self.rope, self.attention, self.check, *[self.cache] * 2 * self.decoding]
        for _ in range(length):
            self.pick(choices)()
        text = "\n".join(self.lines) + "\n"
        unread = [x for x in self.values if sum(text.count(x.text + end) for end in " ,)[]\n") == 1]
        results = [x.text for x in (*unread, self.some(), self.pick(self.values)) if self.chance(0.9)] or ["1"]
        body = "".join(f"  {line}\n" for line in (*self.lines, f"return {', '.join(results)}"))
        self.program.text += f"step {header} {{\n{body}}}\n"

    def named_step(self, name, length):
        rows = ("T",) * self.chance(0.5)
        self.lines, self.state, self.decoding = [], [], False
        self.values = params = [
            Value("n", (*rows, *self.shape(self.pick((0, 1)))), "i32", True),
            Value("y", self.shape(), "f32", True),
            Value("x", (*rows, *self.shape(self.pick((1, 2)))), "f32", True),
        ]
        for tokens in (MOST_ROWS, 1, 4):
            arguments = [self.array((*[tokens] * len(x.rows), *x.fixed), x.dtype) for x in params]
            self.program.calls.append((name, arguments))
        self.finish(f"{name}({', '.join(f'{x.text}{dims(x.shape)}: {x.dtype}' for x in params)})", length)

    def decode_step(self, length):
        self.lines, self.state, self.decoding = [], [], True
        self.values = [Value("token", (), "i32", True), Value("pos", (), "i32", True)]
        shape = self.shape(self.pick((1, 2)))
        self.let(f"{self.stored((VOCABULARY, *shape)).text}[token]", shape, exact=True)
        self.program.tokens = [self.random.randrange(VOCABULARY) for _ in range(min(self.program.context, 37))]
        self.finish("decode(token, pos)", length)
