"""Seeded random `.step` programs, with their weights and the calls to make. agreement.py holds a target to them."""

from random_forms import Forms
from random_values import MOST_ROWS, VOCABULARY, Value, along, count, dims


def random_steps(seed, steps=4, length=14, large=False, wide=True):
    """Steps that are called by name, some with a row count."""
    writer = _Writer(seed, large, wide)
    for number in range(steps):
        writer.named_step(f"step{number}", length)
    return writer.program


def random_decode(seed, length=30, large=False, wide=True):
    writer = _Writer(seed, large, wide)
    writer.decode_step(length)
    return writer.program


class _Writer(Forms):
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

    def recurrence(self):
        """A matrix of state that is folded along one axis, as in linear attention or a convolution."""
        lead, kept = self.pick(((), (), (2,), (3,))), self.pick((16, 32, 48, 64, 96, 256, 20))
        depth, axis = self.pick((2, 3, 4, 16, 17, 40)), self.pick((-1, -2))
        shape, name = (*lead, *((kept, depth) if axis == -1 else (depth, kept))), self.name("s")
        start = self.pick(("", f" = {self.stored(shape).text}"))
        self.lines.append(f"tensor {name}{dims(shape)}{start}")
        self.state += [Value(name, shape)] * self.chance(0.3)

        def spread(size):
            x = self.like((*self.pick((lead, lead, ())), size)).text
            return f"tanh({x})[..., none]" if (size == kept) == (axis == -1) else f"tanh({x})[..., none, :]"

        def fold(x):
            weights = self.pick((spread(depth), spread(depth), self.stored(shape).text))
            return f"{self.pick(('sum', 'sum', 'max'))}({x} * {weights}, axis = {axis}, keepdims = true) / {depth}"

        decay = self.pick(((*lead, 1, 1), (*lead, 1, 1), shape))
        faded = self.let(f"sigmoid({self.like(decay).text}) * {name}", shape).text
        self.values.pop()
        older = f"{name}[..., 1:]" if axis == -1 else f"{name}[..., 1:, :]"
        newest = f"zeros({dims(along(shape, len(shape) + axis, 1))}) + {spread(kept)}"
        written, fresh = f"{spread(depth)} * {spread(kept)}", self.name("v")
        forms = (f"{faded} + {written}", f"{faded} + {spread(depth)} * tanh({spread(kept)} - {fold(faded)})")
        new = self.pick((*forms, f"concat([{older}, {newest}], axis = {axis})"))
        self.lines += [f"{fresh} = {new}", f"{name} := {fresh}"]
        for _ in range(self.pick((1, 1, 1, 2))):
            self.let(f"tanh({fold(self.pick((name, name, fresh)))})", along(shape, len(shape) + axis, 1))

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
        choices += [self.recurrence] * (1 + 2 * self.decoding)
        choices += [self.hash, self.einsum, self.convolution, self.pooling]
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
